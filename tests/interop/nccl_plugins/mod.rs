//! The real NCCL, with the env plugin and the net plugin.

mod env;
mod faults;
mod library;
mod net;
mod preflight;

use rankwire_tests::peers::NcclInit;
use rankwire_tests::{Host, Job, Outcome, built};

/// One rank on each host, with the net plugin. NCCL's bootstrap ring runs through it too, so an
/// `allgather` step moves data.
fn job_on_plugin(nccl: &NcclInit, hosts: &[Host], steps: &str) -> Job {
    let job = nccl.job(hosts, steps).env("NCCL_NET_PLUGIN", built::nccl_plugin());
    job.env("NCCL_OOB_NET_ENABLE", "1").env("NCCL_DEBUG", "INFO")
}

/// Asserts that the rank failed, with our diagnosis both on stderr and in NCCL's log.
#[track_caller]
fn assert_diagnosed(rank: &Outcome, cause: &str, mention: &str) {
    let names_it = |log: &str, prefix: &str| {
        let is_it = |line: &&str| line.contains(prefix) && line.contains(&format!("[{cause}]"));
        log.lines().any(|line| is_it(&line))
    };
    let is_diagnosed = names_it(&rank.stderr, "rankwire error on")
        && names_it(&rank.stdout, "NCCL WARN NET/rankwire")
        && rank.stderr.contains(mention);
    assert!(rank.status.code() == Some(1) && is_diagnosed, "expected {cause} from {rank:?}");
}

/// Gives a host an active RDMA port, as far as sysfs shows.
fn add_rdma_port(host: &Host) {
    host.sh("mkdir /run/class && cd /run/class
             mount --rbind /sys/class . && mount -t tmpfs none /sys/class
             mkdir /sys/class/net && mount --bind net /sys/class/net
             mkdir -p /sys/class/infiniband/mlx5_0/ports/1
             echo '4: ACTIVE' >/sys/class/infiniband/mlx5_0/ports/1/state");
}
