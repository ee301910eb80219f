//! The real NCCL and PyTorch, unmodified, through `rankwire run`.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use rankwire_tests::bad_networks::BadNetwork;
use rankwire_tests::peers::{self, NcclInit, Slurm};
use rankwire_tests::{Host, JOB_KEY, Job, Lab, Outcome, Program, Signal, built, repository};

/// Several imports of PyTorch on a busy machine.
const SLOW_IMPORTS: Duration = Duration::from_secs(240);

/// `rankwire run … --` on each host, which still lacks its command.
fn wrappers(hosts: &[Host], words: &str) -> Job {
    Job::new(hosts, 1, |rank, nranks| {
        let run = Program::new(built::command()).words("run --root node0").words(words);
        run.words(&format!("--rank {rank} --nranks {nranks} --"))
    })
}

/// With the PyTorch that has no rankwire beside it.
fn ddp(program: Program) -> Program {
    script(program.arg(peers::path("python", "bin/python")))
}

fn script(program: Program) -> Program {
    program.arg(repository().join("crates/python/tests/ddp.py")).arg("env://")
}

/// Both ranks have printed the same digest of their weights, and rankwire one line.
#[track_caller]
fn assert_trained(outcomes: &[Outcome]) {
    let digests: Vec<_> = outcomes.iter().flat_map(|o| o.assert_ok().stdout.lines()).collect();
    let digests: Vec<_> = digests.into_iter().filter(|line| line.starts_with("weights ")).collect();
    assert!(matches!(digests[..], [one, other] if one == other), "{outcomes:?}");
    let lines = outcomes.iter().flat_map(|outcome| outcome.stderr.lines());
    assert_eq!(lines.filter(|line| line.starts_with("rankwire")).count(), 1, "{outcomes:?}");
}

