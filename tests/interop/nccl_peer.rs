//! The command that stands for NCCL in other tests drives the real library correctly.

use rankwire_tests::{Job, Lab, peers};

#[test]
#[ignore = "needs root and NCCL"]
fn it_selects_an_interface() {
    let hosts = Lab::new().cluster(1);
    assert_eq!(peers::nccl("ifaces").on(&hosts[0]).run().assert_ok().stdout, "eth0 10.0.0.1\n");
}

#[test]
#[ignore = "needs root and NCCL"]
fn it_dials_its_own_listener() {
    let hosts = Lab::new().cluster(2);
    let listener = peers::nccl("listen 10.0.0.1:7000 0x1234 1").on(&hosts[0]).spawn();
    listener.wait_for_line("10.0.0.1");
    assert_eq!(
        peers::nccl("dial 10.0.0.1:7000 0x1234 1").on(&hosts[1]).run().assert_ok().stdout,
        "ping\n"
    );
    listener.wait().assert_ok();
}

#[test]
#[ignore = "needs root and NCCL"]
fn its_ranks_join() {
    let job = Job::new(&Lab::new().cluster(2), 1, |rank, nranks| {
        peers::nccl(&format!("rank {rank} {nranks}"))
    });
    for rank in job.env("NCCL_COMM_ID", "10.0.0.1:7000").run_ok() {
        assert_eq!(rank.stdout, "joined\n");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn its_communicators_are_made_split_aborted_and_destroyed() {
    let nccl = peers::NcclInit::new();
    let job = nccl.job(&Lab::new().cluster(2), "allgather=4096x2 split abort init");
    for rank in job.env("NCCL_OOB_NET_ENABLE", "1").run_ok() {
        let calls = rank.stdout.lines().filter_map(|line| line.strip_suffix(" ok"));
        let calls: Vec<_> = calls.filter(|call| *call != "ncclGetUniqueId").collect();
        assert_eq!(
            calls.join(" "),
            "ncclCommInitRank bootstrapAllGather ncclCommSplit ncclCommDestroy ncclCommAbort \
             ncclCommInitRank ncclCommDestroy"
        );
    }
}
