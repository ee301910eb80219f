//! The shared library itself, as it is built and as it is installed.

use rankwire_tests::peers::NcclInit;
use rankwire_tests::{Job, Lab, Program, built, repository};
use tempfile::TempDir;

#[test]
#[ignore = "needs binutils"]
fn it_exports_only_the_plugins_and_stays_mapped_when_unloaded() {
    let library = built::nccl_plugin();
    let symbols = Program::new("nm").words("-D --defined-only -j").arg(library).run();
    let expected = "ncclEnvPlugin_v1\nncclNetPlugin_v12\nncclNetPlugin_v6\n";
    assert_eq!(symbols.assert_ok().stdout, expected);

    let unload = "import ctypes, _ctypes, sys
_ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)
assert 'librankwire_nccl' in open('/proc/self/maps').read()";
    Program::new("python3").args(["-c", unload]).arg(library).run().assert_ok();
}

#[test]
#[ignore = "needs root and NCCL"]
fn installed_both_plugins_load_by_name() {
    let prefix = TempDir::new().unwrap();
    let install = Program::new(repository().join("crates/capi/install")).arg("--prefix");
    let from = built::nccl_plugin().parent().unwrap();
    install.arg(prefix.path()).arg("--from").arg(from).run().assert_ok();

    let nccl = NcclInit::new();
    let job = nccl.job(&Lab::new().cluster(2), "");
    assert_both_load(job.env("LD_LIBRARY_PATH", prefix.path().join("lib")));
}

#[test]
#[ignore = "needs root, NCCL and Python"]
fn from_the_wheel_both_plugins_load_by_name() {
    const START: &str = "import os, sys, rankwire; os.execvp(sys.argv[1], sys.argv[1:])";
    let (python, nccl) = (built::python(), NcclInit::new());
    assert_both_load(Job::new(&Lab::new().cluster(2), 1, |rank, nranks| {
        Program::new(python).args(["-c", START]).args(nccl.command_line(rank, nranks, ""))
    }));
}

#[track_caller]
fn assert_both_load(job: Job) {
    let job = job.env("NCCL_ENV_PLUGIN", "rankwire").env("NCCL_NET_PLUGIN", "rankwire");
    // Only our selector knows this form.
    for rank in job.env("NCCL_SOCKET_IFNAME", "10.0.0.0/16").env("NCCL_DEBUG", "INFO").run_ok() {
        assert!(rank.stdout.contains("via NET/rankwire"), "{rank:?}");
    }
}
