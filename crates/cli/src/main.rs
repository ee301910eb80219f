//! The `rankwire` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    rankwire_cli::run(std::env::args_os()).into()
}

// Every rank starts this program and forks it twice, and each shared library slows both down. With
// the unwinder linked in, the linker drops libgcc_s.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "the block declares nothing")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
