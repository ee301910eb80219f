//! What `rankwire check` makes of plugins and RDMA.

use rankwire_tests::Lab;

use super::*;

fn preflight(hosts: &[Host]) -> Job {
    Job::preflight(hosts, 1, "--root 10.0.0.1:29500")
}

#[test]
#[ignore = "needs root and NCCL"]
fn the_env_plugin_turns_a_no_into_a_yes_that_nccl_bears_out() {
    let hosts = Lab::new().cluster(2);
    let careless = |job: Job| job.env("NCCL_SOCKET_IFNAME", "^docker0");
    careless(preflight(&hosts)).run()[0].assert_cause("no-interface");
    let nccl = NcclInit::new();
    for job in [preflight(&hosts), nccl.job(&hosts, "")] {
        careless(job).env("NCCL_ENV_PLUGIN", built::nccl_plugin()).run_ok();
    }
}

#[test]
#[ignore = "needs root"]
fn with_rdma_one_interface_is_enough_and_a_host_without_it_is_bad() {
    let lab = Lab::new();
    let hosts = lab.cluster(3);
    lab.add_rail(&hosts, 0);
    lab.add_rail(&hosts, 1);
    for host in &hosts {
        host.filter("input", "iifname ib1 tcp flags == syn reject with tcp reset");
        add_rdma_port(host);
        host.write("/run/lib/libibverbs.so.1", "")
            .sh("mkdir /run/dev && mount --rbind /dev /run/dev
             mount -t tmpfs none /dev && ln -s /run/dev/* /dev && mkdir -p /dev/infiniband");
    }
    let job = preflight(&hosts).env("LD_LIBRARY_PATH", "/run/lib").env("RANKWIRE_IFNAME", "eth0");
    let report = job.run_ok()[0].json();
    assert!(report["verdicts"]["nccl"]["message"].to_string().contains("RDMA, which is not tried"));
    job.clone().env("NCCL_NET", "Socket").run()[0].assert_cause("refused");

    hosts[1].sh("echo '1: DOWN' >/sys/class/infiniband/mlx5_0/ports/1/state");
    let first = &job.env("NCCL_SOCKET_IFNAME", "ib0").run()[0];
    first.assert_mentions("node1: NCCL's transport is sockets here, and RDMA on node0, node2");
    assert_eq!(first.json()["bad_hosts"], serde_json::json!(["node1"]));
}
