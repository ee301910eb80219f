//! The real libraries and launchers that `tests/install` puts in `.peers/`.

mod nccl_init;
mod slurm;

use std::path::PathBuf;
use std::process::Command;

use crate::{Program, repository};
pub use nccl_init::NcclInit;
pub use slurm::Slurm;

/// A file of a peer, such as `path("python", "bin/torchrun")`. Panics if it is not installed.
#[track_caller]
pub fn path(peer: &str, file: &str) -> PathBuf {
    let path = repository().join(".peers").join(peer).join(file);
    assert!(path.exists(), "{} is missing: run `tests/install {peer}`", path.display());
    path
}

/// NVIDIA's `libnccl.so.2`.
pub fn nccl_library() -> PathBuf {
    path("nccl", "nvidia/nccl/lib/libnccl.so.2")
}

/// The `libnccl.so.2` of a release that knows only version 6 of the net plugin's interface.
pub fn old_nccl_library() -> PathBuf {
    path("nccl-old", "nvidia/nccl/lib/libnccl.so.2")
}

/// The real NCCL's selector, sockets and bootstrap as a command: see `tests/peers/nccl_peer.py`.
pub fn nccl(words: &str) -> Program {
    Program::new("python3")
        .arg(repository().join("tests/peers/nccl_peer.py"))
        .arg(nccl_library())
        .words(words)
}

/// Runs `tests/install` for these peers, as a benchmark does for itself. Tests leave that to `tests/run`.
pub fn install(peers: &[&str]) {
    let status = Command::new(repository().join("tests/install"))
        .args(peers)
        .status()
        .expect("tests/install starts");
    assert!(status.success(), "cannot install {}", peers.join(", "));
}
