//! The net plugin names what goes wrong.

use std::time::{Duration, Instant};

use rankwire_tests::peers::NcclInit;
use rankwire_tests::{Host, Lab, RunningJob, Signal, built};

use super::{assert_diagnosed, job_on_plugin};

const LINK_TIMEOUT: &str = "2";
/// Far below the default link timeout, and far above the one that is set.
const SOON: Duration = Duration::from_secs(20);

/// Two ranks that have begun to swap messages of this size, and go on for ever.
fn busy_job(nccl: &NcclInit, hosts: &[Host], bytes: usize, threads: &str) -> RunningJob {
    let job = job_on_plugin(nccl, hosts, &format!("allgather={bytes}x1000000000"));
    let ranks =
        job.env("RANKWIRE_LINK_TIMEOUT", LINK_TIMEOUT).env("NCCL_SOCKET_NTHREADS", threads).spawn();
    for rank in ranks.iter() {
        rank.wait_for_line("bootstrapAllGather ok");
    }
    ranks
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_cut_link_is_named_at_both_ends() {
    // Short messages leave only receives waiting, and long ones sends too.
    for (bytes, threads) in [(8, "0"), (8 << 20, "2")] {
        let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
        let ranks = busy_job(&nccl, &hosts, bytes, threads);
        hosts[1].nic("eth0").cut();
        let ranks = ranks.wait_within(SOON);
        assert_diagnosed(&ranks[0], "link-lost", "the link to 10.0.0.2:");
        assert_diagnosed(&ranks[1], "link-lost", "the link to 10.0.0.1:");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_path_that_drops_large_packets_is_named() {
    let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
    // The kernel takes such a send whole, so NCCL is only waiting on its receive.
    let ranks = busy_job(&nccl, &hosts, 8 << 10, "0");
    hosts[1].filter("input", "ip length > 1000 drop");
    let ranks = ranks.wait_within(SOON);
    assert_diagnosed(&ranks[0], "mtu-black-hole", "to 10.0.0.2:");
    assert_diagnosed(&ranks[1], "peer-exited", "10.0.0.1:");
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_stopped_peer_is_waited_for_and_a_killed_one_is_named() {
    let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
    let mut ranks = busy_job(&nccl, &hosts, 8 << 20, "0");
    ranks[1].signal(Signal::SIGSTOP);
    // Nothing is to happen, so there is no event to wait for.
    std::thread::sleep(Duration::from_millis(3500));
    assert!(ranks[0].is_running(), "{}", ranks[0].stderr());
    ranks[1].signal(Signal::SIGKILL);
    assert_diagnosed(&ranks.remove(0).wait_within(SOON), "peer-exited", "10.0.0.2:");
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_dropped_or_rejected_port_is_named() {
    for (rule, cause) in [("drop", "no-answer"), ("reject with icmpx admin-prohibited", "rejected")]
    {
        let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
        hosts[1].filter("input", &format!("iif eth0 tcp dport 20000 {rule}"));
        let job = job_on_plugin(&nccl, &hosts, "").env("RANKWIRE_PORT_RANGE", "20000-20000");
        let mut ranks = job.env("RANKWIRE_LINK_TIMEOUT", LINK_TIMEOUT).spawn();
        ranks[0].wait_for_line("NET/rankwire: using");
        let (since, rank) = (Instant::now(), ranks.remove(0).wait());
        assert_diagnosed(&rank, cause, "10.0.0.2:20000");
        assert!(rank.ended - since < SOON, "{rank:?}");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_job_in_which_only_some_ranks_load_it_fails_with_that_cause() {
    let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
    let job = job_on_plugin(&nccl, &hosts, "").map(|rank, program| match rank {
        0 => program,
        _ => program.without_env("NCCL_NET_PLUGIN"),
    });
    let ranks = job.run();
    assert_diagnosed(&ranks[0], "settings-mismatch", "the peer at 10.0.0.2 does not");
    assert_eq!(ranks[1].status.code(), Some(1), "the other rank neither hangs nor crashes");
}

/// If the plugin only failed to start, NCCL would send in the clear on its own sockets.
#[test]
#[ignore = "needs root and NCCL"]
fn a_bad_setting_fails_the_job() {
    let hosts = Lab::new().cluster(2);
    for (value, mention) in [("perhaps", "RANKWIRE_ENCRYPT=\"perhaps\""), ("1", "RANKWIRE_JOB_KEY")]
    {
        let nccl = NcclInit::new();
        let job = nccl.job(&hosts, "").env("NCCL_NET_PLUGIN", built::nccl_plugin());
        for rank in job.env("NCCL_DEBUG", "WARN").env("RANKWIRE_ENCRYPT", value).run() {
            assert_diagnosed(&rank, "bad-setting", mention);
        }
    }
}
