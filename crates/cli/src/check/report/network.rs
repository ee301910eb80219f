//! The survey's part of the report: faults, verdicts, what was covered and what was measured.

use std::collections::BTreeMap;

use rankwire::survey::preflight::{Measurement, Preflight, Quality, Subject, show_bandwidth};
use serde_json::{Map, Value, json};

use super::{MOST_ROWS, capped, matrix};
use crate::check::judgement::{Judgement, Library};
use crate::output::Output;

/// With more rows than fit, a rail shows this many of its slowest hosts beside its outliers.
const SLOWEST_SHOWN: usize = 3;

/// Prints nothing if the hosts never surveyed: the error then says all.
pub(in crate::check) fn network(judgement: &Judgement, output: &mut Output) {
    let Some(preflight) = &judgement.preflight else { return };
    show_faults(judgement, preflight, output);
    show_verdicts(judgement, output);
    show_coverage(preflight, output);
    for line in matrix::lines(preflight) {
        output.line(line);
    }
    show_measurements(preflight, output);
    for finding in &preflight.findings {
        output.finding(finding.clone());
    }
}

/// The fields and the last line that sum the check up.
pub(in crate::check) fn verdicts(judgement: &Judgement, output: &mut Output) {
    let describe = |library: Library| {
        let mut verdict = match judgement.verdict(library) {
            Ok(what) => {
                json!({ "ok": true, "message": format!("{} would start: {what}", library.name()) })
            }
            Err(error) => {
                json!({ "ok": false, "cause": error.cause.name(), "message": error.to_string() })
            }
        };
        verdict["needed"] = judgement.needs(library).into();
        if let Some(forecast) = judgement.forecast(library).filter(|it| !it.exports.is_empty()) {
            let of_host =
                |exports: &Vec<_>| json!(BTreeMap::<String, String>::from_iter(exports.clone()));
            verdict["exports"] = forecast.exports.iter().map(of_host).collect();
        }
        (library.key(), verdict)
    };
    output.field("verdicts", Map::from_iter(Library::ALL.map(describe)));
    output.field("bad_hosts", judgement.bad_hosts());
    if let Some(exclusion) = judgement.exclusion() {
        output.footer(exclusion);
    }
    output.success(judgement.rankwire.as_deref().unwrap_or("what the job needs would start"));
}

fn show_faults(judgement: &Judgement, preflight: &Preflight, output: &mut Output) {
    let mut fields = Vec::new();
    let mut rows = Vec::new();
    for absence in &judgement.absences {
        let (cause, what) = ("missing-ranks", absence.what());
        fields.push(
            json!({ "hosts": [absence.node], "rail": null, "cause": cause, "message": what }),
        );
        rows.push([absence.node.clone(), "-".into(), cause.into(), what]);
    }
    for fault in preflight.faults() {
        let hosts = match &fault.subject {
            Subject::Widespread(hosts) => &hosts[..],
            Subject::Host(host) => std::slice::from_ref(host),
            Subject::Pair(pair) => pair,
        };
        let hosts: Vec<_> = hosts.iter().map(|&host| &preflight.hosts[host]).collect();
        let (rail, cause, what) = (fault.rail.as_deref(), fault.cause.name(), &fault.what);
        fields.push(json!({ "hosts": hosts, "rail": rail, "cause": cause, "message": what }));
        rows.push([&fault.place, rail.unwrap_or("-"), cause, what].map(String::from));
    }
    output.field("faults", fields);
    if !rows.is_empty() {
        output.table(["at fault", "rail", "cause", "what was seen"], capped(rows.into_iter()));
        output.line("");
    }
}

fn show_verdicts(judgement: &Judgement, output: &Output) {
    let row = |library: Library| {
        let (starts, what) = match (judgement.verdict(library), judgement.forecast(library)) {
            (Ok(what), _) => ("yes", what),
            (Err(_), Some(verdict))
                if verdict.failure.is_some() && !verdict.forecast.lacks_only_a_name() =>
            {
                ("NO", verdict.forecast.choice.clone())
            }
            (Err(_), Some(verdict)) => ("unknown", verdict.forecast.choice.clone()),
            (Err(error), None) => ("NO", error.summary.clone()),
        };
        let starts = match judgement.needs(library) {
            true => starts.to_owned(),
            false => format!("{} (not needed)", starts.to_lowercase()),
        };
        [library.name().to_owned(), starts, what]
    };
    output.table(["library", "would start", "on"], Library::ALL.map(row));
    // The failure of a library that is needed ends the report, with its own advice.
    for library in Library::ALL.into_iter().filter(|&library| !judgement.needs(library)) {
        let Some(verdict) = judgement.forecast(library) else { continue };
        if let Some((fault, failure)) =
            verdict.forecast.faults.first().zip(verdict.failure.as_ref())
        {
            let advice = failure.advice.as_ref().map(|advice| format!(". Try: {advice}"));
            output.line(format!("for {}, {fault}{}", library.name(), advice.unwrap_or_default()));
        }
    }
    output.line("");
}

