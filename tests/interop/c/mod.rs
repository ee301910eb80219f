//! C and C++ programs, built outside the checkout against an installed rankwire.

mod api;
mod guest;
mod libraries;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use rankwire_tests::{Host, Job, Program, built, repository};
use tempfile::TempDir;

const C99: &str = "cc -x c -std=c99";
const CPP17: &str = "c++ -x c++ -std=c++17";
const SHARED: &str = "$(pkg-config --libs rankwire) -Wl,-rpath,$PREFIX/lib";
const STATIC: &str = "$(pkg-config --static --libs rankwire | sed s/-lrankwire/-l:librankwire.a/)";

/// What `crates/capi/install` has put under a prefix. Tests that run together share one.
struct Installed(TempDir);

impl Installed {
    fn get() -> Arc<Self> {
        static SHARED: Mutex<Weak<Installed>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap();
        shared.upgrade().unwrap_or_else(|| {
            let prefix = TempDir::new().unwrap();
            let install = Program::new(repository().join("crates/capi/install"));
            let from = built::shared_library().parent().unwrap();
            install.arg("--prefix").arg(prefix.path()).arg("--from").arg(from).run().assert_ok();
            let installed = Arc::new(Self(prefix));
            *shared = Arc::downgrade(&installed);
            installed
        })
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// Runs a line of shell in the prefix, and gives its output. `$REPO` is the checkout.
    #[track_caller]
    fn shell(&self, line: &str) -> String {
        let shell =
            Program::new("bash").args(["-euo", "pipefail", "-c", &format!("cd $PREFIX; {line}")]);
        let shell = shell.env("PREFIX", self.0.path()).env("REPO", repository());
        shell.env("PKG_CONFIG_PATH", self.path("lib/pkgconfig")).run().assert_ok().stdout.clone()
    }

    /// Builds the program `name` from `sources` in the checkout, with no warning allowed.
    #[track_caller]
    fn build(&self, name: &str, compiler: &str, sources: &str, libraries: &str) -> PathBuf {
        self.shell(&format!(
            "{compiler} -g -pthread -Wall -Wextra -Wpedantic -Werror $(pkg-config --cflags rankwire) \
             \"$REPO\"/{sources} -x none {libraries} -o {name}"
        ));
        self.path(name)
    }
}

/// `program` on each host, with the variables that a launcher such as torchrun would set.
fn launch(hosts: &[Host], per_host: usize, program: &Path) -> Job {
    Job::new(hosts, per_host, |rank, nranks| {
        Program::new(program).env("RANK", rank.to_string()).env("WORLD_SIZE", nranks.to_string())
    })
    .env("MASTER_ADDR", "10.0.0.1")
    .env("MASTER_PORT", "29500")
}
