//! `rankwire check`: the preflight. It does what a collective library would, and reports on the job.

mod agreement;
mod exercise;
mod local;
mod record;
mod report;

use std::ffi::OsString;
use std::time::Duration;

use rankwire::config::{Launcher, Setting};
use rankwire::proxy::Service;
use rankwire::{Config, Error, Group, Result};

use self::exercise::{Echo, Steps};
use self::record::Record;
use crate::output::Output;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_LOCAL_RANKS: i64 = 16384;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run N ranks on this machine, with no launcher
    #[arg(long, value_name = "N", conflicts_with_all = ["rank", "nranks"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MOST_LOCAL_RANKS))]
    local: Option<u32>,
    /// Where to meet: rank 0's address or name, and perhaps a port
    #[arg(long, value_name = "ADDR")]
    root: Option<String>,
    /// This process's rank, where no launcher gives one
    #[arg(long, value_name = "R", requires = "nranks")]
    rank: Option<u32>,
    /// How many ranks the job has
    #[arg(long, value_name = "N", requires = "rank")]
    nranks: Option<u32>,
    /// Seconds that the join or a call may wait, or "none" [default: RANKWIRE_TIMEOUT, or 60]
    #[arg(long, value_name = "S")]
    timeout: Option<String>,
    /// Bytes that each rank gives to the allgather
    #[arg(long, value_name = "B", default_value_t = 16384)]
    bytes: usize,
    /// Then stay for S seconds, with a barrier ten times a second
    #[arg(long, value_name = "S", default_value = "0", hide_default_value = true, value_parser = seconds)]
    hold: Duration,
    /// This process was started by `--local`.
    #[arg(long, hide = true)]
    by_local: bool,
}

/// One process of the check.
struct Rank {
    config: Config,
    rank: u32,
    nranks: u32,
    /// What started it, if that gathers the output of all ranks in one log.
    launcher: Option<Launcher>,
}

/// `program` is the words that start this command again.
pub(crate) fn run(args: &Args, program: &[OsString], output: &mut Output) -> Result<()> {
    let mut config = Config::new();
    if let Some(root) = &args.root {
        config = config.with_flag(Setting::Root, "--root", root);
    }
    if let Some(timeout) = &args.timeout {
        config = config.with_flag(Setting::Timeout, "--timeout", timeout);
    }
    let settings = config.load()?;
    if settings.given(Setting::Timeout).is_none() {
        config = config.timeout(Some(DEFAULT_TIMEOUT));
    }
    config = agreement::declare(config, &settings);
    if let Some(nranks) = args.local {
        return local::run(args, config, nranks, program, output);
    }
    if args.by_local {
        config = config.one_host();
    }

    let rank = match (args.rank, args.nranks) {
        (Some(rank), Some(nranks)) => Rank { config, rank, nranks, launcher: None },
        _ => {
            let advice =
                "start it with srun, mpirun or torchrun, or give --local N, or --rank and --nranks";
            let launch = settings.launch().map_err(|error| error.with_advice(advice))?;
            Rank {
                config,
                rank: launch.rank,
                nranks: launch.nranks,
                launcher: Some(launch.launcher),
            }
        }
    };
    rank.check(args, output).inspect_err(|error| {
        if rank.launcher.is_some() {
            output.share_log(error, rank.rank, rank.nranks);
        }
    })
}

impl Rank {
    fn check(&self, args: &Args, output: &mut Output) -> Result<()> {
        output.field("rank", self.rank);
        output.field("nranks", self.nranks);
        // It outlives the group, so that peers hear of a failure from the group first.
        let proxy = Service::new(Echo)?.spawn()?;
        let mut steps = Steps::new(self.rank == 0 && output.is_terminal());
        let group = steps.time("join", || Group::join(&self.config, self.rank, self.nranks))?;
        let mut reported = Vec::new();
        let serving = group.serve_proxy(proxy.control());
        let result =
            serving.and_then(|()| self.use_group(&group, args, steps, output, &mut reported));

        // What is in the job's report has been said once, which is enough for people.
        for finding in group.findings() {
            if output.is_json() || !reported.contains(&finding) {
                output.finding(finding);
            }
        }
        result.inspect_err(|error| group.fail(error.clone()))?;
        group.close()
    }

    fn use_group(
        &self,
        group: &Group,
        args: &Args,
        mut steps: Steps,
        output: &mut Output,
        reported: &mut Vec<Error>,
    ) -> Result<()> {
        output.field("local_rank", group.local_rank());
        output.field("hosts", group.host_count());
        exercise::run(group, args.bytes, &mut steps)?;
        let timings = steps.finish();

        let record = Record::of(group);
        report::own_part(&record, &timings, output);
        let records = record.gather(group)?;
        *reported = record.findings;
        if let Some(records) = records {
            report::whole_job(group, &records, &timings, self.launcher, output);
        }
        exercise::hold(group, args.hold)?;
        if self.rank == 0 {
            output.success(report::verdict(group));
        }
        Ok(())
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds| seconds < 1e8);
    seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).ok_or("not a number of seconds")
}
