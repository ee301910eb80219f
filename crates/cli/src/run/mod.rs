//! `rankwire run`: starts a command with the interface that works, and watches over its job.
//!
//! ```text
//! rankwire run ─┬─ rw-keeper ── COMMAND ── …
//!               └─ rw-witness
//! ```
//!
//! The command stays in our process group and on our descriptors, so terminals and job control
//! work as they would without us. The keeper ends what is left if we are killed, and the witness
//! tells which signals the command has had already.

mod ending;
mod environment;
mod keeper;
mod plugin;
mod processes;
mod supervisor;
mod sys;
mod witness;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rankwire::config::Setting;
use rankwire::survey::{self, Library, Survey};
use rankwire::{Cause, Config, Group, Result, Settings, printable};

use self::ending::Ending;
use self::environment::Variables;
use self::keeper::Keeper;
use self::supervisor::Supervisor;
use self::witness::Witness;
use crate::output::Output;
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    place: Place,
    /// Seconds that the command may go on after another rank has failed, or "none" to leave it
    #[arg(long, value_name = "S", default_value = "30", value_parser = grace)]
    grace: Grace,
    /// Have NCCL send its data through rankwire's net plugin
    #[arg(long)]
    nccl_net: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// `None` is for ever.
#[derive(Clone, Copy)]
struct Grace(Option<Duration>);

/// Returns the command's exit status. If a signal has killed the command, it kills this process too.
/// An error means that the command was never started.
pub(crate) fn run(args: &Args, output: &mut Output) -> Result<u8> {
    // The name keeps this join apart from any that the command makes.
    let config = args.place.config().name("run");
    let settings = config.load()?;
    let ending = match args.place.given() {
        Some((rank, nranks)) => run_rank(args, config, rank, nranks)?,
        None => match settings.launcher()? {
            Some(launch) => run_rank(args, config, launch.rank, launch.nranks)
                .inspect_err(|error| output.share_log(error, launch.rank, launch.nranks))?,
            None => run_alone(args, config, &settings)?,
        },
    };
    Ok(ending.imitate())
}

fn run_rank(args: &Args, mut config: Config, rank: u32, nranks: u32) -> Result<Ending> {
    sys::share_one_heap();
    // Both are forks, so they come before the join starts a thread or opens a socket.
    let witness = Witness::start()?;
    let keeper = Keeper::start(&args.command)?;

    if args.nccl_net {
        config = config.must_agree("--nccl-net", "given");
    }
    let group = Group::join(&survey::must_agree(config)?, rank, nranks)?;
    let variables = prepare(args, &group).inspect_err(|error| group.fail(error.clone()))?;
    Supervisor::new(&group, args, keeper, witness)?.run(&variables)
}

fn prepare(args: &Args, group: &Group) -> Result<Variables> {
    let plugin = args.nccl_net.then(plugin::variable).transpose()?;
    let survey = Survey::take(group)?;
    let mut variables = interfaces(&survey)?;
    group.open_ring()?;
    variables.extend(plugin);
    variables.extend(environment::of_rank(group, &survey, &args.command[0])?);
    if group.rank() == 0 {
        say(&survey.summary());
        for finding in survey.findings() {
            // The net plugin keeps NCCL's data on its NIC, whatever the routes say.
            if !(args.nccl_net && finding.cause == Cause::RouteMismatch) {
                say(&format!("warning: {finding}"));
            }
        }
    }
    Ok(variables)
}

/// With no job to watch, this process becomes the command. It returns only if that fails.
fn run_alone(args: &Args, config: Config, settings: &Settings) -> Result<Ending> {
    let root = match (settings.root_ip()?, std::env::var("MASTER_ADDR")) {
        // This one is the command's own setting, and the command may wait until it resolves.
        (None, Ok(master)) => config.root(&master).load().and_then(|s| s.root_ip()).unwrap_or(None),
        (root, _) => root,
    };
    let survey = Survey::by_route(settings, root)?;
    let mut variables = interfaces(&survey)?;
    variables.extend(args.nccl_net.then(plugin::variable).transpose()?);
    say(&survey.summary());
    rankwire::log::flush();
    let error = sys::command(&args.command, sys::Inheritance::take()).envs(variables).exec();
    let ending = Ending::not_started(&error);
    say(&format!("{} {ending}", printable(&args.command[0].to_string_lossy())));
    Ok(ending)
}

fn interfaces(survey: &Survey) -> Result<Variables> {
    Library::ALL.into_iter().try_for_each(|library| survey.verdict(library))?;
    Ok(survey.exports().iter().map(|(name, value)| (name.into(), value.into())).collect())
}

/// Stdout is the command's. One write keeps the lines of ranks that share a log from mixing.
fn say(text: &str) {
    // A closed stderr is no reason to disturb the command.
    let _ = std::io::stderr().write_all(format!("rankwire: {text}\n").as_bytes());
}

/// A timeout's syntax, and 0 as well.
fn grace(text: &str) -> Result<Grace, &'static str> {
    if text.trim().trim_end_matches('s').parse() == Ok(0.0) {
        return Ok(Grace(Some(Duration::ZERO)));
    }
    let settings = Config::isolated([(Setting::Timeout.name(), text)]).load().ok();
    match settings.filter(|settings| settings.given(Setting::Timeout).is_some()) {
        Some(settings) => Ok(Grace(settings.timeout())),
        None => Err("it must be a number of seconds, or \"none\""),
    }
}
