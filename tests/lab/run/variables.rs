//! What the survey finds, and what the command is given.

use rankwire_tests::bad_networks::BadNetwork;
use rankwire_tests::{Host, Job, Lab, Outcome, Program, built};

use super::{job, wrapped};

const INTERFACES: &str =
    "echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME $TP_SOCKET_IFNAME $VLLM_HOST_IP $SGLANG_HOST_IP";
const RANKS: &str =
    "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT";

#[track_caller]
fn assert_refused(job: &Job, texts: &[&str]) -> Vec<Outcome> {
    let ranks = job.run();
    for rank in &ranks {
        assert_eq!((rank.status.code(), &*rank.stdout), (Some(1), ""), "{rank:?}");
        assert!(texts.iter().all(|text| rank.stderr.contains(text)), "{rank:?}");
    }
    ranks
}

/// A cluster with a second network, `ib0`, at 10.9.0.1 and up.
fn two_rails(count: usize) -> Vec<Host> {
    let lab = Lab::new();
    let (hosts, rail) = (lab.cluster(count), lab.switch());
    for (host, last) in hosts.iter().zip(1..) {
        host.add_nic("ib0", &rail, &[&format!("10.9.0.{last}/24")]);
    }
    hosts
}

#[test]
#[ignore = "needs root"]
fn each_host_gets_its_own_name_for_the_link_that_works_and_one_line_says_so() {
    for network in BadNetwork::ALL {
        let ranks = job(&network.build(&Lab::new()), 2, "node0", "", INTERFACES).run_ok();
        for (rank, outcome) in ranks.iter().enumerate() {
            let (nic, ip) = (network.working_nic(rank / 2), format!("192.0.2.{}", rank / 2 + 1));
            assert_eq!(outcome.stdout, format!("{nic} {nic} {nic} {ip} {ip}\n"), "{network:?}");
            assert_eq!(outcome.stderr.lines().count(), usize::from(rank == 0), "{outcome:?}");
        }
        let chosen = format!("use {} (192.0.2.1) on node0: tried", network.working_nic(0));
        assert!(ranks[0].stderr.contains(&chosen), "{:?}", ranks[0]);
    }
}

#[test]
#[ignore = "needs root"]
fn infiniband_is_used_until_one_host_of_a_sampled_job_loses_it() {
    let hosts = two_rails(18);
    let job = job(&hosts, 1, "10.0.0.1", "", "echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME");
    let ranks = job.run_ok();
    assert!(ranks.iter().all(|rank| rank.stdout == "ib0 ib0\n"), "{ranks:?}");
    assert!(ranks[0].stderr.contains("all 18 hosts, in 72 of 153 pairs"), "{:?}", ranks[0]);
    hosts[11].nic("ib0").cut();
    assert!(job.run_ok().iter().all(|rank| rank.stdout == "eth0 eth0\n"));
}

