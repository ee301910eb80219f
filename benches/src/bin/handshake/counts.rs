//! Counting under valgrind. Two runs of different lengths cancel the program's start-up.

use rankwire_benches::output_folder;
use rankwire_tests::{Program, peers};

const SHORT: u64 = 20;
const LONG: u64 = 220;

/// Instructions and system calls for one connection of `kind`.
pub(crate) fn per_connection(kind: &str) -> (u64, u64) {
    peers::install(&["system"]);
    let (short, long) = (count(kind, SHORT), count(kind, LONG));
    let each = |short, long: u64| (long - short + (LONG - SHORT) / 2) / (LONG - SHORT);
    (each(short.0, long.0), each(short.1, long.1))
}

fn count(kind: &str, count: u64) -> (u64, u64) {
    let profile = output_folder().join(format!("handshake-{kind}.callgrind"));
    let outcome = Program::new("valgrind")
        .words("--tool=callgrind --collect-systime=yes")
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(std::env::current_exe().expect("this program has a path"))
        .words(&format!("--only {kind} --count {count}"))
        .run();
    let totals = outcome.assert_ok().stderr.split("Collected :").nth(1).unwrap_or_default();
    let mut totals = totals.split_whitespace().map_while(|total| total.parse().ok());
    totals.next().zip(totals.next()).expect("callgrind prints its totals")
}
