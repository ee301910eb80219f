//! The command, the C libraries and the wheel, built from the sources as they are now.
//!
//! Cargo gives a test neither another package's binary nor a C library, so the first call asks it
//! for them. Tests get the debug build, and benchmarks the release build.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value;

use crate::Program;
use crate::sys::without_descriptors;

const PROFILE: &str = if cfg!(debug_assertions) { "dev" } else { "release" };

static BINARIES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| build("--bins"));
static LIBRARIES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| build("--lib"));

/// The `rankwire` command.
pub fn command() -> &'static Path {
    find(&BINARIES, "rankwire")
}

/// `librankwire.so`.
pub fn shared_library() -> &'static Path {
    find(&LIBRARIES, "librankwire.so")
}

/// `librankwire.a`.
pub fn static_library() -> &'static Path {
    find(&LIBRARIES, "librankwire.a")
}

/// `librankwire_nccl.so`, which is both of NCCL's plugins.
pub fn nccl_plugin() -> &'static Path {
    find(&LIBRARIES, "librankwire_nccl.so")
}

/// A Python that has the wheel, and the PyTorch of the `python` peer.
pub fn python() -> &'static Path {
    static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut wheel = as_if_typed(crate::repository().join("tests/wheel"));
        let output =
            without_descriptors(|| wheel.arg(PROFILE).output()).expect("tests/wheel starts");
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "tests/wheel failed:\n{log}");
        crate::repository().join("target/python").join(PROFILE).join("venv/bin/python")
    });
    &PYTHON
}

/// Compiles `source`, a C or C++ file of the repository, with a `compiler` such as `g++ -O2`, into
/// `target/compiled/OUTPUT`. That is skipped while the output is newer than `source`'s neighbours
/// and the headers of `tests/peers/nogpu`.
pub fn compile(compiler: &str, source: &str, output: &str) -> PathBuf {
    let source = crate::repository().join(source);
    let headers = crate::repository().join("tests/peers/nogpu");
    let folder = crate::repository().join("target/compiled");
    fs::create_dir_all(&folder).expect("the repository is writable");
    // Another test program may be compiling the same file.
    let lock = File::create(folder.join(format!("{output}.lock"))).expect("a lock file opens");
    lock.lock().expect("a file can be locked");

    let output = folder.join(output);
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    let inputs = [source.parent().expect("a file is in a folder"), &headers];
    let mut inputs = inputs.into_iter().flat_map(fs::read_dir).flatten().flatten();
    if inputs.any(|input| modified(&input.path()) >= modified(&output)) {
        let command = Program::new("env").words(compiler).words("-Wall -Werror -I").arg(&headers);
        let command = command.arg(&source).words("-ldl -o").arg(&output);
        command.spawn().wait_within(Duration::from_secs(600)).assert_ok();
    }
    output
}

/// Cargo, at the top of the repository, as if typed there.
pub fn cargo() -> Command {
    as_if_typed(env!("CARGO"))
}

fn as_if_typed(builder: impl AsRef<OsStr>) -> Command {
    let mut cargo = Command::new(builder);
    cargo.current_dir(crate::repository());
    // Cargo sets these for a running test. Build scripts watch them, and would run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn build(targets: &str) -> Vec<PathBuf> {
    let output = without_descriptors(|| {
        cargo()
            .args([
                "build",
                targets,
                "--profile",
                PROFILE,
                "--message-format",
                "json-render-diagnostics",
            ])
            .output()
    })
    .expect("cargo starts");
    assert!(
        output.status.success(),
        "cargo build failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .filter_map(|message| {
            serde_json::from_value::<Vec<PathBuf>>(message.ok()?["filenames"].take()).ok()
        })
        .flatten()
        .collect()
}

fn find<'a>(files: &'a [PathBuf], name: &str) -> &'a Path {
    files
        .iter()
        .find(|file| file.ends_with(name))
        .unwrap_or_else(|| panic!("cargo built no {name}"))
}
