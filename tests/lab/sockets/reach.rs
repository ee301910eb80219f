//! Dials that must connect in spite of the network.

use std::time::Instant;

use super::*;

fn ping(listener: &Host, listen: &str, dial: rankwire_tests::Program) -> Outcome {
    let listener = listener.rankwire(&format!("listen {listen}")).spawn();
    let dialled = dial.run();
    dialled.assert_ok();
    assert_eq!(listener.wait().assert_ok().json()["findings"], serde_json::json!([]));
    dialled
}

#[test]
#[ignore = "needs root"]
fn through_a_router() {
    Net::each(|net| {
        let address = net.address().to_string();
        let dialled =
            ping(&net.listener, &address, net.dialler.rankwire(&format!("dial {address}")));
        assert_eq!(dialled.json()["interface"], "eth0");
        assert_eq!(dialled.json()["peer"], address);
    });
}

#[test]
#[ignore = "needs root"]
fn a_link_local_address_with_any_zone_or_none() {
    let lab = Lab::new();
    let (a, b, shared) = (lab.host("a"), lab.host("b"), lab.switch());
    a.add_nic("eth0", &lab.switch(), &["fe80::a0/64"]);
    a.add_nic("eth1", &shared, &["fe80::a1/64"]);
    b.add_nic("ib0", &shared, &["fe80::b/64"]);
    for zone in ["", "%eth1", "%eth0", "%ib0", "%99"] {
        let address = format!("[fe80::b{zone}]:7000");
        let dialled = ping(&b, &address, a.rankwire(&format!("dial {address}")));
        assert_eq!(dialled.json()["interface"], "eth1", "{zone}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_name_that_appears_late_and_then_moves() {
    let hosts = Lab::new().cluster(3);
    hosts[1].write("/etc/hosts", "");
    let _listener = hosts[0].rankwire("listen 10.0.0.1:7000 --magic 1").spawn();
    let dial = DialOptions::new(Credentials::magic_only(1), TYPE);
    let mut dial = Dial::new([Target::name("root", 7000)], &dial);
    for (entry, cause) in
        [("10.0.0.3 root\n", Cause::NameUnresolved), ("10.0.0.1 root\n", Cause::Refused)]
    {
        while dial.cause(Instant::now()) != Some(cause) {
            assert_eq!(
                hosts[1].run(|| dial.progress(&within(0.05)).map(|c| c.is_some())),
                Ok(false)
            );
        }
        hosts[1].write("/etc/hosts", entry);
    }
    hosts[1].run(|| dial.connect(&soon())).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_source_port_that_is_dropped() {
    Net::each(|net| {
        // The first connection to come is lost for good, with its retransmissions.
        net.router.nft(
            "table inet first { set port { type inet_service; size 1; flags dynamic; }
               chain forward { type filter hook forward priority 0;
                 tcp dport 7000 add @port { tcp sport }
                 tcp dport 7000 tcp sport @port drop; }; }",
        );
        let (dialled, _) = net.connect(&Credentials::magic_only(1), Tuning::default());
        let lost = net.router.sh("nft list set inet first port");
        let port = dialled.local_addr().unwrap().port().to_string();
        assert!(lost.contains("elements") && !lost.contains(&port), "{lost}");
    });
}

#[test]
#[ignore = "needs root"]
fn the_named_nic_if_the_kernel_allows_and_else_a_finding() {
    let lab = Lab::new();
    let (a, b, slow, fast) = (lab.host("a"), lab.host("b"), lab.switch(), lab.switch());
    for (host, n) in [(&a, 1), (&b, 2)] {
        host.add_nic("slow0", &slow, &[&format!("10.1.0.{n}/24")]);
        host.add_nic("fast0", &fast, &[&format!("10.2.0.{n}/24")]);
    }
    a.route("10.2.0.2/32 via 10.1.0.2");
    let dial = || a.rankwire("dial 10.2.0.2:7000").env("NCCL_SOCKET_IFNAME", "fast");
    let dialled = ping(&b, "10.2.0.2:7000", dial());
    assert_eq!(dialled.json()["interface"], "fast0", "{dialled:?}");
    assert!(dialled.findings("route-mismatch").is_empty());
    for _ in 0..5 {
        let early = dial().spawn();
        std::thread::sleep(std::time::Duration::from_millis(50));
        b.rankwire("listen 10.2.0.2:7000").run().assert_ok();
        assert_eq!(early.wait().json()["interface"], "fast0");
    }

    a.nic("fast0").cut();
    let dialled = ping(&b, "10.2.0.2:7000", dial());
    assert_eq!(dialled.json()["interface"], "slow0");
    let finding = &dialled.findings("route-mismatch")[0];
    println!("{finding}");
    assert!(finding.contains("10.2.0.2 via 10.1.0.2 dev slow0"), "{finding}");
}

#[test]
#[ignore = "needs root"]
fn a_wildcard_listener_on_a_host_with_ipv6_turned_off() {
    let hosts = Lab::new().cluster(2);
    hosts[0].sysctl("net.ipv6.conf.all.disable_ipv6", "1").sysctl("net.ipv6.bindv6only", "1");
    ping(&hosts[0], "node0:7000", hosts[1].rankwire("dial node0:7000"));
    hosts[0].rankwire("dial [::1]:7000 --timeout 0.1").run().assert_cause("no-route");
}
