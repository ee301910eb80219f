//! One DDP script, and then the real NCCL, on networks where both fail by themselves. No job has a key.

use rankwire_tests::bad_networks::BadNetwork;
use rankwire_tests::peers::NcclInit;
use rankwire_tests::{Host, Lab, Outcome, Program};

use super::{PyTorch, SLOW_IMPORTS, assert_trained, close_other_ports, finish, lines, script};

/// Python on one of two hosts, with the variables that Kubeflow would set.
fn pod(pytorch: PyTorch, host: &Host, rank: usize) -> Program {
    host.program(pytorch.python())
        .env("RANK", rank.to_string())
        .env("WORLD_SIZE", "2")
        .env("MASTER_ADDR", "node0")
        .env("MASTER_PORT", "29500")
}

/// Trains once for each of `methods`, and then makes an NCCL communicator in the same environment.
fn train_then_nccl(network: BadNetwork, methods: &str, launch: impl Fn(&Host, usize) -> Program) {
    let (hosts, nccl) = (network.build(&Lab::new()), NcclInit::new());
    hosts.iter().for_each(close_other_ports);
    let ranks = finish([0, 1].map(|rank| {
        let training = launch(&hosts[rank], rank).arg(script("ddp.py")).words(methods);
        training.arg("--").args(nccl.command_line(rank, 2, "")).spawn()
    }));
    assert_trained(&ranks);
    assert_eq!(lines(&ranks, "ncclCommInitRank ok").len(), 2, "{ranks:#?}");
    let has_chosen = |(host, rank): (usize, &Outcome)| {
        rank.stderr.contains(&format!("rankwire: NCCL and Gloo use {} ", network.working_nic(host)))
    };
    assert!(ranks.iter().enumerate().any(has_chosen), "{ranks:#?}");
    assert!(ranks.iter().all(|rank| !rank.stderr.contains("without rankwire")), "{ranks:#?}");
}

fn by_the_switch(network: BadNetwork, methods: &str) {
    train_then_nccl(network, methods, |host, rank| {
        pod(PyTorch::Newest, host, rank).env("RANKWIRE_TORCH", "1")
    });
}

#[test]
#[ignore = "needs root, PyTorch and NCCL"]
fn the_switch_where_host_names_mean_loopback() {
    by_the_switch(BadNetwork::LoopbackNames, "env:// env://");
}

#[test]
#[ignore = "needs root, PyTorch and NCCL"]
fn the_switch_with_the_same_docker0_everywhere() {
    by_the_switch(BadNetwork::SameDocker0, "tcp://node0:29500");
}

#[test]
#[ignore = "needs root, PyTorch and NCCL"]
fn the_switch_with_nics_named_differently() {
    // TCPStore cannot be served at a name that its own host does not know.
    train_then_nccl(BadNetwork::DifferentNames, "env:// rankwire://", |host, rank| {
        pod(PyTorch::Oldest, host, rank).env("RANKWIRE_TORCH", "1").env("MASTER_ADDR", "192.0.2.1")
    });
}

#[test]
#[ignore = "needs root, PyTorch and NCCL"]
fn the_switch_with_a_dead_infiniband_port() {
    by_the_switch(BadNetwork::DeadInfiniBand, "env://");
}

#[test]
#[ignore = "needs root, PyTorch and NCCL"]
fn the_scheme_with_a_dead_infiniband_port() {
    train_then_nccl(BadNetwork::DeadInfiniBand, "rankwire:// rankwire://", |host, rank| {
        pod(PyTorch::Newest, host, rank)
    });
}

#[test]
#[ignore = "needs root, PyTorch and NCCL"]
fn the_torchrun_backend_with_a_dead_infiniband_port() {
    train_then_nccl(BadNetwork::DeadInfiniBand, "env:// rankwire://", |host, _| {
        host.give_key_file();
        PyTorch::Newest
            .torchrun(host, "--nnodes=2 --rdzv-backend=rankwire --rdzv-endpoint=node0:29500")
    });
}

#[test]
#[ignore = "needs root and PyTorch"]
fn the_torchrun_backend_at_a_link_local_address() {
    let lab = Lab::new();
    let link = lab.switch();
    let agents = [("eno1", 1, "[fe80::1]:29500"), ("ens7", 2, "[fe80::1%eno1]:29500")].map(
        |(nic, number, endpoint)| {
            let host = lab.host(&format!("node{number}"));
            host.add_nic(nic, &link, &[&format!("fe80::{number}/64")]);
            host.add_nic("docker0", &lab.switch(), &["172.17.0.1/16", "fe80::d/64"]);
            host.give_key_file();
            let words = format!("--nnodes=2 --rdzv-backend=rankwire --rdzv-endpoint={endpoint}");
            PyTorch::Newest.torchrun(&host, &words).arg(script("ddp.py")).arg("env://").spawn()
        },
    );
    assert_trained(&finish(agents));
}

#[test]
#[ignore = "needs root and PyTorch"]
fn the_switch_steps_aside_where_only_rankwire_is_blocked() {
    let hosts = Lab::new().cluster(2);
    hosts.iter().for_each(close_other_ports);
    let ranks = finish([0, 1].map(|rank| {
        let pod = pod(PyTorch::Newest, &hosts[rank], rank).env("RANKWIRE_TORCH", "1");
        pod.env("RANKWIRE_PORT_RANGE", "7000-7099").arg(script("ddp.py")).arg("env://").spawn()
    }));
    assert_trained(&ranks);
    assert!(
        ranks.iter().all(|rank| rank.stderr.contains("goes on without rankwire")),
        "{ranks:#?}"
    );
}

#[test]
#[ignore = "needs root and PyTorch"]
fn an_nccl_job_whose_own_interface_is_dead_is_stopped_and_told_so() {
    const SCRIPT: &str = "import torch.distributed as dist; dist.init_process_group('nccl')";
    let hosts = BadNetwork::DeadInfiniBand.build(&Lab::new());
    let ranks = [0, 1].map(|rank| {
        let pod = pod(PyTorch::Newest, &hosts[rank], rank).env("RANKWIRE_TORCH", "1");
        pod.env("NCCL_SOCKET_IFNAME", "ib0").args(["-c", SCRIPT]).spawn()
    });
    for rank in ranks.map(|rank| rank.wait_within(SLOW_IMPORTS)) {
        let (_, error) = rank.stderr.split_once("StoreError: ").unwrap_or_default();
        assert!(error.contains("NCCL_SOCKET_IFNAME") && error.contains("ib0"), "{rank:?}");
    }
}
