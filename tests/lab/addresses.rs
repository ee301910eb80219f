//! Jobs that must just work, whatever their hosts' interfaces, addresses and names are.

use std::thread;
use std::time::Duration;

use rankwire::{Config, Group, UniqueId};
use rankwire_tests::bad_networks::BadNetwork;
use rankwire_tests::{Host, Job, Lab, Outcome, wait_until};

/// The interface and source address of each TCP link of these ranks, without repeats.
pub(crate) fn paths(ranks: &[Outcome]) -> Vec<String> {
    let links = ranks.iter().flat_map(|rank| rank.json()["links"].as_array().unwrap().clone());
    let path = |link: serde_json::Value| {
        let source: std::net::SocketAddr = link["source"].as_str().unwrap().parse().unwrap();
        format!("{} {}", link["interface"].as_str().unwrap(), source.ip())
    };
    let mut paths: Vec<_> = links.map(path).collect();
    paths.sort();
    paths.dedup();
    paths
}

/// Runs two ranks a host, and asserts that they know their places and have nothing to report.
pub(crate) fn check(hosts: &[Host], root: &str, env: &[(&str, &str)]) -> Vec<Outcome> {
    let job = Job::check(hosts, 2, &format!("--root {root} --timeout 10"));
    let ranks = env.iter().fold(job, |job, (name, value)| job.env(name, value)).run_ok();
    for (rank, outcome) in ranks.iter().enumerate() {
        let json = outcome.json();
        assert!(json["hosts"] == hosts.len() && json["local_rank"] == rank % 2, "{outcome:?}");
        assert!(json["findings"].as_array().unwrap().is_empty(), "{outcome:?}");
    }
    ranks
}

/// Joins one rank a host by an id that the first host makes, and has each message every other.
pub(crate) fn join_by_id(hosts: &[Host]) {
    let config = Config::isolated([("RANKWIRE_TIMEOUT", "10")]);
    let id = hosts[0].run(|| UniqueId::new(&config)).unwrap();
    let nranks = hosts.len() as u32;
    let rank = |rank| {
        let group = Group::init(&config, &id, rank, nranks)?;
        (0..nranks).try_for_each(|peer| group.send(peer, 0, &[7]))?;
        (0..nranks).try_for_each(|peer| group.recv(peer, 0, &mut [0]).map(drop))?;
        group.barrier()?;
        group.close()
    };
    thread::scope(|scope| {
        for (host, index) in hosts.iter().zip(0..) {
            scope.spawn(move || host.run(|| rank(index)).unwrap());
        }
    });
}

/// Three hosts, which `build` gives their NICs. It is passed each one's number, from 1.
fn hosts(lab: &Lab, build: impl Fn(&Host, usize)) -> Vec<Host> {
    let make = |n| {
        let host = lab.host(&format!("node{n}"));
        build(&host, n);
        host
    };
    (1..=3).map(make).collect()
}

#[test]
#[ignore = "needs root"]
fn a_link_local_root_needs_no_zone_and_survives_a_wrong_one() {
    let lab = Lab::new();
    let fabric = lab.switch();
    let hosts = hosts(&lab, |host, n| {
        // The first host's name for the fabric is, on the others, a link that leads nowhere.
        let (decoy, right) =
            if n == 1 { ("eth1", "eth0") } else { ("eth0", ["ens5", "ib0"][n % 2]) };
        host.add_nic(decoy, &lab.switch(), &[&format!("fe80::9{n}/64"), &format!("10.{n}.0.1/24")]);
        host.add_nic(right, &fabric, &[&format!("fe80::{n}/64")]);
    });
    for zone in ["", "%eth0", "%2", "%nowhere"] {
        let ranks = check(&hosts, &format!("[fe80::1{zone}]:29500"), &[]);
        assert_eq!(paths(&ranks), ["ens5 fe80::2", "eth0 fe80::1", "ib0 fe80::3"]);
    }
    check(&hosts, "[fe80::1]:29500", &[("NCCL_SOCKET_IFNAME", "fe80::1,ens5,ib0")]);
    join_by_id(&hosts);
}

#[test]
#[ignore = "needs root"]
fn the_handshake_picks_the_link_when_two_have_the_roots_address() {
    let lab = Lab::new();
    let (fabric, other) = (lab.switch(), lab.switch());
    let hosts = hosts(&lab, |host, n| {
        if n > 1 {
            host.add_nic("eth0", &other, &[&format!("fe80::9{n}/64")]);
        }
        host.add_nic("eth1", &fabric, &[&format!("fe80::{n}/64")]);
    });
    let impostor = lab.host("impostor");
    impostor.add_nic("eth0", &other, &["fe80::1/64"]);
    let _listener = impostor.run(|| std::net::TcpListener::bind("[::]:29500")).unwrap();
    check(&hosts, "[fe80::1%eth0]:29500", &[]);
}