fn show_coverage(preflight: &Preflight, output: &mut Output) {
    let coverage = preflight.coverage;
    let rails: Vec<_> = preflight.rails.iter().map(|rail| &*rail.name).collect();
    let (pairs, all_pairs) = (coverage.pairs, coverage.all_pairs());
    let ports_left = preflight.ports_left.iter().copied().max().unwrap_or(0);
    let fields =
        json!({ "pairs": pairs, "all_pairs": all_pairs, "rails": rails, "ports_left": ports_left });
    output.field("coverage", fields);
    let sample = match pairs < all_pairs {
        true => format!(", each with {} peers", 2 * pairs / coverage.hosts),
        false => String::new(),
    };
    let rails = if rails.is_empty() { "no rail".into() } else { rails.join(", ") };
    output.line(format!("{rails}: {coverage}{sample}"));
    if ports_left > 0 {
        let hosts = preflight.ports_left.iter().filter(|&&left| left > 0).count();
        output.line(format!(
            "the search for captured ports ran out of time on {hosts} of them, with up to {ports_left} left"
        ));
    }
    output.line("");
}

fn show_measurements(preflight: &Preflight, output: &mut Output) {
    if !preflight.options.thorough {
        return;
    }
    let fields = preflight.measurements.iter().flat_map(|measurement| {
        measurement.qualities.iter().map(|quality| {
            json!({
                "host": preflight.hosts[quality.host],
                "rail": measurement.rail,
                "send_bits_per_second": quality.send,
                "receive_bits_per_second": quality.receive,
                "round_trip_seconds": quality.round_trip.map(|time| time.as_secs_f64()),
                "loss": quality.loss,
                "path_mtu": quality.mtu,
            })
        })
    });
    output.field("measurements", fields.collect::<Value>());

    for measurement in &preflight.measurements {
        let rows = worth_showing(measurement).into_iter().map(|(quality, remark)| {
            let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
            [
                format!("{}{remark}", preflight.hosts[quality.host]),
                show_bandwidth(quality.send),
                show_bandwidth(quality.receive),
                or_dash(quality.round_trip.map(|time| format!("{time:.0?}"))),
                or_dash(quality.loss.map(|loss| format!("{:.1}%", loss * 100.0))),
                or_dash(quality.mtu.map(|mtu| mtu.to_string())),
            ]
        });
        let on_rail = format!("host, on {}", measurement.rail);
        output
            .table([&on_rail, "sends", "receives", "round trip", "loss", "path MTU"], capped(rows));
        output.line("");
    }
}

/// The outliers first. Where the rest do not fit, a few stand for them.
fn worth_showing(measurement: &Measurement) -> Vec<(&Quality, &'static str)> {
    let is_outlier = |quality: &&Quality| {
        measurement.faults.iter().any(|fault| fault.bad_host() == Some(quality.host))
    };
    let (outliers, mut rest): (Vec<&Quality>, Vec<_>) =
        measurement.qualities.iter().partition(is_outlier);
    let mut rows: Vec<_> = outliers.into_iter().map(|quality| (quality, " (outlier)")).collect();
    if rows.len() + rest.len() <= MOST_ROWS || rest.len() <= SLOWEST_SHOWN + 2 {
        rows.extend(rest.into_iter().map(|quality| (quality, "")));
    } else {
        rest.sort_by(|one, other| one.bandwidth().total_cmp(&other.bandwidth()));
        rows.extend(rest[..SLOWEST_SHOWN].iter().map(|&quality| (quality, " (among the slowest)")));
        rows.extend([
            (rest[rest.len() / 2], " (the median)"),
            (rest[rest.len() - 1], " (the fastest)"),
        ]);
    }
    rows
}
