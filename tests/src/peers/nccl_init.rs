//! Ranks of the real `ncclCommInitRank`, with no GPU.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Host, Job, Program, built, repository};

/// One communicator's worth of ranks: see `tests/peers/nogpu/init.cc` for the steps that they take.
///
/// Keep it for as long as they run, because it owns the file through which they share the unique id.
pub struct NcclInit {
    library: PathBuf,
    program: PathBuf,
    folder: TempDir,
}

impl NcclInit {
    /// On the current NCCL.
    #[expect(clippy::new_without_default, reason = "it runs a compiler")]
    pub fn new() -> NcclInit {
        NcclInit::of(super::nccl_library())
    }

    /// On this `libnccl.so.2`.
    pub fn of(library: PathBuf) -> NcclInit {
        built::compile(
            "gcc -shared -fPIC -Wl,-soname,libnvidia-ml.so.1",
            "tests/peers/nogpu/nvml.c",
            "libnvidia-ml.so.1",
        );
        let program = built::compile("g++ -std=c++20 -O1", "tests/peers/nogpu/init.cc", "init");
        NcclInit { library, program, folder: TempDir::new().expect("/tmp is writable") }
    }

    /// One rank, with steps such as `split hold=5 abort`, or none.
    pub fn rank(&self, rank: usize, nranks: usize, steps: &str) -> Program {
        Program::new("env").args(self.command_line(rank, nranks, steps))
    }

    /// One rank on each host.
    pub fn job(&self, hosts: &[Host], steps: &str) -> Job {
        Job::new(hosts, 1, |rank, nranks| self.rank(rank, nranks, steps))
            .map(|_, program| program.without_env("RANKWIRE_JOB_KEY"))
    }

    /// The words that start one rank, for a wrapper such as `rankwire run --`.
    pub fn command_line(&self, rank: usize, nranks: usize, steps: &str) -> Vec<String> {
        let folder = self.program.parent().expect("a program is in a folder");
        let topology = repository().join("tests/peers/nogpu/topo.xml");
        // A test's own LD_LIBRARY_PATH stays free, because the imaginary GPU's library is preloaded.
        let words = [
            "env".into(),
            format!("LD_PRELOAD={}", folder.join("libnvidia-ml.so.1").display()),
            format!("NCCL_TOPO_FILE={}", topology.display()),
            "NCCL_RUNTIME_CONNECT=0".into(),
            "NCCL_RAS_ENABLE=0".into(),
            self.program.display().to_string(),
            self.library.display().to_string(),
            self.folder.path().join("id").display().to_string(),
            rank.to_string(),
            nranks.to_string(),
        ];
        words.into_iter().chain(steps.split_whitespace().map(String::from)).collect()
    }
}
