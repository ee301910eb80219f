//! The Python package and the real PyTorch, across hosts.

use rankwire_tests::{Host, Job, Lab, Program, built};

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