#[test]
#[ignore = "needs root"]
fn pods_with_one_name_are_told_apart_and_a_prefix_finds_their_nics() {
    let lab = Lab::new();
    let switch = lab.switch();
    let pods = [0, 1, 2].map(|n| {
        let pod = lab.host("trainer");
        pod.add_nic(&format!("eth{n}"), &switch, &[&format!("10.0.0.{}/24", n + 1)]);
        pod
    });
    let ranks = check(&pods, "10.0.0.1:29500", &[("NCCL_SOCKET_IFNAME", "eth")]);
    assert_eq!(paths(&ranks), ["eth0 10.0.0.1", "eth1 10.0.0.2", "eth2 10.0.0.3"]);
    let listed = ranks[0].json()["host_list"].clone();
    assert_eq!(listed[2]["ranks"], serde_json::json!([[4, 5]]));
}

#[test]
#[ignore = "needs root"]
fn bridges_veths_and_dead_nics_do_not_get_in_the_way() {
    let lab = Lab::new();
    let switch = lab.switch();
    let hosts = hosts(&lab, |host, n| {
        host.add_bridge("docker0", &["172.17.0.1/16"]).add_bridge("mybridge", &["172.18.0.1/16"]);
        host.add_nic("veth1a2b", &lab.switch(), &["10.244.0.1/24", "fe80::5/64"]);
        host.add_nic("ib0", &switch, &[&format!("10.9.0.{n}/24")]).unplug();
        host.add_nic("eno1", &lab.switch(), &[&format!("10.8.0.{n}/24")]);
        host.add_nic(["ens5", "bond0", "enp3s0"][n - 1], &switch, &[&format!("10.0.0.{n}/24")]);
    });
    for value in ["", "^docker0"] {
        let ranks = check(&hosts, "10.0.0.1:29500", &[("NCCL_SOCKET_IFNAME", value)]);
        assert_eq!(paths(&ranks), ["bond0 10.0.0.2", "enp3s0 10.0.0.3", "ens5 10.0.0.1"]);
    }
    join_by_id(&hosts);
}

#[test]
#[ignore = "needs root"]
fn a_prefix_may_also_match_a_nic_that_leads_nowhere() {
    let lab = Lab::new();
    let switch = lab.switch();
    let hosts = hosts(&lab, |host, n| {
        host.add_nic("eth0", &lab.switch(), &[&format!("10.8.0.{n}/24")]);
        host.add_nic("eth1", &switch, &[&format!("10.0.0.{n}/24")]);
        host.write("/etc/hosts", "10.0.0.1 head\n");
    });
    for root in ["10.0.0.1:29500", "head:29500"] {
        let ranks = check(&hosts, root, &[("NCCL_SOCKET_IFNAME", "eth")]);
        assert_eq!(paths(&ranks), ["eth1 10.0.0.1", "eth1 10.0.0.2", "eth1 10.0.0.3"]);
    }
}

#[test]
#[ignore = "needs root"]
fn the_root_may_be_behind_a_router() {
    let lab = Lab::new();
    let router = lab.router("router");
    let hosts = hosts(&lab, |host, n| {
        let subnet = lab.switch();
        router.add_nic(&format!("port{n}"), &subnet, &[&format!("10.{n}.0.254/24")]);
        host.add_nic("ib0", &lab.switch(), &[&format!("192.168.{n}.1/24")]);
        host.add_nic("eth0", &subnet, &[&format!("10.{n}.0.1/24")]);
        host.route(&format!("default via 10.{n}.0.254"));
    });
    let ranks = check(&hosts, "10.1.0.1:29500", &[]);
    assert_eq!(paths(&ranks), ["eth0 10.1.0.1", "eth0 10.2.0.1", "eth0 10.3.0.1"]);
    join_by_id(&hosts);
}

#[test]
#[ignore = "needs root"]
fn one_address_family_is_enough() {
    let v6 = Lab::new().cluster_v6(3);
    check(&v6, "[fd00::1]:29500", &[]);
    check(&v6, "node0", &[("NCCL_SOCKET_FAMILY", "AF_INET6")]);
    join_by_id(&v6);

    let v4 = Lab::new().cluster(3);
    v4.iter().for_each(|host| _ = host.sysctl("net.ipv6.conf.all.disable_ipv6", "1"));
    check(&v4, "node0:29500", &[]);
    join_by_id(&v4);
}

