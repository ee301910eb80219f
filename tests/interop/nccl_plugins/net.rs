//! The net plugin, on networks that work.

use std::os::unix::fs::symlink;

use rankwire_tests::peers::{self, NcclInit};
use rankwire_tests::{Host, JOB_KEY, Lab, Outcome, built, cap_flows, wait_until};
use tempfile::TempDir;

use super::{add_rdma_port, job_on_plugin};

const MIB: u64 = 1 << 20;

#[track_caller]
fn assert_logged(ranks: &[Outcome], text: &str) {
    for rank in ranks {
        assert!(rank.stdout.contains(text), "expected {text:?} from {rank:?}");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn communicators_are_made_split_aborted_and_destroyed() {
    for (hosts, out_of_band) in [(Lab::new().cluster(4), "0"), (Lab::new().cluster_v6(3), "1")] {
        let nccl = NcclInit::new();
        let steps = "allgather=70000x3 split abort init split destroy init";
        let job = job_on_plugin(&nccl, &hosts, steps).env("NCCL_OOB_NET_ENABLE", out_of_band);
        let ranks = job.env("NCCL_DEBUG_SUBSYS", "INIT,NET,DESTROY").run_ok();
        assert_logged(&ranks, "rankwire (v12)");
        assert_logged(&ranks, "via NET/rankwire");
        assert_logged(&ranks, "Unloading plugin");
        assert!(ranks.iter().all(|rank| rank.stderr.is_empty()), "{ranks:?}");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn an_older_release_loads_version_6() {
    let nccl = NcclInit::of(peers::old_nccl_library());
    // It takes only a name, and no path.
    let folder = TempDir::new().unwrap();
    symlink(built::nccl_plugin(), folder.path().join("libnccl-net-rankwire.so")).unwrap();
    let job = job_on_plugin(&nccl, &Lab::new().cluster(2), "split abort");
    let ranks =
        job.env("NCCL_NET_PLUGIN", "rankwire").env("LD_LIBRARY_PATH", folder.path()).run_ok();
    assert_logged(&ranks, "Using network rankwire");
    assert_logged(&ranks, "via NET/rankwire");
}

#[test]
#[ignore = "needs root and NCCL"]
fn version_6_carries_data() {
    let shim = built::compile("gcc -shared -fPIC", "tests/peers/net_v6_only.c", "net_v6_only.so");
    let nccl = NcclInit::new();
    let job = job_on_plugin(&nccl, &Lab::new().cluster(2), "allgather=8x3 allgather=700000x3");
    let ranks = job.env("NCCL_NET_PLUGIN", shim).env("PLUGIN", built::nccl_plugin()).run_ok();
    assert_logged(&ranks, "rankwire (v6)");
    assert_logged(&ranks, "via NET/rankwire");
}

/// The fast NIC is named, and the routing table prefers the slow one.
#[test]
#[ignore = "needs root and NCCL"]
fn data_takes_the_named_nic_where_the_stock_transport_follows_the_routes() {
    let lab = Lab::new();
    let (slow, fast) = (lab.switch(), lab.switch());
    let hosts = [(1, 2), (2, 1)].map(|(own, other)| {
        let host = lab.host(&format!("node{own}"));
        host.add_nic("slow", &slow, &[&format!("10.1.0.{own}/24")]);
        host.add_nic("fast", &fast, &[&format!("10.10.0.{own}/24")]);
        host.route(&format!("10.10.0.{other}/32 via 10.1.0.{other}"));
        host
    });
    let run = |plugin: &str, used: &str, idle: &str| {
        let counters =
            || hosts.each_ref().map(|it| [used, idle].map(|nic| it.nic(nic).sent_bytes()));
        let (nccl, before) = (NcclInit::new(), counters());
        let job = job_on_plugin(&nccl, &hosts, &format!("allgather={MIB}x16"));
        // With more than one flow, since those that come later must keep to the NIC too.
        let job = job.env("NCCL_NSOCKS_PERTHREAD", "3").env("NCCL_SOCKET_IFNAME", "fast");
        let ranks = job.env("NCCL_NET_PLUGIN", plugin).run_ok();
        for (after, before) in counters().into_iter().zip(before) {
            let [on_used, on_idle] = [0, 1].map(|nic| after[nic] - before[nic]);
            // NCCL's own bootstrap sockets still follow the routes.
            let holds = on_used > 16 * MIB && on_idle < MIB / 8;
            assert!(holds, "{plugin}: {on_used} bytes on {used}, and {on_idle} on {idle}");
        }
        ranks
    };
    let plugin = built::nccl_plugin().to_str().unwrap();
    run("none", "slow", "fast");
    run(plugin, "fast", "slow");

    // Strict filtering drops whatever comes in on the fast NIC. The job runs, and says so.
    for host in &hosts {
        host.sysctl("net.ipv4.conf.all.rp_filter", "1");
    }
    for rank in run(plugin, "slow", "fast") {
        assert!(
            rank.stderr.contains("by slow, and not by fast as asked [route-mismatch]"),
            "{rank:?}"
        );
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn flows_are_added_where_each_is_capped() {
    let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
    cap_flows(&hosts[0], "eth0", 100, None);
    let ranks = job_on_plugin(&nccl, &hosts, &format!("allgather={}x10000", 8 * MIB)).spawn();
    ranks[0].wait_for_line("going from 1 to 4 flows");
    let threads = std::fs::read_dir(format!("/proc/{}/task", ranks[0].pid())).unwrap().flatten();
    for name in threads.filter_map(|it| std::fs::read_to_string(it.path().join("comm")).ok()) {
        assert!(!name.starts_with("rankwire"), "the plugin has a thread: {name}");
    }
    let carry_data = || {
        let sockets = hosts[0].sh("ss -Htn state established");
        let unsent =
            sockets.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse().ok());
        unsent.filter(|&bytes: &u64| bytes > 10_000).count()
    };
    wait_until("four flows carry data at once", || carry_data() >= 4);
}

fn listening_ports(host: &Host) -> Vec<u16> {
    let sockets = host.sh("ss -Hltn");
    let port = |line: &str| line.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok();
    sockets.lines().filter_map(port).collect()
}

#[test]
#[ignore = "needs root and NCCL"]
fn ports_come_from_the_range_less_those_captured_and_idle_flows_stay_open() {
    let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
    for host in &hosts {
        host.nat("output", "ip daddr 10.0.0.0/16 tcp dport 20002-20005 dnat ip to 127.0.0.1:9");
        host.filter("input", "iif eth0 tcp sport 20000-20005 counter");
    }
    let job =
        job_on_plugin(&nccl, &hosts, "allgather=8x1 hold=600").env("NCCL_SOCKET_IFNAME", "eth0");
    let job = job.env("RANKWIRE_PORT_RANGE", "20000-20005").env("RANKWIRE_LINK_TIMEOUT", "4");
    let ranks = job.spawn();
    for (rank, host) in ranks.iter().zip(&hosts) {
        rank.wait_for_line("bootstrapAllGather ok");
        let mut ours = listening_ports(host);
        ours.retain(|port| (20000..=20005).contains(port));
        ours.sort_unstable();
        assert_eq!(ours, [20000, 20001]);
    }
    // A firewall forgets a flow that has no packets.
    let packets = || {
        let rules = hosts[0].sh("nft list ruleset");
        let mut words = rules.split_whitespace().skip_while(|word| *word != "packets");
        words.nth(1).unwrap().parse::<u64>().unwrap()
    };
    let flows = hosts[0].sh("ss -Htn state established 'dport <= :20005'").lines().count() as u64;
    let before = packets();
    assert!(flows > 0);
    wait_until("idle flows send keepalives", || packets() >= before + 2 * flows);
}

#[test]
#[ignore = "needs root and NCCL"]
fn encryption_keeps_the_data_off_the_wire() {
    for (encrypt, is_readable) in [("0", true), ("1", false)] {
        let (nccl, hosts) = (NcclInit::new(), Lab::new().cluster(2));
        let words = "--immediate-mode -l -A -i eth0 portrange 20000-20009";
        let capture = hosts[0].program("tcpdump").words(words).spawn();
        capture.wait_for_line("listening on");
        let job = job_on_plugin(&nccl, &hosts, "allgather=1000x2").env("RANKWIRE_JOB_KEY", JOB_KEY);
        job.env("RANKWIRE_PORT_RANGE", "20000-20009").env("RANKWIRE_ENCRYPT", encrypt).run_ok();
        capture.wait_for_line("Flags [F");
        // The allgather's bytes count upwards.
        assert_eq!(capture.stdout().contains("ABCDEFGHIJKLMNOPQRSTUVWXYZ"), is_readable);
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn it_declines_beside_rdma_unless_nccl_would_not_use_that_or_is_told_to() {
    let hosts = Lab::new().cluster(2);
    hosts.iter().for_each(add_rdma_port);
    let run = |name, value| {
        let nccl = NcclInit::new();
        let job = nccl.job(&hosts, "").env("NCCL_NET_PLUGIN", built::nccl_plugin());
        job.env("NCCL_DEBUG", "INFO").env(name, value).run_ok()
    };
    for rank in run("NCCL_IB_HCA", "mlx5") {
        let says_why = rank.stderr.contains("the RDMA port mlx5_0:1 is active");
        assert!(says_why && !rank.stdout.contains("via NET/rankwire"), "{rank:?}");
    }
    for (name, value) in [("NCCL_NET", "rankwire"), ("NCCL_IB_DISABLE", "1")] {
        assert_logged(&run(name, value), "via NET/rankwire");
    }
}
