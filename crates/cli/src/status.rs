//! `rankwire status`: who is waiting in what, and for whom.

use std::time::Duration;

use rankwire::status::{self, Rank, Wait};
use rankwire::{RankSet, Result};
use serde_json::{Value, json};

use crate::output::Output;

/// A rank answers from a thread that does nothing else, so this is generous.
const PATIENCE: Duration = Duration::from_secs(1);

/// The ranks of a job that are in one state.
struct Row {
    ranks: RankSet,
    pid: u32,
    state: String,
    waited: Option<Duration>,
    awaited: RankSet,
}

pub(crate) fn run(output: &mut Output) -> Result<()> {
    let ranks = status::ranks(PATIENCE)?;
    let jobs: Vec<_> = ranks.chunk_by(|a, b| (a.job, a.nranks) == (b.job, b.nranks)).collect();
    output.field("jobs", jobs.iter().map(|job| job_json(job)).collect::<Value>());
    if jobs.is_empty() {
        output.line("this user has no job running on this host");
    }
    for (index, job) in jobs.into_iter().enumerate() {
        if index > 0 {
            output.line("");
        }
        print_job(job, output);
    }
    Ok(())
}

fn print_job(job: &[Rank], output: &Output) {
    output.line(format!("job {:08x}, of size {}", job[0].job, job[0].nranks));
    let cells = |row: Row| {
        let more = if row.ranks.len() > 1 { ", ..." } else { "" };
        let waited = row.waited.map(|waited| format!("{:.1} s", waited.as_secs_f64()));
        let awaited = if row.awaited.is_empty() { String::new() } else { row.awaited.named() };
        let pid = format!("{}{more}", row.pid);
        [row.ranks.to_string(), pid, row.state, waited.unwrap_or_default(), awaited]
    };
    output.table(["rank", "pid", "state", "waited", "for"], rows(job).into_iter().map(cells));

    // Ranks that wait for the same thing say it in nearly the same words.
    let reports = job.iter().filter_map(|rank| rank.report.as_ref());
    let mut said = Vec::new();
    for error in reports.flat_map(|report| report.failure.iter().chain(&report.troubles)) {
        if !said.contains(&(error.cause, &error.ranks)) {
            said.push((error.cause, &error.ranks));
            error.to_string().lines().for_each(|line| output.line(line));
        }
    }
}

fn rows(job: &[Rank]) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for rank in job {
        let waits = rank.report.iter().flat_map(|report| &report.waits).map(Some);
        let is_idle = waits.clone().next().is_none();
        for wait in waits.chain(is_idle.then_some(None)) {
            let state = wait.map_or(state(rank).into(), |wait| format!("in {}", wait.call));
            let awaited = wait.map(|wait| wait.ranks.clone()).unwrap_or_default();
            let waited = wait.map(|wait| wait.waited);
            match rows.iter_mut().find(|row| row.state == state && row.awaited == awaited) {
                Some(row) => {
                    row.ranks.insert(rank.rank);
                    row.waited = row.waited.max(waited);
                }
                None => {
                    let ranks = [rank.rank].into_iter().collect();
                    rows.push(Row { ranks, pid: rank.pid, state, waited, awaited });
                }
            }
        }
    }
    rows
}

fn state(rank: &Rank) -> &'static str {
    match &rank.report {
        None if is_stopped(rank.pid) => "stopped",
        None => "not answering",
        Some(report) if !report.waits.is_empty() => "waiting",
        Some(report) if report.failure.is_some() => "failed",
        Some(_) => "between calls",
    }
}

fn is_stopped(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().any(|line| line.starts_with("State:") && line.contains("stop"))
}

fn job_json(job: &[Rank]) -> Value {
    let ranks: Value = job.iter().map(rank_json).collect();
    json!({ "job": format!("{:08x}", job[0].job), "nranks": job[0].nranks, "ranks": ranks })
}

fn rank_json(rank: &Rank) -> Value {
    let wait = |wait: &Wait| json!({ "call": wait.call, "seconds": wait.waited.as_secs_f64(), "for": wait.ranks.to_string() });
    let report = rank.report.iter();
    let troubles = report.clone().flat_map(|report| report.failure.iter().chain(&report.troubles));
    json!({
        "rank": rank.rank,
        "pid": rank.pid,
        "state": state(rank),
        "waits": report.flat_map(|report| &report.waits).map(wait).collect::<Value>(),
        "troubles": troubles.map(crate::output::describe).collect::<Value>(),
    })
}
