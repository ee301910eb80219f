//! `rankwire check` as its users see it.

use rankwire_tests::{Job, Lab, Program, built, rankwire};
use serde_json::Value;

fn for_people(words: &str) -> Program {
    Program::new(built::command()).words(words)
}

#[test]
fn local_jobs_of_any_size_pass_with_one_object_a_rank() {
    for nranks in [1, 2, 3, 64, 512] {
        let bytes = if nranks == 512 { "--bytes 256" } else { "" };
        let outcome = rankwire(&format!("check --local {nranks} {bytes}")).run();
        let lines = outcome.assert_ok().stdout.lines();
        let reports: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(reports.len(), nranks);
        for (rank, report) in reports.iter().enumerate() {
            assert!(report["seconds"]["proxy"].as_f64().unwrap() > 0.0, "{report}");
            assert!(report["ok"] == true && report["hosts"] == 1, "{report}");
            assert!(
                report["rank"] == rank
                    && report["local_rank"] == rank
                    && report["nranks"] == nranks
            );
        }
    }
}

#[test]
fn people_get_one_plain_report() {
    let outcome = for_people("check --local 8 --bytes 0 --hold 0.2").run();
    let report = &outcome.assert_ok().stdout;
    assert!(report.ends_with("ok: 8 ranks on 1 host\n") && report.contains(" 0-7 "), "{report}");
    assert!(report.matches("allgather").count() == 1 && !report.contains('\x1b'), "{report}");
    assert!(!report.contains("differs"), "{report}");
    assert!(outcome.stderr.is_empty() && outcome.elapsed.as_millis() >= 200, "{outcome:?}");
}

#[test]
fn a_local_failure_is_reported_once() {
    let outcome = for_people("check --local 8").env("NCCL_SOCKET_IFNAME", "absent0").run();
    assert_eq!(outcome.status.code(), Some(1));
    assert_eq!(outcome.stderr.matches("[no-interface]").count(), 1, "{outcome:?}");
}

#[test]
fn a_local_job_ignores_the_launcher_around_it() {
    let outer =
        [("RANK", "5"), ("WORLD_SIZE", "8"), ("LOCAL_WORLD_SIZE", "1"), ("MASTER_ADDR", "[")];
    let command =
        outer.iter().fold(rankwire("check --local 8"), |c, (name, value)| c.env(name, value));
    command.run().assert_ok();
}

#[test]
fn wrong_usage_and_wrong_values_are_told_apart() {
    for words in ["--local 0", "--rank 1", "--local 2 --rank 0 --nranks 2", "--local 1 --hold x"] {
        assert_eq!(rankwire(&format!("check {words}")).run().status.code(), Some(2), "{words}");
    }
    rankwire("check").run().assert_cause("bad-setting").assert_mentions("--local N");
    rankwire("check --rank 2 --nranks 2").run().assert_cause("invalid-argument");
    rankwire("check --local 1 --root 10.0.0.1:0").run().assert_cause("bad-setting");
    rankwire("check --local 1 --bytes 99999999999999999").run().assert_cause("limit-exceeded");
}

#[test]
#[ignore = "needs root"]
fn a_variable_that_must_agree_fails_every_rank_and_shows_who_holds_what() {
    let job = |values: [&'static str; 2]| {
        let job = Job::check(&Lab::new().cluster(2), 2, "--root 10.0.0.1:29500");
        job.map(|rank, program| program.env("NCCL_IB_DISABLE", values[rank / 2]))
    };
    for rank in job(["1", ""]).run() {
        rank.assert_cause("settings-mismatch").assert_mentions("NCCL_IB_DISABLE");
        rank.assert_mentions("0-1").assert_mentions("2-3");
    }
    job(["0", ""]).run_ok();
}

#[test]
#[ignore = "needs root"]
fn other_differences_are_listed_as_text_and_secrets_are_not() {
    let job = Job::new(&Lab::new().cluster(2), 2, |rank, nranks| {
        for_people(&format!("check --root 10.0.0.1:29500 --rank {rank} --nranks {nranks}"))
            .env("NCCL_DEBUG", if rank == 3 { "INFO\x1b[2J\nok: forged" } else { "" })
            .env("NCCL_TLS_PSK", format!("hunter{rank}"))
            .env("RANKWIRE_JOB_KEY", "hunter9")
            .env("RANKWIRE_LOG", "trace")
    });
    let ranks = job.run_ok();
    let report = &ranks[0].stdout;
    let has_row =
        |cells: &[&str]| report.lines().any(|row| cells.iter().all(|cell| row.contains(cell)));
    assert!(has_row(&["node1", "2-3", "eth0", "10.0.0.2"]), "{report}");
    assert!(
        has_row(&["NCCL_DEBUG", r"INFO\u{1b}[2J\nok: forged"]) && has_row(&["(unset)", "0-2"]),
        "{report}"
    );
    assert!(ranks[1..].iter().all(|rank| rank.stdout.is_empty()));
    assert!(!format!("{ranks:?}").contains("hunter"));
    let is_logged = |line: &str| line.contains("eth0") && line.contains("10.0.0.2");
    assert!(ranks[2].stderr.lines().any(is_logged), "{:?}", ranks[2]);
}

#[test]
#[ignore = "needs root"]
fn with_no_key_and_no_home_only_one_host_can_meet() {
    let hosts = Lab::new().cluster(2);
    let keyless = |hosts| {
        let job = Job::check(hosts, 2, "--root 10.0.0.1:29500 --timeout 1");
        job.map(|_, program| program.without_env("RANKWIRE_JOB_KEY").env("HOME", "/run/absent"))
    };
    keyless(&hosts[..1]).run_ok();
    let ranks = keyless(&hosts).run();
    ranks[0].assert_cause("missing-ranks").assert_mentions("RANKWIRE_JOB_KEY");
    ranks[2].assert_cause("bad-setting").assert_mentions("RANKWIRE_JOB_KEY");
    ranks[2].assert_mentions("/run/absent/.config/rankwire/key cannot be made");
}
