//! Builds and runs the C++ program whose processes are the ranks.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwire_benches::{median, output_folder, ratio};
use rankwire_tests::{Host, Lab, Program, built, peers, repository};
use serde_json::Value;

use crate::Options;
use crate::plan::{Layout, Library, Operation};

pub(crate) struct Driver(Program);

/// What the driver printed: one object a job, with `lib`, `tcp_connects` and the `seconds` of each operation.
pub(crate) struct Timings {
    labels: Vec<String>,
    jobs: Vec<Value>,
}

impl Driver {
    /// Installs and compiles whatever these options need.
    pub(crate) fn build(options: &Options) -> Driver {
        peers::install(&["system"]);
        let mut driver = Program::new(compile())
            .words(&format!("--runs {} --limit {}", options.runs, options.limit));
        for library in &options.libs {
            let path = match library {
                Library::Rankwire | Library::RankwireTls => {
                    options.rankwire.clone().unwrap_or_else(|| built::shared_library().into())
                }
                Library::Nccl | Library::NcclNospin => {
                    peers::install(&["nccl"]);
                    peers::nccl_library()
                }
                Library::Star => PathBuf::new(),
            };
            driver = driver.arg("--lib").arg(format!("{library}={}", path.display()));
        }
        Driver(driver)
    }

    pub(crate) fn run(&self, layout: &Layout, operations: &[Operation]) -> Timings {
        let hosts = Lab::new().cluster(layout.hosts);
        let placement = if layout.scatter { "scatter" } else { "block" };
        let program = (self.0.clone().on(&hosts[0]))
            .words(&format!("--per-host {} --placement {placement}", layout.per_host))
            .args(
                operations.iter().flat_map(|operation| ["--op".to_owned(), operation.to_string()]),
            )
            .args(
                hosts.iter().map(Host::network_namespace).flat_map(|path| ["--host".into(), path]),
            );
        // The driver keeps each job to its limit.
        let outcome = program.spawn().wait_within(Duration::MAX);
        eprint!("{}", outcome.stderr);
        let jobs =
            outcome.stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        Timings { labels: operations.iter().map(Operation::label).collect(), jobs }
    }
}

impl Timings {
    /// Whether every job of this library ran to its end.
    pub(crate) fn finished(&self, library: Library) -> bool {
        self.jobs_of(library).next().is_some()
    }

    /// The median time an iteration, if the library has this operation.
    pub(crate) fn of(&self, library: Library, label: &str) -> Option<Duration> {
        let index = self.labels.iter().position(|known| known == label)?;
        let seconds: Vec<_> =
            self.jobs_of(library).filter_map(|job| job["seconds"][index].as_f64()).collect();
        (!seconds.is_empty()).then(|| median(seconds.into_iter().map(Duration::from_secs_f64)))
    }

    pub(crate) fn ratio(&self, a: Library, b: Library, label: &str) -> Option<f64> {
        Some(ratio(self.of(a, label)?, self.of(b, label)?))
    }

    /// How many TCP connections a whole job opened.
    pub(crate) fn tcp_connects(&self, library: Library) -> Option<u64> {
        self.jobs_of(library).last()?["tcp_connects"].as_u64()
    }

    fn jobs_of(&self, library: Library) -> impl Iterator<Item = &Value> {
        self.jobs.iter().filter(move |job| job["lib"] == library.to_string())
    }
}

fn compile() -> PathBuf {
    let binary = output_folder().join("yardstick-driver");
    let folder = fs::read_dir(repository().join("benches/yardstick"))
        .expect("the driver's sources are there");
    let files: Vec<_> = folder.flatten().map(|entry| entry.path()).collect();
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if files.iter().any(|file| modified(file) >= modified(&binary)) {
        // -rdynamic lets NCCL find the `send`, `recv` and `accept` that nccl.cc puts in libc's place.
        let compiler = Program::new("g++")
            .words("-std=c++20 -O2 -Wall -Werror -rdynamic -pthread -o")
            .arg(&binary);
        compiler
            .args(files.iter().filter(|file| file.extension() == Some("cc".as_ref())))
            .arg("-ldl")
            .run()
            .assert_ok();
    }
    binary
}
