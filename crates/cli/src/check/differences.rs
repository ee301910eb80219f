//! The variables that ranks have different values of, and may have.

use std::collections::{BTreeMap, BTreeSet};

use rankwire::{RankSet, survey};

use super::record::Record;

const UNSET: &str = "(unset)";

/// A variable that ranks have different values of.
pub(super) struct Difference<'a> {
    pub(super) name: &'a str,
    pub(super) values: BTreeMap<&'a str, RankSet>,
}

/// Those that must agree are left out, as the join has found them to mean the same.
/// `records` is in rank order.
pub(super) fn differences(records: &[Record]) -> Vec<Difference<'_>> {
    let names: BTreeSet<_> = records.iter().flat_map(|record| record.variables.keys()).collect();
    let others = names.into_iter().filter(|name| !survey::is_agreed(name));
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
