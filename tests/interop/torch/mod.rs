//! Unmodified PyTorch jobs across hosts, through each way in.

mod launchers;
mod networks;

use std::path::PathBuf;
use std::time::Duration;

use rankwire_tests::{Host, Outcome, Process, Program, built, repository};

/// Several imports of PyTorch on a busy machine.
const SLOW_IMPORTS: Duration = Duration::from_secs(240);

#[derive(Clone, Copy)]
enum PyTorch {
    Newest,
    Oldest,
}

impl PyTorch {
    /// A Python that has it, and the wheel.
    fn python(self) -> PathBuf {
        let profile = built::python().ancestors().nth(3).unwrap();
        match self {
            Self::Newest => built::python().into(),
            Self::Oldest => profile.join("venv25/bin/python"),
        }
    }

    fn torchrun(self, host: &Host, words: &str) -> Program {
        host.program(self.python()).words("-m torch.distributed.run").words(words)
    }
}

fn script(name: &str) -> PathBuf {
    repository().join("crates/python/tests").join(name)
}

/// Waits for all of them, and asserts that they succeed.
#[track_caller]
fn finish(processes: impl IntoIterator<Item = Process>) -> Vec<Outcome> {
    let processes: Vec<_> = processes.into_iter().collect();
    let outcomes: Vec<_> = processes.into_iter().map(|it| it.wait_within(SLOW_IMPORTS)).collect();
    assert!(outcomes.iter().all(|outcome| outcome.status.success()), "{outcomes:#?}");
    outcomes
}

/// The lines that start with `start`, from all of `outcomes`, sorted.
fn lines<'a>(outcomes: &'a [Outcome], start: &str) -> Vec<&'a str> {
    let all = outcomes.iter().flat_map(|outcome| outcome.stdout.lines());
    let mut lines: Vec<_> = all.filter(|line| line.starts_with(start)).collect();
    lines.sort_unstable();
    lines
}

/// Asserts that two ranks of ddp.py have ended with the same weights.
#[track_caller]
fn assert_trained(outcomes: &[Outcome]) {
    let weights = lines(outcomes, "weights ");
    assert!(weights.len() == 2 && weights[0] == weights[1], "{outcomes:#?}");
}

/// Lets in only what PyTorch itself needs.
fn close_other_ports(host: &Host) {
    host.filter("input", "iifname != lo tcp flags == syn tcp dport != { 29500, 32768-60999 } drop");
}
