//! `rankwire check`: the preflight. It foretells NCCL's and Gloo's start, does what a collective
//! library would, and reports on the job.

mod differences;
mod exercise;
mod judgement;
mod local;
mod record;
mod report;
mod roll_call;
mod slurm;

use std::ffi::OsString;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rankwire::config::{Launcher, Setting};
use rankwire::proxy::Service;
use rankwire::survey::preflight::{Options, Preflight};
use rankwire::{Cause, Config, Error, Group, Result, survey};

use self::exercise::{Echo, Steps, Timings};
use self::judgement::{Judgement, Library};
use self::record::Record;
use self::roll_call::RollCall;
use self::slurm::Step;
use crate::output::Output;
use crate::place::Place;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_LOCAL_RANKS: i64 = 16384;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Whose start must work [default: rankwire,nccl, and gloo too under PyTorch's variables]
    #[arg(long = "for", value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    libraries: Vec<Library>,
    /// Also measure bandwidth, round trip, loss and path MTU, and try more pairs and ports
    #[arg(long)]
    thorough: bool,
    /// Fail on any finding
    #[arg(long)]
    strict: bool,
    /// Run N ranks on this machine, with no launcher
    #[arg(long, value_name = "N", conflicts_with_all = ["rank", "nranks"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MOST_LOCAL_RANKS))]
    local: Option<u32>,
    #[command(flatten)]
    place: Place,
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
    let mut config = args.place.config();
    let settings = config.load()?;
    if settings.given(Setting::Timeout).is_none() {
        config = config.timeout(Some(DEFAULT_TIMEOUT));
    }
    config = survey::must_agree(config)?;
    if let Some(nranks) = args.local {
        return local::run(args, config, nranks, program, output);
    }
    if args.by_local {
        config = config.one_host();
    }

    let rank = match args.place.given() {
        Some((rank, nranks)) => Rank { config, rank, nranks, launcher: None },
        None => {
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

impl Args {
    fn needs(&self, library: Library) -> bool {
        if !self.libraries.is_empty() {
            return self.libraries.contains(&library);
        }
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        library != Library::Gloo
            || is_set("MASTER_ADDR")
            || (is_set("RANK") && is_set("WORLD_SIZE"))
    }

    fn options(&self, step: Option<&Step>) -> Options {
        let mut options = Options::default();
        options.nccl = self.needs(Library::Nccl);
        options.gloo = self.needs(Library::Gloo);
        options.thorough = self.thorough;
        options.host_name = step.map(|step| step.own_node.clone());
        options
    }
}

impl Rank {
    fn check(&self, args: &Args, output: &mut Output) -> Result<()> {
        output.field("rank", self.rank);
        output.field("nranks", self.nranks);
        let step = Step::read();
        let options = args.options(step.as_ref());
        let mut judgement = Judgement::new(args.needs(Library::Rankwire), step.is_some());

        // It outlives the group, so that peers hear of a failure from the group first.
        let proxy = Service::new(Echo)?.spawn()?;
        let mut steps = Steps::new(self.rank == 0 && output.is_terminal());
        let group = match steps.time("join", || Group::join(&self.config, self.rank, self.nranks)) {
            Ok(group) => group,
            Err(error) => {
                steps.finish();
                return self.without_group(error, step, &options, judgement, output);
            }
        };
        output.field("local_rank", group.local_rank());
        output.field("hosts", group.host_count());

        make_room_for_probes(&group);
        let mut commentary = steps.commentary();
        let exercised = group.serve_proxy(proxy.control()).and_then(|()| {
            steps.time("barrier", || group.barrier())?;
            // A job whose root is on loopback opens no port, unless another library's would be tried.
            let has_no_port = group.party(self.rank)?.address.is_none() && group.host_count() > 1;
            if !has_no_port || args.needs(Library::Nccl) || args.needs(Library::Gloo) {
                let survey = || Preflight::take(&group, &options, &mut commentary);
                judgement.preflight = Some(steps.time("survey", survey)?);
            }
            exercise::run(&group, args.bytes, &mut steps)
        });
        let timings = steps.finish();
        let result = self.report(&group, exercised.map(|()| timings), args, &mut judgement, output);
        let closed =
            result.inspect_err(|error| group.fail(error.clone())).and_then(|()| group.close());
        if let Err(error) = closed {
            judgement.rankwire = Err(error);
        }
        self.conclude(&judgement, self.rank == 0, output)
    }

    /// Gathers what the ranks have seen, which rank 0 prints, and then holds. If the group has
    /// failed, rank 0 still prints what the survey had found.
    fn report(
        &self,
        group: &Group,
        timings: Result<Timings>,
        args: &Args,
        judgement: &mut Judgement,
        output: &mut Output,
    ) -> Result<()> {
        let (record, wants_all) = (Record::of(group), self.rank == 0 || args.strict);
        let gathered =
            timings.and_then(|timings| Ok((timings, record::gather(group, &record, wants_all)?)));
        judgement.rankwire =
            gathered.as_ref().map(|_| judgement::describe(group)).map_err(Error::clone);
        if self.rank == 0 {
            report::network(judgement, output);
        }
        let reported = if gathered.is_ok() { &record.findings[..] } else { &[] };
        let result = gathered.and_then(|(timings, records)| {
            judgement.set_findings(&records, args.strict);
            report::own_part(&record, &timings, output);
            if self.rank == 0 {
                report::whole_job(group, &records, &timings, self.launcher, output);
            }
            exercise::hold(group, args.hold)?;
            // A launcher ends the job when a rank fails, so none does before the report is out.
            group.barrier()
        });

        // What is in the job's report has been said once, which is enough for people.
        for finding in group.findings() {
            if output.is_json() || !reported.contains(&finding) {
                output.finding(finding);
            }
        }
        result
    }

    /// If ranks are missing, the others still check their own hosts, and name the absent nodes.
    fn without_group(
        &self,
        error: Error,
        step: Option<Step>,
        options: &Options,
        mut judgement: Judgement,
        output: &mut Output,
    ) -> Result<()> {
        let mut roll_call = None;
        if error.cause == Cause::MissingRanks && (step.is_some() || options.nccl || options.gloo) {
            match RollCall::take(self, step.as_ref(), &error.ranks, options) {
                Ok(taken) => roll_call = Some(taken),
                Err(why) => tracing::info!("the roll call has failed: {why}"),
            }
        }
        let is_first = (0..self.rank).all(|rank| error.ranks.contains(rank));
        let reports = if roll_call.is_some() { is_first } else { self.rank == 0 };
        judgement.rankwire = Err(error);
        if let Some(RollCall { absences, preflight }) = roll_call {
            judgement.absences = absences;
            judgement.preflight = Some(preflight);
        }
        if reports {
            report::network(&judgement, output);
        }
        self.conclude(&judgement, reports, output)
    }

    /// The outcome of this process. With `reports`, it has printed the job's report.
    fn conclude(&self, judgement: &Judgement, reports: bool, output: &mut Output) -> Result<()> {
        if reports {
            report::verdicts(judgement, output);
        }
        let Some(mut failure) = judgement.failure() else { return Ok(()) };
        if reports && !output.is_json() && judgement.rankwire.is_ok() {
            // The report has just shown it.
            failure.evidence.notes.clear();
        }
        if !reports && self.launcher.is_some() && judgement.is_common() {
            output.leave_to_another_rank();
        }
        Err(failure)
    }
}

/// A host dials all its peers on all its rails at once, which can take over 1,024 descriptors.
fn make_room_for_probes(group: &Group) {
    if group.host_count() > 2
        && let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
    {
        // If this fails and it matters, the survey says so.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds| seconds < 1e8);
    seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).ok_or("not a number of seconds")
}