#[test]
#[ignore = "needs root"]
fn a_users_value_is_kept_narrowed_or_refused() {
    let hosts = two_rails(3);
    let job = job(&hosts, 1, "10.0.0.1", "", INTERFACES);
    let first = |job: Job| job.run_ok().remove(0).stdout;
    let ethernet = first(job.clone().env("NCCL_SOCKET_IFNAME", "eth"));
    assert_eq!(ethernet, "eth eth0 eth0 10.0.0.1 10.0.0.1\n", "the others follow it");

    hosts[2].filter("input", "iifname ib0 tcp flags == syn reject with tcp reset");
    hosts[2].filter("output", "oifname ib0 tcp flags == syn reject with tcp reset");
    let both =
        job.clone().env("NCCL_SOCKET_IFNAME", "^docker0").env("GLOO_SOCKET_IFNAME", "ib0,eth0");
    assert_eq!(first(both), "eth0 eth0 eth0 10.0.0.1 10.0.0.1\n");
    assert_refused(
        &job.clone().env("RANKWIRE_IFNAME", "eth0").env("GLOO_SOCKET_IFNAME", "ib0"),
        &[
            "GLOO_SOCKET_IFNAME=\"ib0\"",
            "[refused]",
            "failed includes node2\n",
            "eth0 (10.0.0.1) works",
        ],
    );
    assert_refused(
        &job.env("VLLM_HOST_IP", "10.0.0.1"),
        &["VLLM_HOST_IP", "on node1", "[no-interface]"],
    );
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_admits_only_our_own_ports_stops_the_job_and_is_named() {
    let hosts = Lab::new().cluster(3);
    hosts[1].filter("input", "iifname eth0 tcp flags == syn tcp dport != 29000-29100 drop");
    let job =
        job(&hosts, 1, "10.0.0.1", "", "echo started").env("RANKWIRE_PORT_RANGE", "29000-29100");
    assert_refused(&job, &["node1's eth0 (10.0.0.2) gave no answer to node0, node2", "ephemeral"]);
}

#[test]
#[ignore = "needs root"]
fn only_settings_that_would_break_nccl_have_to_agree() {
    let job = job(&Lab::new().cluster(2), 1, "10.0.0.1", "", "true");
    let on_rank_0 = |name, value| {
        job.clone().map(|rank, program| if rank == 0 { program.env(name, value) } else { program })
    };
    assert_refused(&on_rank_0("NCCL_IB_DISABLE", "1"), &["NCCL_IB_DISABLE", "[settings-mismatch]"]);
    for (name, value) in [("NCCL_IB_DISABLE", "0"), ("NCCL_DEBUG", "INFO"), ("NCCL_NET", "Socket")]
    {
        on_rank_0(name, value).run_ok();
    }
}

#[test]
#[ignore = "needs root"]
fn pytorchs_variables_are_set_where_they_are_unset() {
    let job = job(&Lab::new().cluster(2), 2, "node0", "", RANKS);
    let ranks = job.run_ok();
    let port: u16 = ranks[0].stdout.split_whitespace().last().unwrap().parse().unwrap();
    for (rank, outcome) in ranks.iter().enumerate() {
        assert_eq!(outcome.stdout, format!("{rank} 4 {} 2 10.0.0.1 {port}\n", rank % 2));
    }
    let job = job.env("MASTER_ADDR", "node0").env("MASTER_PORT", "1234").env("LOCAL_RANK", "0");
    assert_eq!(job.run_ok()[3].stdout, "3 4 0 2 node0 1234\n");
}

#[test]
#[ignore = "needs root"]
fn a_containers_rank_gives_way_to_the_launchers() {
    let job = Job::new(&Lab::new().cluster(1), 2, |rank, nranks| {
        wrapped("", "echo $RANK $WORLD_SIZE")
            .env("OMPI_COMM_WORLD_RANK", rank.to_string())
            .env("OMPI_COMM_WORLD_SIZE", nranks.to_string())
            .env("OMPI_COMM_WORLD_LOCAL_SIZE", nranks.to_string())
    });
    let ranks = job.env("RANK", "0").env("WORLD_SIZE", "1").run_ok();
    assert_eq!([&ranks[0].stdout, &ranks[1].stdout], ["0 2\n", "1 2\n"]);
}

#[test]
#[ignore = "needs root"]
fn a_launcher_inside_gets_no_rank_to_hand_on() {
    let host = Lab::new().cluster(1).remove(0);
    host.write("/etc/mpirun.openmpi", "#!/bin/sh\necho \"[$RANK$LOCAL_RANK] $MASTER_ADDR\"\n");
    host.sh("chmod +x /etc/mpirun.openmpi");
    let run = host.program(built::command()).words("run --rank 0 --nranks 1 /etc/mpirun.openmpi");
    assert_eq!(run.run().assert_ok().stdout, "[] 10.0.0.1\n");
}

#[test]
#[ignore = "needs root"]
fn the_command_can_take_the_roots_port_for_a_join_of_its_own() {
    let inner = format!("exec {} listen 0.0.0.0:29500 --timeout 30", built::command().display());
    let dial = format!("exec {} dial node0:29500 --timeout 30", built::command().display());
    let script = format!("if [ $RANK = 0 ]; then {inner}; else {dial}; fi");
    job(&Lab::new().cluster(2), 1, "node0:29500", "", &script).run_ok();
}

#[test]
#[ignore = "needs root"]
fn with_no_rank_the_route_to_the_root_decides_and_the_command_takes_our_place() {
    let hosts = BadNetwork::DeadInfiniBand.build(&Lab::new());
    let script = format!("{INTERFACES} \"[$RANK]\" $$");
    let by_master = wrapped("", &script).env("MASTER_ADDR", "node0");
    let narrowed = by_master.clone().env("NCCL_SOCKET_IFNAME", "^ib");
    for program in [wrapped("--root 192.0.2.1", &script), by_master, narrowed] {
        let outcome = program.on(&hosts[1]).run();
        let expected = format!("eth0 eth0 eth0 192.0.2.2 192.0.2.2 [] {}\n", outcome.pid);
        assert_eq!(outcome.assert_ok().stdout, expected);
    }
}

#[test]
#[ignore = "needs root"]
fn the_net_plugin_is_found_beside_the_command_or_under_its_prefix() {
    let host = Lab::new().cluster(1).remove(0);
    // A link would lead the search to the build's own folder, and /run may forbid programs.
    host.sh(&format!(
        "mkdir -p /etc/p/bin /etc/p/lib; cp {} /etc/p/bin",
        built::command().display()
    ));
    let run = Program::new("/etc/p/bin/rankwire").on(&host);
    let run = run.words("run --nccl-net --rank 0 --nranks 1 -- printenv NCCL_NET_PLUGIN");
    let missing = run.run();
    assert!(missing.stderr.contains("librankwire_nccl.so, which is missing"), "{missing:?}");
    for path in ["/etc/p/lib/librankwire_nccl.so", "/etc/p/bin/librankwire_nccl.so"] {
        host.write(path, "");
        assert_eq!(run.run().assert_ok().stdout.trim(), path);
    }
    host.write("/etc/p/lib/libnccl-net-rankwire.so", "");
    assert_eq!(run.env("LD_LIBRARY_PATH", "/etc/p/lib").run().assert_ok().stdout, "rankwire\n");
}

#[test]
#[ignore = "needs root"]
fn a_route_by_another_nic_and_a_captured_port_are_warned_of_once() {
    let hosts = two_rails(4);
    hosts[1].route("10.9.0.0/25 dev eth0");
    hosts[2].sysctl("net.ipv4.ip_local_port_range", "32700 60999");
    hosts[2].nat("output", "fib daddr type local tcp dport 32701 redirect to :9");
    let job = job(&hosts, 2, "10.0.0.1", "", "true").env("RANKWIRE_IFNAME", "eth0");
    let ranks = job.env("NCCL_SOCKET_IFNAME", "ib0").run_ok();
    for text in [
        "node1, on ib0: NCCL's traffic to node2 would leave by eth0, and not by ib0",
        "node2: a NAT or firewall rule captures port 32701,",
        "sysctl -w net.ipv4.ip_local_reserved_ports=30000-32767",
    ] {
        assert!(ranks[0].stderr.contains(text), "{:?}", ranks[0]);
    }
    assert!(ranks[1..].iter().all(|rank| rank.stderr.is_empty()), "{ranks:?}");
}