#[test]
#[ignore = "needs root"]
fn hosts_with_both_families_serve_those_with_one() {
    let lab = Lab::new();
    let switch = lab.switch();
    let hosts = hosts(&lab, |host, n| {
        let both = [format!("fd00::{n}/64"), format!("10.0.0.{n}/24")];
        let addresses: Vec<_> =
            both.iter().map(String::as_str).take(if n == 2 { 1 } else { 2 }).collect();
        host.add_nic("eth0", &switch, &addresses);
        host.write("/etc/hosts", "10.0.0.1 head\nfd00::1 head\n");
    });
    check(&hosts, "head:29500", &[]);
    hosts[2].write("/etc/hosts", "10.0.0.1 head\n");
    check(&hosts, "head:29500", &[]);
    check(&hosts, "head:29500", &[("NCCL_SOCKET_IFNAME", "eth0")]);
    join_by_id(&hosts);
}

#[test]
#[ignore = "needs root"]
fn the_roots_own_host_may_map_its_name_to_loopback_or_to_nothing() {
    let hosts = Lab::new().cluster(3);
    hosts[0].write("/etc/hosts", "127.0.1.1 node0\n");
    for root in ["node0:29500", "node0"] {
        assert_eq!(paths(&check(&hosts, root, &[])[..2]), ["eth0 10.0.0.1"]);
    }
    hosts[0].write("/etc/hosts", "");
    check(&hosts, "node0:29500", &[]);
}

#[test]
#[ignore = "needs root"]
fn a_root_that_listens_everywhere_is_dialled_at_any_address() {
    let job = Job::check(&Lab::new().cluster(2), 2, "--timeout 10");
    let root = |rank| if rank < 2 { "0.0.0.0:29500" } else { "10.0.0.1:29500" };
    job.map(|rank, program| program.env("RANKWIRE_ROOT", root(rank))).run_ok();
}

#[test]
#[ignore = "needs root"]
fn numbers_send_no_dns_packet_and_need_no_local_name() {
    let hosts = Lab::new().cluster(2);
    for host in &hosts {
        host.write("/etc/hosts", "").write("/etc/resolv.conf", "nameserver 10.0.0.53\n");
        host.filter("output", "th dport 53 counter drop");
    }
    check(&hosts, "10.0.0.1:29500", &[]);
    join_by_id(&hosts);
    for host in &hosts {
        assert!(host.sh("nft list ruleset").contains("counter packets 0 "));
    }
}

#[test]
#[ignore = "needs root"]
fn a_name_is_resolved_afresh_until_it_appears() {
    let hosts = Lab::new().cluster(2);
    let running = Job::check(&hosts, 1, "--root head:29500 --timeout 10").spawn();
    thread::sleep(Duration::from_millis(300));
    hosts.iter().for_each(|host| _ = host.write("/etc/hosts", "10.0.0.1 head\n"));
    running.wait().iter().for_each(|rank| _ = rank.assert_ok());
}

#[test]
#[ignore = "needs root"]
fn a_firewall_may_admit_only_the_roots_port_and_the_range() {
    let hosts = Lab::new().cluster(3);
    for host in &hosts {
        host.filter("input", "tcp flags syn tcp dport != { 29500, 40000-40007 } ct state new drop");
    }
    let range = ("RANKWIRE_PORT_RANGE", "40000-40007");
    check(&hosts, "10.0.0.1:29500", &[range]);
    check(&hosts, "10.0.0.1:29500", &[range, ("NCCL_SOCKET_IFNAME", "eth0")]);
    check(&hosts, "10.0.0.1", &[("RANKWIRE_PORT_RANGE", "40000-40007")]);
}

#[test]
#[ignore = "needs root"]
fn a_host_behind_nat_advertises_its_outside_address() {
    let lab = Lab::new();
    let mut hosts = lab.cluster(2);
    let (inside, gateway, hidden) = (lab.switch(), lab.router("gateway"), lab.host("hidden"));
    gateway.add_nic("out", lab.cluster_switch(), &["10.0.0.9/16"]);
    gateway.add_nic("in", &inside, &["192.168.0.1/24"]);
    gateway.nat("postrouting", "oifname out masquerade");
    gateway
        .nat("prerouting", "iifname out tcp dport { 29500, 40000-40099 } dnat ip to 192.168.0.2");
    hidden.add_nic("eth0", &inside, &["192.168.0.2/24"]);
    hidden.route("default via 192.168.0.1");
    hosts.insert(1, hidden);

    let run = |hosts: &[Host], root: &str| {
        let job = Job::check(hosts, 2, &format!("--root {root} --timeout 10"));
        let ranks = job.env("RANKWIRE_PORT_RANGE", "40000-40099").map(|rank, program| {
            let is_hidden = hosts[rank / 2].name() == "hidden";
            program.env("RANKWIRE_ADVERTISE", if is_hidden { "10.0.0.9" } else { "" })
        });
        for rank in ranks.run_ok() {
            assert!(rank.findings("port-hijacked").is_empty(), "{rank:?}");
        }
    };
    run(&hosts, "10.0.0.1:29500");
    // The root's own host cannot reach the outside address, since the gateway does no hairpin.
    hosts.swap(0, 1);
    run(&hosts, "10.0.0.9:29500");
}

