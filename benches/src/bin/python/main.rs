//! Each Python call beside its Rust twin, between two processes of this host.

mod twin;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rankwire_benches::{Cell, Report, Table, ratio, sample_in_turn};
use rankwire_tests::{built, peers, repository};

const NONE: &[u64] = &[0];
const BOTH: &[u64] = &[64, 16 << 20];
const CALLS: &[(&str, &[u64])] = &[
    ("select_interface", NONE),
    ("join, close", NONE),
    ("split, close", NONE),
    ("barrier", NONE),
    ("broadcast_into", BOTH),
    ("broadcast", BOTH),
    ("allgather_into", BOTH),
    ("allgather", BOTH),
    ("alltoall_into", BOTH),
    ("send, recv_into", BOTH),
    ("send, recv", BOTH),
    ("store: set, get", BOTH),
    ("store: add", NONE),
];
const BATCH: Duration = Duration::from_millis(20);
const BATCHES: usize = 9;

/// The two ranks of one language.
struct Pair([Child; 2]);

fn main() -> rankwire::Result<()> {
    if let Some(rank) = std::env::args().nth(1) {
        return twin::serve(rank.parse().expect("this benchmark takes no options"));
    }
    peers::install(&["python"]);
    let this = std::env::current_exe().expect("/proc is mounted");
    let mut python =
        Pair::start("python", &[built::python(), &repository().join("benches/python/calls.py")]);
    let mut rust = Pair::start("rust", &[this]);

    let mut table = Table::new("Python beside Rust", ["call", "bytes", "Rust", "Python", "cost"]);
    for &(call, sizes) in CALLS {
        for &size in sizes {
            let mut count = 1;
            python.time(call, size, count);
            while rust.time(call, size, count) * count < BATCH {
                count *= 2;
            }
            let [rust, python] = sample_in_turn(
                BATCHES,
                [&mut || rust.time(call, size, count), &mut || python.time(call, size, count)],
            );
            let bytes = if size == 0 { Cell::Empty } else { Cell::Bytes(size) };
            table.row([
                call.into(),
                bytes,
                rust.into(),
                python.into(),
                Cell::Ratio(ratio(python, rust)),
            ]);
        }
    }
    Report::new("python").add(table);
    Ok(())
}

impl Pair {
    fn start(language: &str, words: &[impl AsRef<OsStr>]) -> Self {
        Self(["0", "1"].map(|rank| {
            Command::new(&words[0])
                .args(&words[1..])
                .arg(rank)
                .env("RANKWIRE_JOB_KEY", format!("{language} {}", std::process::id()))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .expect("a rank starts")
        }))
    }

    /// The time of one call in a batch of `count`.
    fn time(&mut self, call: &str, size: u64, count: u32) -> Duration {
        for stdin in self.0.iter_mut().flat_map(|rank| &mut rank.stdin) {
            writeln!(stdin, "{call} {size} {count}").expect("the rank is running");
        }
        let seconds = self.0.iter_mut().flat_map(|rank| &mut rank.stdout).map(|stdout| {
            let line = BufReader::new(stdout).lines().next().and_then(Result::ok);
            line.and_then(|line| line.parse().ok()).expect("the rank answers with seconds")
        });
        Duration::from_secs_f64(seconds.fold(0.0, f64::max)) / count
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| rank.stdin = None);
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}
