//! What the ranks have seen of their own group: hosts, links, timings, settings and findings.

use std::collections::{BTreeMap, BTreeSet};

use rankwire::config::Launcher;
use rankwire::{Error, Group, RankSet};
use serde_json::{Map, Value, json};

use super::{MOST_ROWS, capped};
use crate::check::differences::differences;
use crate::check::exercise::Timings;
use crate::check::record::Record;
use crate::output::Output;

/// Findings of one cause tend to be alike, so only the first few are spelt out.
const FINDINGS_PER_CAUSE: usize = 2;

#[derive(Default)]
struct Host<'a> {
    name: &'a str,
    ranks: RankSet,
    interfaces: BTreeSet<&'a str>,
    sources: BTreeSet<String>,
    links: usize,
}

/// The JSON fields that every rank has.
pub(in crate::check) fn own_part(record: &Record, timings: &Timings, output: &mut Output) {
    output.field("host", record.host.as_str());
    output.field("links", json!(record.links));
    let seconds = timings.iter().map(|&(name, time)| (name.to_owned(), time.as_secs_f64().into()));
    output.field("seconds", seconds.collect::<Map<_, _>>());
}

pub(in crate::check) fn whole_job(
    group: &Group,
    records: &[Record],
    timings: &Timings,
    launcher: Option<Launcher>,
    output: &mut Output,
) {
    show_hosts(group, records, output);
    output.line("");
    let rows = timings.iter().map(|(name, time)| [(*name).to_owned(), format!("{time:.1?}")]);
    output.table(["step", "time on rank 0"], rows);
    output.line("");
    show_differences(records, launcher, output);
    if !output.is_json() {
        show_findings(records, output);
    }
}

fn show_hosts(group: &Group, records: &[Record], output: &mut Output) {
    let mut hosts = BTreeMap::<_, Host>::new();
    for (record, rank) in records.iter().zip(0..) {
        let host = hosts.entry(group.host_of(rank).ok()).or_default();
        host.name = &record.host;
        host.ranks.insert(rank);
        host.interfaces.extend(record.links.iter().filter_map(|link| link.interface.as_deref()));
        host.sources.extend(record.links.iter().map(|link| link.source.ip().to_string()));
        host.links += record.links.len();
    }
    let describe = |host: &Host| {
        json!({
            "name": host.name,
            "ranks": host.ranks,
            "interfaces": host.interfaces,
            "sources": host.sources,
        })
    };
    output.field("host_list", hosts.values().map(describe).collect::<Value>());

    // In a long list, the hosts that use other interfaces than most are the ones to see.
    let mut hosts: Vec<_> = hosts.values().collect();
    if hosts.len() > MOST_ROWS {
        let mut counts = BTreeMap::<_, usize>::new();
        hosts.iter().for_each(|host| *counts.entry(&host.interfaces).or_default() += 1);
        hosts.sort_by_key(|host| counts[&host.interfaces]);
    }
    let rows = hosts.iter().map(|host| {
        let [interfaces, sources] = match host.links {
            0 => ["(Unix sockets)".to_owned(), "-".to_owned()],
            _ => [joined(&host.interfaces), joined(&host.sources)],
        };
        [host.name.to_owned(), host.ranks.to_string(), interfaces, sources, host.links.to_string()]
    });
    output.table(["host", "ranks", "interface", "source address", "TCP links"], capped(rows));
}

fn show_differences(records: &[Record], launcher: Option<Launcher>, output: &mut Output) {
    let differences = differences(records);
    let fields = differences.iter().map(|d| (d.name.to_owned(), json!(d.values)));
    output.field("differences", fields.collect::<Map<_, _>>());
    let Some(first) = differences.first() else { return };
    let rows = differences.iter().flat_map(|difference| {
        capped(difference.values.iter().map(|(&value, ranks)| {
            [difference.name.to_owned(), value.to_owned(), ranks.to_string()]
        }))
    });
    output.table(["setting that differs", "value", "ranks"], rows);
    if let Some(launcher) = launcher {
        output.line(format!(
            "to give every rank one value, {}",
            launcher.how_to_pass(first.name, "VALUE")
        ));
    }
    output.line("");
}

fn show_findings(records: &[Record], output: &mut Output) {
    let mut by_cause = BTreeMap::<_, Vec<(u32, &Error)>>::new();
    for (record, rank) in records.iter().zip(0..) {
        for finding in &record.findings {
            by_cause.entry(finding.cause.code()).or_default().push((rank, finding));
        }
    }
    for findings in by_cause.values() {
        let (shown, rest) = findings.split_at(findings.len().min(FINDINGS_PER_CAUSE));
        for &(rank, finding) in shown {
            let mut finding = finding.clone();
            finding.summary =
                format!("on rank {rank} ({}): {}", records[rank as usize].host, finding.summary);
            output.finding(finding);
        }
        if let Some((_, finding)) = rest.first() {
            let ranks: RankSet = rest.iter().map(|&(rank, _)| rank).collect();
            output
                .finding(Error::new(finding.cause, format!("more like that on {}", ranks.named())));
        }
    }
}

fn joined(items: &BTreeSet<impl AsRef<str>>) -> String {
    items.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(", ")
}