#[test]
#[ignore = "needs root"]
fn loopback_serves_one_host_and_is_refused_on_another() {
    let hosts = Lab::new().cluster(2);
    check(&hosts[..1], "10.0.0.1:29500", &[("NCCL_SOCKET_IFNAME", "lo")]);
    let job =
        Job::check(&hosts, 1, "--root 10.0.0.1:29500 --timeout 1").env("NCCL_SOCKET_IFNAME", "lo");
    job.run()[1].assert_cause("no-interface").assert_mentions("only loopback");
}

#[test]
#[ignore = "needs root"]
fn an_absent_interface_fails_every_rank_at_once() {
    let hosts = Lab::new().cluster(2);
    for job in [Job::check(&hosts, 2, "--root 10.0.0.1:29500"), Job::check(&hosts[..1], 2, "")] {
        for rank in job.env("NCCL_SOCKET_IFNAME", "ib0").run() {
            rank.assert_cause("no-interface").assert_mentions("\"ib0\" (from the environment)");
            assert!(rank.elapsed < Duration::from_secs(3), "{rank:?}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_root_that_is_kept_to_loopback_says_so_on_the_other_hosts() {
    let hosts = Lab::new().cluster(2);
    let job = Job::check(&hosts, 1, "--root 10.0.0.1:29500 --timeout 5");
    // The first to reach the root is the one that is dialled.
    let first =
        job.ranks[0].clone().env("RANKWIRE_IFNAME", "lo").env("RANKWIRE_LOG", "info").spawn();
    first.wait_for_line("has a link");
    let findings = job.ranks[1].run().assert_ok().findings("no-interface");
    assert!(findings[0].contains("node0") && findings[0].contains("only loopback"), "{findings:?}");
    first.wait().assert_ok();
    let config = Config::isolated([("RANKWIRE_TIMEOUT", "0.3")]);
    let id = hosts[0].run(|| UniqueId::new(&config.clone().interfaces("lo"))).unwrap();
    let error = hosts[1].run(|| Group::init(&config, &id, 1, 2)).unwrap_err();
    assert!(error.to_string().contains("only loopback"), "{error}");
}

#[test]
#[ignore = "needs root"]
fn a_new_ipv6_address_is_waited_for() {
    let hosts = Lab::new().cluster(2);
    for (host, n) in hosts.iter().zip(1..) {
        host.sysctl("net.ipv6.conf.eth0.accept_dad", "1");
        host.ip(&format!("address flush dev eth0\naddress add fd00::{n}/64 dev eth0"));
    }
    assert!(hosts[1].sh("ip address").contains("tentative"));
    check(&hosts, "[fd00::1]:29500", &[("NCCL_SOCKET_IFNAME", "eth0")]);
}

#[test]
#[ignore = "needs root"]
fn named_joins_that_overlap_at_one_address_take_turns() {
    let hosts = Lab::new().cluster(2);
    let join = |name: &'static str, rank: u32| {
        hosts[rank as usize].spawn(move || {
            let config = Config::isolated([("RANKWIRE_TIMEOUT", "10")]);
            let config = config.root("10.0.0.1:29500").job_key("k").name(name);
            let mut all = [name.as_bytes()[0]; 2];
            Group::join(&config, rank, 2)?.allgather(&mut all).map(|()| all)
        })
    };
    let roots = [join("a", 0), join("b", 0)];
    // Longer than an unnamed join waits for its port.
    thread::sleep(Duration::from_secs(1));
    for ranks in [[join("a", 1), join("b", 1)], roots] {
        assert_eq!(ranks.map(|rank| rank.join().unwrap()), [Ok(*b"aa"), Ok(*b"bb")]);
    }
}

#[test]
#[ignore = "needs root"]
fn the_roots_name_may_mean_another_network_on_its_own_host() {
    for network in BadNetwork::ALL {
        let hosts = network.build(&Lab::new());
        let job = Job::check(&hosts, 1, "--root node0:29400 --timeout 20");
        // The first host to register is the one that the other has to dial.
        let first = job.ranks[0].spawn();
        wait_until("rank 0 has dialled its root", || {
            !hosts[0].sh("ss -Htn state established 'dport = 29400'").is_empty()
        });
        job.ranks[1].run().assert_ok();
        first.wait().assert_ok();
    }
}
