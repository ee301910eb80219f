//! The rankwire command: a wrapper for a job's ranks, and a preflight for its network.
//!
//! It is a library so that the Python wheel can carry the same command.

mod check;
mod dial;
mod ifaces;
mod link;
mod listen;
mod output;
mod place;
mod run;
mod status;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::output::Output;

/// Gets the ranks of a job to find each other, and names the cause when they cannot.
#[derive(Parser)]
#[command(name = "rankwire", bin_name = "rankwire", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on stdout
    #[arg(long, global = true)]
    json: bool,
}

const AFTER_HELP: &str = "\
Settings come from RANKWIRE_ and NCCL_ variables, ~/.nccl.conf and /etc/nccl.conf.
Exit status: 0 for success, 1 for a diagnosed failure, 2 for wrong usage.
Once `run` has started its command, the status is the command's.";

#[derive(Subcommand)]
enum Command {
    /// Start a job's command on an interface that works, and name the rank that fails
    Run(run::Args),
    /// Tell whether NCCL, Gloo and rankwire would start in this job, and name the bad hosts
    Check(check::Args),
    /// Show which interfaces the selector picks, and why it passes over the rest
    Ifaces(ifaces::Args),
    /// Accept one typed connection and echo its 4 bytes, or say why none came
    Listen(link::Args),
    /// Open one typed connection and send 4 bytes, or say why that fails
    Dial(link::Args),
    /// Ask this user's running jobs on this host who is waiting in what, and for whom
    Status,
}

/// Runs the command, with the program's name first in `args`. Returns its exit status.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let this = std::env::current_exe().unwrap_or_else(|_| "rankwire".into());
    run_as(&[this.into()], args)
}

/// As [`run`], inside another program such as Python. `program` is the words that start the command
/// in a new process, which `check --local` does.
///
/// The `run` command forks and takes this process's signals, so call it with no other thread running.
pub fn run_as(
    program: &[OsString],
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(usage) => {
            // There is nowhere left to report a closed stderr.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let mut output = Output::new(cli.json);
    rankwire::log::enable();
    let result = match cli.command {
        Command::Run(args) => match run::run(&args, &mut output) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Check(args) => check::run(&args, program, &mut output),
        Command::Ifaces(args) => ifaces::run(&args, &mut output),
        Command::Listen(args) => listen::run(&args, &mut output),
        Command::Dial(args) => dial::run(&args, &mut output),
        Command::Status => status::run(&mut output),
    };
    output.finish(result)
}
