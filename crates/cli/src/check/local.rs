//! `check --local N`: this process is rank 0, and starts the others.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rankwire::config::Setting;
use rankwire::socket::{os_error, random_bytes};
use rankwire::{Cause, Config, Error, RankSet, Result};
use serde_json::Value;

use super::{Args, Rank};
use crate::output::Output;

/// How long the other ranks get to report, once rank 0 has failed.
const GRACE: Duration = Duration::from_secs(2);

/// The other ranks. Any that are left when it is dropped are killed.
struct Others {
    /// From rank 1 up.
    children: Vec<Child>,
    /// Each appends its line of JSON here. Unlike pipes, it takes one descriptor and never fills.
    reports: File,
}

pub(super) fn run(
    args: &Args,
    config: Config,
    nranks: u32,
    program: &[OsString],
    output: &mut Output,
) -> Result<()> {
    let settings = config.load()?;
    // A key of its own keeps this job apart from every other.
    let key = format!("{:032x}", u128::from_ne_bytes(random_bytes()));
    let config = config.one_host().job_key(&key);

    let mut others = Others::new().map_err(|error| os_error("start the ranks", error))?;
    for rank in 1..nranks {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args(["check", "--json", "--by-local"]);
        command.args([format!("--rank={rank}"), format!("--nranks={nranks}")]);
        command.args([
            format!("--bytes={}", args.bytes),
            format!("--hold={}", args.hold.as_secs_f64()),
        ]);
        command.args(args.place.root.iter().map(|root| format!("--root={root}")));
        command.args(args.place.timeout.iter().map(|timeout| format!("--timeout={timeout}")));
        command.args(args.libraries.iter().map(|library| format!("--for={}", library.key())));
        command.args(args.strict.then_some("--strict"));
        command.env(Setting::JobKey.name(), &key);
        if settings.given(Setting::Log).is_none() {
            // Rank 0 gives the same warnings.
            command.env(Setting::Log.name(), "error");
        }
        others
            .start(command)
            .map_err(|error| os_error(format_args!("start rank {rank}"), error))?;
    }

    let own = Rank { config, rank: 0, nranks, launcher: None }.check(args, output);
    let patience = if own.is_ok() { settings.timeout() } else { Some(GRACE) };
    let reports = others.wait(patience).map_err(|error| os_error("wait for the ranks", error))?;
    let failure = first_failure(&reports, nranks);
    output.relay(reports.into_values());
    own.and(failure.map_or(Ok(()), Err))
}

impl Others {
    fn new() -> io::Result<Self> {
        let reports = memfd_create("rankwire-reports", MFdFlags::MFD_CLOEXEC)?;
        fcntl(&reports, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        Ok(Self { children: Vec::new(), reports: reports.into() })
    }

    fn start(&mut self, mut command: Command) -> io::Result<()> {
        self.children.push(command.stdin(Stdio::null()).stdout(self.reports.try_clone()?).spawn()?);
        Ok(())
    }

    /// The reports, by rank, of those that end within `patience`.
    fn wait(mut self, patience: Option<Duration>) -> io::Result<BTreeMap<u64, Value>> {
        let start = Instant::now();
        for child in &mut self.children {
            while child.try_wait()?.is_none()
                && patience.is_none_or(|limit| start.elapsed() < limit)
            {
                thread::sleep(Duration::from_millis(2));
            }
        }
        self.kill();
        let mut lines = String::new();
        self.reports.rewind()?;
        self.reports.read_to_string(&mut lines)?;
        let reports = lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        Ok(reports.filter_map(|report| Some((report["rank"].as_u64()?, report))).collect())
    }

    fn kill(&mut self) {
        // Both fail only for a child that is gone already.
        self.children.iter_mut().for_each(|child| _ = child.kill());
        self.children.drain(..).for_each(|mut child| _ = child.wait());
    }
}

impl Drop for Others {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Rank 0 can finish its part while another rank fails in its last call.
fn first_failure(reports: &BTreeMap<u64, Value>, nranks: u32) -> Option<Error> {
    let diagnosis = |report: &Value| serde_json::from_value(report.get("diagnosis")?.clone()).ok();
    let silent: RankSet = (1..nranks).filter(|&rank| !reports.contains_key(&rank.into())).collect();
    reports.values().find_map(diagnosis).or_else(|| {
        let summary = format!("{} ended with no report", silent.named());
        (!silent.is_empty()).then(|| Error::new(Cause::PeerExited, summary).with_ranks(silent))
    })
}
