//! The real launchers, with the switch on or with the torchrun backend, on hosts whose names mean loopback.

use rankwire_tests::bad_networks::BadNetwork;
use rankwire_tests::peers::Slurm;
use rankwire_tests::{Host, Lab, Outcome, Program};

use super::{PyTorch, assert_trained, close_other_ports, finish, lines, script};

fn two_hosts() -> [Host; 2] {
    let hosts = BadNetwork::LoopbackNames.build(&Lab::new());
    for host in &hosts {
        host.give_key_file();
    }
    hosts
}

fn agent(pytorch: PyTorch, host: &Host, words: &str, mode: &str) -> Program {
    let torchrun = pytorch.torchrun(host, words).env("RANKWIRE_TORCH", "1");
    torchrun.arg(script("elastic.py")).words(mode)
}

#[track_caller]
fn assert_both_trained(agents: &[Outcome]) {
    let expected = ["trained as rank 0 of 2", "trained as rank 1 of 2"];
    assert_eq!(lines(agents, "trained"), expected, "{agents:#?}");
    assert!(agents.iter().all(|agent| !agent.stderr.contains("without rankwire")), "{agents:#?}");
}

/// `words` are for each host's agent. Rank 1 is killed in the first attempt.
fn restart_after_a_crash(pytorch: PyTorch, words: impl Fn(usize) -> String) {
    let hosts = two_hosts();
    hosts.iter().for_each(close_other_ports);
    let folder = tempfile::tempdir().unwrap();
    let mode = format!("crash {}/crashed", folder.path().display());
    let agents = finish([0, 1].map(|node| {
        let words = format!("--nnodes=2 --max-restarts=1 {}", words(node));
        agent(pytorch, &hosts[node], &words, &mode).spawn()
    }));
    assert_both_trained(&agents);
    let names_it =
        |line: &str| line.starts_with("rankwire: rank 1 ") && line.contains("[peer-exited]");
    assert!(agents.iter().any(|agent| agent.stderr.lines().any(names_it)), "{agents:#?}");
}

fn static_rendezvous(node: usize) -> String {
    format!("--node-rank={node} --master-addr=node0 --master-port=29500")
}

/// A second agent comes while the first one's worker is training.
fn grow_from_one_to_two(pytorch: PyTorch, backend: &str) {
    let hosts = two_hosts();
    let words = format!(
        "--nnodes=1:2 --rdzv-backend={backend} --rdzv-endpoint=node0:29500 --rdzv-conf=last_call_timeout=1"
    );
    let start = |node: usize| {
        let agent = agent(pytorch, &hosts[node], &words, "grow");
        match (pytorch, backend) {
            // PyTorch 2.13's own agents never tell a newcomer where their shared store is.
            (PyTorch::Newest, "c10d") => {
                agent.env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1").spawn()
            }
            _ => agent.spawn(),
        }
    };
    let first = start(0);
    first.wait_for_line("alone");
    assert_both_trained(&finish([first, start(1)]));
}

fn standalone(pytorch: PyTorch) {
    let host = Lab::new().cluster(1).remove(0);
    assert_both_trained(&finish([
        agent(pytorch, &host, "--standalone --nproc-per-node=2", "").spawn()
    ]));
}

macro_rules! on_both_pytorches {
    ($($name:ident: $test:expr,)+) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs root and PyTorch"]
            fn newest() {
                $test(PyTorch::Newest);
            }

            #[test]
            #[ignore = "needs root and PyTorch 2.5"]
            fn oldest() {
                $test(PyTorch::Oldest);
            }
        }
    )+};
}

on_both_pytorches! {
    standalone_torchrun: standalone,
    static_torchrun_restarts: |pytorch| restart_after_a_crash(pytorch, static_rendezvous),
    c10d_torchrun_grows: |pytorch| grow_from_one_to_two(pytorch, "c10d"),
    the_backend_grows: |pytorch| grow_from_one_to_two(pytorch, "rankwire"),
}

#[test]
#[ignore = "needs root and PyTorch"]
fn the_backend_restarts() {
    let words = |_| "--rdzv-backend=rankwire --rdzv-endpoint=node0:29500".into();
    restart_after_a_crash(PyTorch::Newest, words);
}

#[test]
#[ignore = "needs root and PyTorch"]
fn the_backend_needs_no_key_and_no_port_on_one_host() {
    let host = Lab::new().cluster(1).remove(0);
    let words = "--nproc-per-node=2 --rdzv-backend=rankwire --rdzv-endpoint=localhost:0";
    let torchrun = PyTorch::Newest.torchrun(&host, words);
    assert_trained(&finish([torchrun.arg(script("ddp.py")).arg("env://").spawn()]));
}

/// What a job script does for a launcher that sets none of PyTorch's variables.
fn ddp_under(launcher: Program, rank: &str) -> Program {
    let exports =
        format!("RANK=${rank} WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=29500 exec \"$@\"");
    let shell = launcher.env("RANKWIRE_TORCH", "1").args(["sh", "-c", &exports, "sh"]);
    shell.arg(PyTorch::Newest.python()).arg(script("ddp.py")).arg("env://")
}

#[test]
#[ignore = "needs root, PyTorch and Slurm"]
fn the_switch_under_srun() {
    let slurm = Slurm::start(&two_hosts());
    assert_trained(&finish([
        ddp_under(slurm.command("srun").words("-N 2"), "SLURM_PROCID").spawn()
    ]));
}

#[test]
#[ignore = "needs root, PyTorch and Open MPI"]
fn the_switch_under_mpirun() {
    let hosts = two_hosts();
    crate::launchers::add_remote_shell(&hosts);
    let mpirun = hosts[0].program("mpirun.openmpi").words("--allow-run-as-root --bind-to none");
    let mpirun =
        mpirun.words("--mca plm_rsh_agent /etc/remote-shell -H node0,node1 -x RANKWIRE_TORCH");
    assert_trained(&finish([ddp_under(mpirun, "OMPI_COMM_WORLD_RANK").spawn()]));
}
