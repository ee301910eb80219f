//! Which of NCCL's variables must be the same on every rank, and how the others differ.

use std::collections::{BTreeMap, BTreeSet};

use rankwire::{Config, RankSet, Settings};

use super::record::Record;

/// Each rank reads these on its own, and they choose the transport, the algorithm or the layout of
/// buffers that both ends of a connection use. With each, the value that means the same as none.
const MUST_AGREE: &[(&str, Option<&str>)] = &[
    ("NCCL_ALGO", None),
    ("NCCL_BUFFSIZE", Some("4194304")),
    ("NCCL_COLLNET_ENABLE", Some("0")),
    ("NCCL_IB_DISABLE", Some("0")),
    ("NCCL_IB_QPS_PER_CONNECTION", Some("1")),
    ("NCCL_NET", None),
    ("NCCL_NET_PLUGIN", None),
    ("NCCL_OOB_NET_ENABLE", Some("0")),
    ("NCCL_PROTO", None),
];
const UNSET: &str = "(unset)";

/// A variable that ranks have different values of.
pub(super) struct Difference<'a> {
    pub(super) name: &'a str,
    pub(super) values: BTreeMap<&'a str, RankSet>,
}

/// Makes the join fail unless all ranks agree on those variables.
pub(super) fn declare(config: Config, settings: &Settings) -> Config {
    let variables: BTreeMap<_, _> = settings.variables().map(|v| (v.name(), v.value())).collect();
    MUST_AGREE.iter().fold(config, |config, &(name, default)| {
        let value = variables.get(name).copied().filter(|&value| Some(value) != default);
        value.into_iter().fold(config, |config, value| config.must_agree(name, value))
    })
}

/// The other variables that differ. `records` is in rank order.
pub(super) fn differences(records: &[Record]) -> Vec<Difference<'_>> {
    let names: BTreeSet<_> = records.iter().flat_map(|record| record.variables.keys()).collect();
    let others =
        names.into_iter().filter(|name| MUST_AGREE.iter().all(|(agreed, _)| agreed != name));
    let compare = |name| {
        let mut values = BTreeMap::<_, RankSet>::new();
        for (record, rank) in records.iter().zip(0..) {
            let value = record.variables.get(name).map_or(UNSET, String::as_str);
            values.entry(value).or_default().insert(rank);
        }
        values
    };
    let all = others.map(|name| Difference { name, values: compare(name) });
    all.filter(|difference| difference.values.len() > 1).collect()
}
