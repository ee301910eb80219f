//! `rankwire check` on clusters with known faults: its verdicts, and whom it blames.

use rankwire_tests::{Host, Job, Lab, Outcome, Program, built};
use serde_json::{Value, json};

const WORDS: &str = "--root 10.0.0.1:29500";

fn preflight(hosts: &[Host], words: &str) -> Job {
    Job::preflight(hosts, 1, &format!("{WORDS} {words}"))
}

fn for_people(hosts: &[Host], words: &str) -> Job {
    Job::new(hosts, 1, |rank, nranks| {
        let words = format!("check {WORDS} --rank {rank} --nranks {nranks} {words}");
        Program::new(built::command()).words(&words)
    })
}

fn with_rails(lab: &Lab, count: usize) -> Vec<Host> {
    let hosts = lab.cluster(count);
    lab.add_rail(&hosts, 0);
    lab.add_rail(&hosts, 1);
    hosts
}

/// Each fault's hosts, rail and cause.
fn faults(first: &Outcome) -> Vec<String> {
    let report = first.json();
    let line = |fault: &Value| {
        let hosts: Vec<String> = serde_json::from_value(fault["hosts"].clone()).unwrap();
        let [rail, cause] = ["rail", "cause"].map(|field| fault[field].as_str().unwrap_or("-"));
        format!("{} {rail} {cause}", hosts.join(","))
    };
    report["faults"].as_array().unwrap_or_else(|| panic!("{first:?}")).iter().map(line).collect()
}

fn verdicts(first: &Outcome) -> [bool; 3] {
    ["rankwire", "nccl", "gloo"].map(|library| first.json()["verdicts"][library]["ok"] == true)
}

