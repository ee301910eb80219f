//! The `rankwire` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    rankwire_cli::run(std::env::args_os()).into()
}
