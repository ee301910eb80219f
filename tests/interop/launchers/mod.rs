//! The real launchers start `rankwire check`, as typed.

mod other_user;

use rankwire_tests::peers::{self, Slurm};
use rankwire_tests::{Host, Lab, Outcome, Program, built};

fn check(launcher: Program) -> Program {
    launcher.arg(built::command()).words("check --timeout 20")
}

#[track_caller]
fn assert_one_report(outcome: &Outcome, verdict: &str) {
    let verdicts: Vec<_> =
        outcome.assert_ok().stdout.lines().filter(|l| l.starts_with("ok:")).collect();
    assert_eq!(verdicts, [format!("ok: {verdict}")], "{outcome:?}");
}

#[track_caller]
fn assert_told(outcome: &Outcome, texts: &[&str]) {
    assert!(!outcome.status.success(), "{outcome:?}");
    assert!(texts.iter().all(|text| outcome.stderr.contains(text)), "{outcome:?}");
}

fn two_hosts() -> Vec<Host> {
    let hosts = Lab::new().cluster(2);
    add_remote_shell(&hosts);
    hosts
}

/// Gives two hosts one key file, and a stand-in for ssh that enters the second with a bare environment.
pub(crate) fn add_remote_shell(hosts: &[Host]) {
    // The lab ends this process, which is there to be entered.
    let anchor = hosts[1].sh("setsid sleep 1000 >/dev/null 2>&1 & echo $!");
    let script = format!(
        "#!/bin/sh\nwhile [ \"$1\" != node1 ]; do shift; done; shift\n\
         exec nsenter -n -m -u -t {} env -i PATH=\"$PATH\" HOME=\"$HOME\" sh -c \"$*\"\n",
        anchor.trim()
    );
    for host in hosts {
        host.write("/etc/remote-shell", &script).give_key_file().sh("chmod +x /etc/remote-shell");
    }
}

const OPEN_MPI_AGENTS: [&str; 2] = ["--mca plm_rsh_agent", "--prtemca plm_ssh_agent"];

