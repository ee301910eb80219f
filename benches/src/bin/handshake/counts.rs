//! Counting under valgrind and strace. Two runs of different lengths cancel the program's start-up.

use rankwire_benches::output_folder;
use rankwire_tests::Program;

const SHORT: u64 = 20;
const LONG: u64 = 220;

/// User-space instructions for one connection of `kind`. Valgrind hides the CPU's SHA extensions,
/// so this counts SHA-256 in software.
pub(crate) fn instructions(kind: &str) -> u64 {
    let profile = output_folder().join(format!("handshake-{kind}.callgrind"));
    let valgrind = Program::new("valgrind")
        .arg("--tool=callgrind")
        .arg(format!("--callgrind-out-file={}", profile.display()));
    per_connection(valgrind, kind, "Collected :")
}

/// System calls for one connection of `kind`.
pub(crate) fn system_calls(kind: &str) -> u64 {
    per_connection(
        Program::new("strace").words("--summary-only --summary-columns=calls"),
        kind,
        " total",
    )
}

/// The tool prints its count as the only number on the line that holds `label`.
fn per_connection(tool: Program, kind: &str, label: &str) -> u64 {
    let tool = tool.arg(std::env::current_exe().expect("this program has a path"));
    let [short, long] = [SHORT, LONG].map(|count| {
        let outcome = tool.clone().words(&format!("--only {kind} --count {count}")).run();
        let line = outcome.assert_ok().stderr.lines().rfind(|line| line.contains(label));
        let number =
            line.and_then(|line| line.split_whitespace().find_map(|word| word.parse::<u64>().ok()));
        number.expect("the tool prints its total")
    });
    (long.saturating_sub(short) + (LONG - SHORT) / 2) / (LONG - SHORT)
}