fn capture_port(host: &Host, port: u16) {
    host.filter("input", "tcp dport 9 drop");
    for hook in ["output", "prerouting"] {
        host.nat(hook, &format!("fib daddr type local tcp dport {port} redirect to :9"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_healthy_cluster_is_measured_on_every_rail_and_no_other_machine_is_touched() {
    let lab = Lab::new();
    let hosts = with_rails(&lab, 5);
    let (job, bystander) = (&hosts[..4], &hosts[4]);
    bystander.filter("prerouting", "meta l4proto { tcp, udp, icmp } counter");
    for host in job {
        host.route("default via 10.0.0.5").add_bridge("docker0", &["172.17.0.1/16"]);
        host.sysctl("net.ipv4.ip_local_port_range", "32000 34000");
    }
    let first = &preflight(job, "--thorough --strict --for rankwire,nccl,gloo").run_ok()[0];
    let report = first.json();
    assert_eq!(verdicts(first), [true; 3]);
    assert_eq!(report["coverage"]["rails"], json!(["eth0", "ib0", "ib1"]));
    assert!(report["coverage"]["pairs"] == 6 && report["coverage"]["all_pairs"] == 6);
    let measurements = report["measurements"].as_array().unwrap();
    assert_eq!(measurements.len(), 12);
    for it in measurements {
        assert!(it["path_mtu"] == 1500 && it["loss"].as_f64().unwrap() < 0.01, "{it}");
        assert!(it["send_bits_per_second"].as_f64().unwrap() > 1e6, "{it}");
        assert!(it["round_trip_seconds"].as_f64().unwrap() < 0.01, "{it}");
    }
    assert!(bystander.sh("nft list ruleset").contains("packets 0 "));
}

#[test]
#[ignore = "needs root"]
fn the_libraries_that_are_needed_decide_and_the_advice_mends_them() {
    let lab = Lab::new();
    let hosts = lab.cluster(3);
    lab.add_rail(&hosts, 0);
    for host in &hosts {
        host.nic("ib0").cut();
        host.write("/etc/hosts", format!("127.0.1.1 {}\n", host.name()));
    }
    let ranks = preflight(&hosts, "").run();
    assert!(ranks.iter().all(|rank| rank.message() == ranks[0].message()));
    ranks[0].assert_cause("host-absent").assert_mentions("export NCCL_SOCKET_IFNAME=eth0");
    assert_eq!(
        (verdicts(&ranks[0]), &ranks[0].json()["bad_hosts"]),
        ([true, false, false], &json!([]))
    );
    assert_eq!(verdicts(&preflight(&hosts, "--for rankwire").run_ok()[0]), [true, false, false]);

    let mended = preflight(&hosts, "").env("NCCL_SOCKET_IFNAME", "eth0");
    mended.run_ok();
    let under_torch = mended.env("MASTER_ADDR", "10.0.0.1");
    under_torch.run()[0]
        .assert_mentions("127.0.1.1")
        .assert_mentions("export GLOO_SOCKET_IFNAME=eth0");
    under_torch.env("GLOO_SOCKET_IFNAME", "eth0").run_ok();
}

#[test]
#[ignore = "needs root"]
fn a_job_on_one_host_may_use_loopback_and_every_ranks_own_value_counts() {
    let hosts = Lab::new().cluster(2);
    let job = |hosts| Job::preflight(hosts, 2, WORDS).env("RANKWIRE_IFNAME", "eth0");
    job(&hosts[..1]).env("NCCL_SOCKET_IFNAME", "^docker0").run_ok();
    let odd = |rank, program: Program| program.env("NCCL_SOCKET_IFNAME", ["eth0", "lo"][rank / 3]);
    assert_eq!(faults(&job(&hosts).map(odd).run()[0]), ["node1 lo no-interface"]);
}

#[test]
#[ignore = "needs root"]
fn one_run_names_every_bad_host_with_its_rail_and_its_cause() {
    let lab = Lab::new();
    let hosts = with_rails(&lab, 12);
    hosts[1].nic("ib1").cut();
    hosts[3].filter("input", "iifname ib0 tcp flags == syn reject with tcp reset");
    hosts[5].filter("input", "iifname ib1 tcp flags == syn tcp dport 60000-60999 drop");
    hosts[7].sysctl("net.ipv4.ip_local_port_range", "1024 65535");
    capture_port(&hosts[7], 31234);
    hosts[8].filter("input", "iifname ib0 meta length > 1400 drop");
    hosts[10].filter("output", "oifname ib1 meta length > 1400 drop");
    hosts[9].filter("input", "ip saddr 10.10.0.12 drop");
    let job = preflight(&hosts, "").env("RANKWIRE_IFNAME", "eth0");
    let first = &job.run()[0];
    let expected = [
        "node1 ib1 host-absent",
        "node3 ib0 refused",
        "node5 ib1 no-answer",
        "node7 - port-hijacked",
        "node8 ib0 mtu-black-hole",
        "node10 ib1 mtu-black-hole",
        "node9,node11 ib0 no-answer",
    ];
    assert_eq!(faults(first), expected, "{first:?}");
    assert_eq!(
        first.json()["bad_hosts"],
        json!(["node1", "node3", "node5", "node7", "node8", "node10"])
    );
    first.assert_mentions("node10, on ib1: passes no full-sized packet");
    first.assert_mentions("port 31234").assert_mentions("ip_local_reserved_ports=30000-32767");
}

#[test]
#[ignore = "needs root"]
fn captured_ports_pass_once_they_are_reserved_and_a_thorough_check_tries_every_port() {
    let hosts = Lab::new().cluster(2);
    for host in &hosts {
        host.sysctl("net.ipv4.ip_local_port_range", "32000 33500");
    }
    capture_port(&hosts[1], 32100);
    capture_port(&hosts[1], 33001);
    hosts[1].sysctl("net.ipv4.ip_local_reserved_ports", "30000-32767");
    let first = &preflight(&hosts, "--thorough").run()[0];
    first
        .assert_cause("port-hijacked")
        .assert_mentions("ip_local_reserved_ports=30000-32767,33001");
    hosts[1].sysctl("net.ipv4.ip_local_reserved_ports", "30000-32767,33001");
    preflight(&hosts, "--thorough").run_ok();
}

#[test]
#[ignore = "needs root"]
fn a_route_by_another_nic_is_a_finding_that_strict_fails_on() {
    let lab = Lab::new();
    let hosts = lab.cluster(3);
    lab.add_rail(&hosts, 0);
    let job = |words| {
        preflight(&hosts, words).env("NCCL_SOCKET_IFNAME", "ib0").env("RANKWIRE_IFNAME", "eth0")
    };
    job("--strict").run_ok();
    hosts[2].route("10.10.0.0/24 dev eth0");
    let findings = job("").run_ok()[0].findings("route-mismatch");
    assert!(findings.len() == 1 && findings[0].starts_with("node2, on ib0: "), "{findings:?}");
    for rank in job("--strict").run() {
        rank.assert_cause("route-mismatch").assert_mentions("by eth0, and not by ib0");
    }
}

#[test]
#[ignore = "needs root"]
fn slow_lossy_and_narrow_hosts_are_outliers_and_their_partners_are_not() {
    let lab = Lab::new();
    let hosts = lab.cluster(8);
    lab.add_rail(&hosts, 0);
    for host in &hosts {
        host.sysctl("net.ipv4.ip_local_port_range", "40000 41000");
    }
    hosts[0].nic("ib0").throttle("10mbit");
    hosts[3].filter("input", "iifname ib0 meta length > 60 numgen random mod 100 < 5 drop");
    hosts[6].ip("link set ib0 mtu 1400");
    let first = &preflight(&hosts, "--thorough").env("RANKWIRE_IFNAME", "eth0").run()[0];
    assert_eq!(first.json()["bad_hosts"], json!(["node0", "node3", "node6"]), "{first:?}");
    assert_eq!(verdicts(first), [true; 3]);
    first.assert_mentions("node3, on ib0: loses").assert_mentions("path MTU of 1400, against 1500");
    let report = first.json();
    let rate = report["measurements"][0]["send_bits_per_second"].as_f64().unwrap();
    assert!((5e6..2e7).contains(&rate), "{rate}");
}

#[test]
#[ignore = "needs root"]
fn people_get_the_faults_first_then_a_matrix_and_last_the_bad_hosts() {
    let lab = Lab::new();
    let hosts = with_rails(&lab, 4);
    hosts[2].filter("input", "iifname ib1 tcp flags == syn reject with tcp reset");
    let ranks = for_people(&hosts, "").run();
    let lines: Vec<_> = ranks[0].stdout.lines().collect();
    assert!(lines[1].starts_with("node2 ") && lines[1].contains(" ib1 "), "{:?}", ranks[0]);
    assert!(lines.contains(&"ib0, ib1: tried between all 4 hosts"), "{:?}", ranks[0]);
    assert!(lines.contains(&" 1 node1  . . R ."), "{:?}", ranks[0]);
    assert_eq!(lines.last(), Some(&"leave out the bad hosts: node2"));
    assert!(ranks[0].stderr.contains("export NCCL_SOCKET_IFNAME=ib0; or leave"), "{:?}", ranks[0]);
}

#[test]
#[ignore = "needs root"]
fn a_large_cluster_is_sampled_and_says_so() {
    let lab = Lab::new();
    let hosts = lab.cluster(40);
    lab.add_rail(&hosts, 0);
    for bad in [7, 8, 30] {
        hosts[bad].filter("input", "iifname ib0 tcp flags == syn reject with tcp reset");
    }
    let first = &for_people(&hosts, "--bytes 64").env("RANKWIRE_IFNAME", "eth0").run()[0];
    assert!(first.stdout.contains("in 320 of 780 pairs, each with 16 peers"), "{first:?}");
    assert!(first.stdout.ends_with("the bad hosts: node7,node8,node30\n"), "{first:?}");
}

#[test]
#[ignore = "needs root"]
fn under_slurm_missing_ranks_are_named_by_node_and_the_rest_are_still_checked() {
    let lab = Lab::new();
    let hosts = lab.cluster(6);
    lab.add_rail(&hosts, 0);
    hosts[4].filter("input", "iifname ib0 tcp flags == syn reject with tcp reset");
    // Rank 0 is not on the first node, and Slurm's names are not the hosts' own.
    let node_of = |rank: usize| (rank / 2 + 1) % 6;
    let task = |rank: usize| {
        let (node, first) = (node_of(rank), rank / 2 * 2);
        let variables = [
            format!("SLURM_PROCID={rank} SLURM_LOCALID={} SLURM_NODEID={node}", rank % 2),
            format!("SLURM_GTIDS={first},{} SLURMD_NODENAME=gpu0{node}", first + 1),
            "SLURM_STEP_NODELIST=gpu[00-05] SLURM_STEP_NUM_TASKS=12 SLURM_JOB_ID=7".into(),
            "SLURM_STEP_ID=0 RANKWIRE_IFNAME=eth0".into(),
        ];
        hosts[node].write("/etc/hosts", "10.0.0.1 gpu00\n").give_key_file();
        let program = hosts[node].program("env").words(&variables.join(" "));
        program.arg(built::command()).words("check --timeout 3")
    };
    let ranks = Job { ranks: [0, 1, 4, 6, 7, 8, 9, 10, 11].map(task).into() }.run();
    let (report, error) = (&ranks[0].stdout, &ranks[0].stderr);
    assert!(error.contains("gpu02: ranks 2-3 did not join"), "{:?}", ranks[0]);
    assert!(error.contains("gpu03: rank 5 did not join"), "{:?}", ranks[0]);
    for text in [report, error] {
        assert!(text.ends_with(" --exclude=gpu02,gpu03,gpu04\n"), "{:?}", ranks[0]);
    }
    assert!(ranks.iter().all(|rank| rank.status.code() == Some(1)));
    assert!(ranks[1..].iter().all(|rank| !rank.stderr.contains("error:")), "{ranks:?}");
}

#[test]
#[ignore = "needs root"]
fn a_missing_rank_does_not_hide_a_bad_host() {
    let lab = Lab::new();
    let hosts = lab.cluster(5);
    lab.add_rail(&hosts, 0);
    hosts[3].filter("input", "iifname ib0 tcp flags == syn reject with tcp reset");
    let mut job = preflight(&hosts, "--timeout 2").env("RANKWIRE_IFNAME", "eth0");
    drop(job.ranks.remove(1));
    let first = &job.run()[0];
    assert_eq!(faults(first.assert_cause("missing-ranks")), ["node3 ib0 refused"]);
    assert_eq!(verdicts(first), [false; 3]);
}
