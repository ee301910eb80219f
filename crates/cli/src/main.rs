//! The `rankwire` command.

#[cfg(target_env = "gnu")]
mod sys;

use std::process::ExitCode;

fn main() -> ExitCode {
    rankwire_cli::run(std::env::args_os()).into()
}
