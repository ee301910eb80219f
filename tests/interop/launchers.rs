//! The real launchers start `rankwire check`, as typed.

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

/// Two hosts, and a stand-in for ssh that enters the second with a bare environment.
fn two_hosts() -> Vec<Host> {
    let hosts = Lab::new().cluster(2);
    // The lab ends this process, which is there to be entered.
    let anchor = hosts[1].sh("setsid sleep 1000 >/dev/null 2>&1 & echo $!");
    let script = format!(
        "#!/bin/sh\nwhile [ \"$1\" != node1 ]; do shift; done; shift\n\
         exec nsenter -n -m -u -t {} env -i PATH=\"$PATH\" HOME=\"$HOME\" sh -c \"$*\"\n",
        anchor.trim()
    );
    for host in &hosts {
        host.write("/etc/remote-shell", &script).sh("chmod +x /etc/remote-shell");
    }
    hosts
}

fn open_mpis(host: &Host) -> [Program; 2] {
    let five = peers::path("openmpi5", "bin/mpirun");
    [host.program("mpirun.openmpi"), host.program(five)]
        .map(|mpirun| mpirun.words("--allow-run-as-root --oversubscribe --bind-to none -n 4"))
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi_on_one_host() {
    for mpirun in open_mpis(&Lab::new().cluster(1)[0]) {
        assert_one_report(&check(mpirun).run(), "4 ranks on 1 host");
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi_across_hosts_needs_a_root_and_passes_on_no_variable_unasked() {
    let hosts = two_hosts();
    for (mpirun, agent) in
        open_mpis(&hosts[0]).into_iter().zip(["--mca plm_rsh_agent", "--prtemca plm_ssh_agent"])
    {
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
fn mpich_needs_nothing_on_one_host_and_a_root_and_a_key_on_two() {
    let hosts = two_hosts();
    let mpiexec = mpich(&hosts[0]).words("-n 4");
    assert_one_report(&check(mpiexec.clone()).run(), "4 ranks on 1 host");

    let mpiexec =
        mpiexec.words("-launcher ssh -launcher-exec /etc/remote-shell -hosts node0:2,node1:2");
    assert_told(
        &check(mpiexec.clone()).run(),
        &["-genv RANKWIRE_ROOT ", "-genv RANKWIRE_JOB_KEY "],
    );
    let mpiexec = mpiexec.words("-genv RANKWIRE_ROOT node0 -genv RANKWIRE_JOB_KEY k");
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
#[ignore = "needs root and Slurm"]
fn srun_needs_nothing() {
    let slurm = Slurm::start(&Lab::new().cluster(2));
    for (words, verdict) in [
        ("-N 1 -n 4", "4 ranks on 1 host"),
        ("-N 2 -n 4", "4 ranks on 2 hosts"),
        ("-N 2 -n 5 --mpi=pmi2 --distribution=cyclic", "5 ranks on 2 hosts"),
    ] {
        assert_one_report(&check(slurm.command("srun").words(words)).run(), verdict);
    }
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
fn torchrun_across_hosts_needs_a_job_id() {
    let hosts = Lab::new().cluster(2);
    let run = |words: &str| {
        let start = |n: usize| {
            torchrun(&hosts[n], &format!("--nnodes 2 --node-rank {n} --master-addr node0 {words}"))
                .spawn()
        };
        [start(0), start(1)].map(|agent| agent.wait())
    };
    assert_told(&run("")[0], &["[bad-setting]", "--rdzv-id"]);
    assert_one_report(&run("--rdzv-id=job7")[0], "4 ranks on 2 hosts");
}
