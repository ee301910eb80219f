//! The Python package and the real PyTorch, across hosts.

use std::time::Duration;

use rankwire_tests::{Host, Job, Lab, Program, built, repository};

/// Several imports of PyTorch on a busy machine.
const SLOW_IMPORTS: Duration = Duration::from_secs(180);

/// Python on each rank, with the variables that torchrun or Kubeflow would set.
fn launch(hosts: &[Host], per_host: usize, master: &str, args: &[&str]) -> Job {
    Job::new(hosts, per_host, |rank, nranks| {
        Program::new(built::python())
            .args(args)
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", nranks.to_string())
            .env("MASTER_ADDR", master)
            .env("MASTER_PORT", "29500")
    })
}

#[test]
#[ignore = "needs root and Python"]
fn a_prefix_and_equal_host_names_give_the_right_address_and_local_rank() {
    const SCRIPT: &str = "\
import rankwire, socket
with rankwire.Group.from_launcher() as group:
    address = rankwire.select_interface().address
    print(socket.gethostname(), address, group.local_rank, group.hosts)
    group.barrier()
";
    let lab = Lab::new();
    let (storage, network) = (lab.switch(), lab.switch());
    let pods = [1, 2].map(|number| {
        let pod = lab.host("worker");
        pod.add_nic("ib0", &storage, &[&format!("10.9.0.{number}/24")]);
        pod.add_nic("eth0", &network, &[&format!("10.0.0.{number}/24")]);
        pod
    });
    let job = launch(&pods, 2, "10.0.0.1", &["-c", SCRIPT]).env("NCCL_SOCKET_IFNAME", "eth");
    for (rank, outcome) in job.run_ok().iter().enumerate() {
        let expected = format!("worker 10.0.0.{} {} [[0, 1], [2, 3]]\n", rank / 2 + 1, rank % 2);
        assert_eq!(outcome.stdout, expected);
    }
}

fn ddp(hosts: &[Host], per_host: usize, init_methods: &[&str]) -> Job {
    let script = repository().join("crates/python/tests/ddp.py");
    launch(hosts, per_host, "10.0.0.1", &[script.to_str().unwrap()])
        .map(|_, program| program.args(init_methods))
}

#[test]
#[ignore = "needs root and PyTorch"]
fn pytorch_meets_at_a_link_local_address_with_no_zone() {
    let lab = Lab::new();
    let (link, decoy) = (lab.switch(), lab.switch());
    let hosts = [("node0", "enp1s0", 1), ("node1", "ib0", 2)].map(|(name, nic, number)| {
        let host = lab.host(name);
        // Gloo's own traffic goes where the host's name points. The root is not on that link.
        host.add_nic(
            "eth9",
            &decoy,
            &[&format!("10.0.0.{number}/24"), &format!("fe80::9:{number}/64")],
        );
        host.write("/etc/hosts", format!("10.0.0.{number} {name}\n"));
        host.add_nic(nic, &link, &[&format!("fe80::{number}/64")]);
        host
    });
    let methods = ["rankwire://[fe80::1]:29400", "rankwire://[fe80::1%enp1s0]:29400", "env://"];
    let ranks = ddp(&hosts, 2, &methods).spawn().wait_within(SLOW_IMPORTS);
    let weights = ranks[0].assert_ok().stdout.split_whitespace().last().unwrap();
    for rank in &ranks {
        assert_eq!(rank.assert_ok().stdout, format!("weights {weights} {weights} {weights}\n"));
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn pytorch_names_a_rank_that_never_comes_on_all_the_others() {
    // The group makes the ranks start together, however long each takes to import PyTorch.
    const SCRIPT: &str = "\
import datetime, os, rankwire, torch.distributed as dist
rankwire.Group.join(int(os.environ['RANK']), 3, timeout=120).close()
try:
    dist.init_process_group('gloo', 'rankwire://[fe80::1]:29400', datetime.timedelta(seconds=2))
except dist.DistError as error:
    print(error.cause, error.ranks)
    raise
";
    let lab = Lab::new();
    let hosts = lab.cluster(2);
    let link = lab.switch();
    hosts[0].add_nic("enp1s0", &link, &["fe80::1/64"]);
    hosts[1].add_nic("ib0", &link, &["fe80::2/64"]);
    let mut job = launch(&hosts, 2, "10.0.0.1", &["-c", SCRIPT]);
    job.ranks.pop();
    for rank in job.spawn().wait_within(SLOW_IMPORTS) {
        assert_eq!(rank.stdout, "missing-ranks [3]\n", "{rank:?}");
        assert!(rank.stderr.contains("rank 3"), "{rank:?}");
    }
}
