//! Collective libraries that we did not write, started through rankwire.

use rankwire_tests::{Job, Lab, peers};

use super::{C99, Installed, SHARED, launch};

/// The flags that link the `library` in a peer's `folder`.
fn flags(peer: &str, folder: &str, library: &str) -> String {
    let folder = peers::path(peer, folder);
    format!("-isystem {0}/include {0}/lib/{library} -Wl,-rpath,{0}/lib", folder.display())
}

fn with_nvshmem(job: Job, installed: &Installed) -> Job {
    job.env("NVSHMEM_BOOTSTRAP", "plugin")
        .env("NVSHMEM_BOOTSTRAP_PLUGIN", installed.path("lib/nvshmem_bootstrap_rankwire.so"))
}

#[test]
#[ignore = "needs root and UCC"]
fn ucc_reduces_over_a_team_and_a_sub_team() {
    let (installed, lab) = (Installed::get(), Lab::new());
    let libraries = format!("{SHARED} {}", flags("ucc", ".", "libucc.so"));
    let program = installed.build("ucc", C99, "tests/peers/ucc_allreduce.c", &libraries);
    installed.shell(&format!("c++ -std=c++17 -Wall -Wextra -Werror -fsyntax-only -Iinclude -isystem {} -include rankwire_ucc.h -x c++ /dev/null", peers::path("ucc", "include").display()));
    let ranks = launch(&lab.cluster(2), 4, &program).env("UCX_TLS", "tcp,self").run_ok();
    for (rank, outcome) in ranks.iter().enumerate() {
        let part = [1 + 3 + 5 + 7, 2 + 4 + 6 + 8][rank % 2];
        assert_eq!(
            outcome.stdout.lines().last().unwrap(),
            format!("hosts 2, team 36, sub-team {part}")
        );
    }
}

#[test]
#[ignore = "needs root and NVSHMEM"]
fn nvshmem_gets_through_its_bootstrap_or_says_who_is_missing() {
    let (installed, lab) = (Installed::get(), Lab::new());
    let nvshmem = flags("nvshmem", "nvidia/nvshmem", "libnvshmem_host.so.3");
    let program = installed.build("nvshmem", C99, "tests/peers/nvshmem_start.c", &nvshmem);
    let mut job = with_nvshmem(launch(&lab.cluster(2), 2, &program), &installed);
    for rank in job.run() {
        assert!(rank.stdout.contains("status bootstrapped"), "{}{}", rank.stdout, rank.stderr);
        assert!(!rank.stderr.contains("rankwire"), "{}", rank.stderr);
    }

    drop(job.ranks.remove(2));
    for rank in job.env("RANKWIRE_TIMEOUT", "3").run() {
        assert!(!rank.stdout.contains("status bootstrapped"));
        assert!(
            rank.stderr.contains("rank 2") && rank.stderr.contains("[missing-ranks]"),
            "{}",
            rank.stderr
        );
    }
}

#[test]
#[ignore = "needs root"]
fn the_nvshmem_plugin_makes_each_call_and_ends_every_rank_together() {
    let (installed, lab) = (Installed::get(), Lab::new());
    let program = installed.build("nvshmem-calls", C99, "tests/peers/nvshmem_calls.c", SHARED);
    let hosts = lab.cluster(2);
    for (how, status, reason) in
        [("exit", 7, "nvshmem_global_exit(7)"), ("fails", 1, "its bootstrap call failed")]
    {
        let ranks = launch(&hosts, 2, &program).map(|_, rank| rank.arg(how)).run();
        for rank in &ranks {
            assert!(rank.status.code() == Some(status) && rank.stdout.is_empty(), "{rank:?}");
        }
        assert!(ranks[..3].iter().all(|rank| rank.stderr.contains(reason)), "{ranks:?}");
    }
}

#[test]
#[ignore = "needs root, NCCL and CUDA's runtime"]
fn the_nccl_example_shares_the_id_and_picks_a_gpu() {
    let (installed, lab) = (Installed::get(), Lab::new());
    let nccl = flags("nccl", "nvidia/nccl", "libnccl.so.2");
    let cuda = flags("cuda", "nvidia/cuda_runtime", "libcudart.so.12");
    let more = peers::path("cuda", "nvidia");
    let libraries =
        format!("{SHARED} {nccl} {cuda} -isystem{}/cuda_{{nvcc,cccl}}/include", more.display());
    let program = installed.build("nccl", C99, "crates/capi/examples/nccl.c", &libraries);
    let ranks = launch(&lab.cluster(2), 2, &program).env("CUDA_VISIBLE_DEVICES", "").run();

    // With no GPU the first rank to ask for one aborts, perhaps before the id has reached the rest.
    for (rank, outcome) in ranks.iter().enumerate() {
        let line = format!("rank {rank} of 4 has NCCL's id, and takes GPU {}\n", rank % 2);
        assert!(
            outcome.stdout == line || rank > 0 && outcome.stderr.contains("[aborted]"),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
        assert!(
            outcome.status.code() == Some(1) && outcome.stderr.contains("CUDA"),
            "{}",
            outcome.stderr
        );
    }
}