fn open_mpis(host: &Host, nranks: u32) -> [Program; 2] {
    let five = peers::path("openmpi5", "bin/mpirun");
    [host.program("mpirun.openmpi"), host.program(five)].map(|mpirun| {
        mpirun
            .words("--allow-run-as-root --oversubscribe --bind-to none -n")
            .arg(nranks.to_string())
    })
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi_on_one_host() {
    for mpirun in open_mpis(&Lab::new().cluster(1)[0], 4) {
        let outcome = check(mpirun).run();
        assert_one_report(&outcome, "4 ranks on 1 host");
        // Open MPI 4 gives its ranks a terminal of width 0.
        let is_row = |line: &str| line.contains("node0") && line.contains("0-3");
        assert!(outcome.stdout.lines().any(is_row), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi_across_hosts_needs_a_root_and_passes_on_no_variable_unasked() {
    let hosts = two_hosts();
    for (mpirun, agent) in open_mpis(&hosts[0], 4).into_iter().zip(OPEN_MPI_AGENTS) {
        let mpirun = mpirun.words(agent).words("/etc/remote-shell -H node0:2,node1:2");
        assert_told(&check(mpirun.clone()).run(), &["[bad-setting]", "-x RANKWIRE_ROOT="]);

        let mpirun = mpirun.words("-x RANKWIRE_ROOT=node0").env("NCCL_IB_DISABLE", "1");
        assert_told(&check(mpirun.clone()).run(), &["[settings-mismatch]", "-x NCCL_IB_DISABLE"]);
        assert_one_report(&check(mpirun.words("-x NCCL_IB_DISABLE")).run(), "4 ranks on 2 hosts");
    }
}

/// It passes on the end of its input, and dies of SIGPIPE if a quick job has ended by then.
fn mpich(host: &Host) -> Program {
    host.program("mpiexec.hydra").idle_stdin()
}

#[test]
#[ignore = "needs root and MPICH"]
fn mpich_needs_nothing_on_one_host_and_a_root_on_two() {
    let hosts = two_hosts();
    let mpiexec = mpich(&hosts[0]).words("-n 4");
    assert_one_report(&check(mpiexec.clone()).run(), "4 ranks on 1 host");

    let mpiexec =
        mpiexec.words("-launcher ssh -launcher-exec /etc/remote-shell -hosts node0:2,node1:2");
    assert_told(&check(mpiexec.clone()).run(), &["-genv RANKWIRE_ROOT "]);
    let mpiexec = mpiexec.words("-genv RANKWIRE_ROOT node0");
    assert_one_report(&check(mpiexec).run(), "4 ranks on 2 hosts");
}

#[test]
#[ignore = "needs root and MPICH"]
fn two_mpich_jobs_on_one_host_do_not_mix() {
    let host = Lab::new().cluster(1).remove(0);
    // Both jobs' first ranks are waiting when the second ones come.
    let late = mpich(&host).words("-n 2 sh -c").arg("sleep 0.$((PMI_RANK * 3)); \"$@\"; exit");
    for job in [0, 1].map(|_| check(late.clone().arg("sh")).spawn()) {
        assert_one_report(&job.wait(), "2 ranks on 1 host");
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn an_mpi_beats_the_rank_that_its_container_sets() {
    let host = Lab::new().cluster(1).remove(0);
    for launcher in open_mpis(&host, 4).into_iter().chain([mpich(&host).words("-n 4")]) {
        for size in ["1", "4", "16"] {
            let in_pod = launcher.clone().env("RANK", "0").env("WORLD_SIZE", size);
            let in_pod = in_pod.env("MASTER_ADDR", "localhost").env("MASTER_PORT", "23456");
            assert_one_report(&check(in_pod).run(), "4 ranks on 1 host");
        }
    }
}

#[test]
#[ignore = "needs root and MPICH"]
fn a_script_under_an_mpi_may_start_ranks_of_its_own() {
    let host = Lab::new().cluster(1).remove(0);
    let script = "for n in 0 1; do RANK=$((PMI_RANK * 2 + n)) WORLD_SIZE=4 \"$@\" & done; wait";
    let mpiexec = mpich(&host).words("-n 2 sh -c").arg(script).arg("sh");
    assert_one_report(&check(mpiexec).run(), "4 ranks on 1 host");
}

#[test]
#[ignore = "needs root and Slurm"]
fn each_node_may_have_its_own_srun() {
    let slurm = Slurm::start(&Lab::new().cluster(2));
    let srun = peers::path("slurm", "usr/bin/srun");
    let script =
        "for n in 0 1; do $0 -N 1 -n 1 -w node$n env RANK=$n WORLD_SIZE=2 \"$@\" & done; wait";
    let salloc = slurm.command("salloc").words("-N 2 sh -c").arg(script).arg(srun);
    assert_one_report(&check(salloc.env("MASTER_ADDR", "node0")).run(), "2 ranks on 2 hosts");
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_needs_nothing() {
    let slurm = Slurm::start(&Lab::new().cluster(2));
    for (words, verdict) in [
        ("-N 1 -n 4", "4 ranks on 1 host"),
        ("-N 2 -n 4", "4 ranks on 2 hosts"),
        ("-N 2 -n 5 --mpi=pmi2 --distribution=cyclic", "5 ranks on 2 hosts"),
        // Rank 0 is not on the first node. Slurm takes no further job after this one.
        ("-n 2 -m arbitrary -w node1,node0", "2 ranks on 2 hosts"),
    ] {
        assert_one_report(&check(slurm.command("srun").words(words)).run(), verdict);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_is_told_which_node_to_exclude() {
    let slurm = Slurm::start(&Lab::new().cluster(3));
    let srun = |words: &str| {
        let script = "test $SLURMD_NODENAME = node1 || exec \"$@\"";
        let srun = slurm.command("srun").words(words).args(["sh", "-c", script, "sh"]);
        srun.arg(built::command()).words("check --timeout 3").run()
    };
    let outcome = srun("-N 3 -n 6 --distribution=cyclic");
    assert_told(&outcome, &["node1: ranks 1,4 did not join"]);
    let exclude = outcome.stdout.split_whitespace().last().unwrap();
    assert_one_report(&srun(&format!("-N 2 -n 6 {exclude}")), "6 ranks on 2 hosts");
}

fn torchrun(host: &Host, words: &str) -> Program {
    let torchrun = host.program(peers::path("python", "bin/torchrun"));
    check(torchrun.words("--no-python --nproc-per-node 2").words(words))
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun_on_one_host() {
    assert_one_report(&torchrun(&Lab::new().cluster(1)[0], "").run(), "2 ranks on 1 host");
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun_across_hosts_needs_nothing() {
    let hosts = Lab::new().cluster(2);
    let agents = [0, 1].map(|n| {
        let words = format!("--nnodes 2 --node-rank {n} --master-addr node0");
        torchrun(hosts[n].give_key_file(), &words).spawn()
    });
    assert_one_report(&agents.map(|agent| agent.wait())[0], "4 ranks on 2 hosts");
}