#[test]
#[ignore = "needs root and NCCL"]
fn nccl_starts_on_each_bad_network() {
    for network in BadNetwork::ALL {
        let nccl = NcclInit::new();
        let job = wrappers(&network.build(&Lab::new()), "");
        for rank in job.map(|rank, run| run.args(nccl.command_line(rank, 2, ""))).run_ok() {
            assert!(rank.stdout.contains("ncclCommInitRank ok"), "{network:?}: {rank:?}");
        }
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn nccl_that_waits_for_a_crashed_rank_is_told_and_ended() {
    let (hosts, nccl) = (Lab::new().cluster(2), NcclInit::new());
    let job = wrappers(&hosts, "--grace 0.5").map(|rank, run| match rank {
        0 => run.args(nccl.command_line(rank, 2, "")),
        _ => run.args(["sh", "-c", "ulimit -c 0; kill -SEGV $$"]),
    });
    let waiter = job.run().remove(0);
    assert!(waiter.stderr.contains("rank 1 (node1"), "{waiter:?}");
    assert!(waiter.stderr.contains("SIGSEGV") && !waiter.status.success(), "{waiter:?}");
}

/// `command` is a `rankwire`, which has to find the plugin by itself.
#[track_caller]
fn assert_nccl_uses_the_plugin(hosts: &[Host], command: &Path) {
    let nccl = NcclInit::new();
    let job = Job::new(hosts, 1, |rank, nranks| {
        let run = Program::new(command).words("run --root node0 --nccl-net");
        let run = run.words(&format!("--rank {rank} --nranks {nranks} --"));
        run.args(nccl.command_line(rank, nranks, "")).env("NCCL_DEBUG", "INFO")
    });
    for rank in job.run_ok() {
        assert!(rank.stdout.contains("via NET/rankwire"), "{rank:?}");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn nccl_finds_the_net_plugin_of_a_cargo_build() {
    built::nccl_plugin();
    assert_nccl_uses_the_plugin(&BadNetwork::DeadInfiniBand.build(&Lab::new()), built::command());
}

#[test]
#[ignore = "needs root, Python and NCCL"]
fn nccl_finds_the_net_plugin_of_the_wheel() {
    let command = built::python().with_file_name("rankwire");
    assert_nccl_uses_the_plugin(&Lab::new().cluster(2), &command);
}

#[test]
#[ignore = "needs root and PyTorch"]
fn pytorch_trains_on_each_bad_network() {
    for network in BadNetwork::ALL {
        let job = wrappers(&network.build(&Lab::new()), "").map(|_, run| ddp(run));
        assert_trained(&job.spawn().wait_within(SLOW_IMPORTS));
    }
}

#[test]
#[ignore = "needs root, Slurm and PyTorch"]
fn pytorch_trains_under_srun() {
    let lab = Lab::new();
    let (hosts, void) = (lab.cluster(2), [lab.switch(), lab.switch()]);
    let slurm = Slurm::start(&hosts);
    for (index, host) in hosts.iter().enumerate() {
        host.add_nic("ib0", &void[index], &[&format!("10.9.0.{}/24", index + 1)]);
    }
    let srun = slurm.command("srun").words("-N 2 -n 2").arg(built::command()).words("run --");
    let outcome = ddp(srun).spawn().wait_within(SLOW_IMPORTS);
    assert!(outcome.stderr.contains("; ib0 gave no"), "{outcome:?}");
    assert_trained(&[outcome]);
}

#[test]
#[ignore = "needs root, Open MPI and PyTorch"]
fn pytorch_trains_under_mpirun() {
    let hosts = BadNetwork::LoopbackNames.build(&Lab::new());
    crate::launchers::add_remote_shell(&hosts);
    let mpirun = (hosts[0].program("mpirun.openmpi"))
        .words("--allow-run-as-root --oversubscribe --bind-to none -H node0,node1")
        .words("--mca plm_rsh_agent /etc/remote-shell");
    let run = mpirun.arg(built::command()).words("run --root node0 --");
    assert_trained(&[ddp(run).spawn().wait_within(SLOW_IMPORTS)]);
}

#[test]
#[ignore = "needs root and PyTorch"]
fn pytorch_trains_with_the_wrapper_around_torchrun_on_its_port_or_inside_it() {
    let hosts = BadNetwork::LoopbackNames.build(&Lab::new());
    let torchrun = peers::path("python", "bin/torchrun");
    let options = |node| format!("--nnodes 2 --node-rank {node} --master-addr 192.0.2.1");
    // As Kubeflow starts a pod.
    let around = Job::new(&hosts, 1, |node, _| {
        let run = Program::new(built::command()).words("run --root node0:29500 --");
        let pod = run.env("RANK", node.to_string()).env("WORLD_SIZE", "2");
        script(pod.arg(&torchrun).words(&options(node)))
    });
    let inside = Job::new(&hosts, 1, |node, _| {
        let agent = Program::new(&torchrun).words(&options(node)).arg("--no-python");
        ddp(agent.arg(built::command()).words("run --"))
    });
    for job in [around, inside] {
        assert_trained(&job.spawn().wait_within(SLOW_IMPORTS));
    }
}

#[test]
#[ignore = "needs root and Python"]
fn the_wheels_command_wraps_as_well() {
    let (hosts, command) = (Lab::new().cluster(2), built::python().with_file_name("rankwire"));
    let start = |rank: usize| {
        let run = hosts[rank].program(&command).env("RANKWIRE_JOB_KEY", JOB_KEY);
        let run =
            run.words(&format!("run --root node0 --grace 0 --rank {rank} --nranks 2 -- sh -c"));
        run.arg("grep SigIgn /proc/self/status; echo $GLOO_SOCKET_IFNAME; exec sleep 600").spawn()
    };
    let ranks = [start(0), start(1)];
    ranks.iter().for_each(|rank| drop(rank.wait_for_line("eth0")));
    ranks[1].signal(Signal::SIGINT);
    let [first, second] = ranks.map(|rank| rank.wait());
    assert!(first.stderr.contains("sh was killed by SIGINT"), "{first:?}");
    assert_eq!(second.status.signal(), Some(Signal::SIGINT as i32), "{second:?}");
    // Python's own ignored signals stay with Python.
    let unwrapped = hosts[0].sh("grep SigIgn /proc/self/status");
    assert!(first.stdout.starts_with(&unwrapped), "{first:?}");
}
