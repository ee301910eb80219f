//! Our listener and our dial each talk to the real NCCL's sockets.

use rankwire_tests::{Host, Lab, peers};

fn clusters() -> [(Vec<Host>, &'static str); 2] {
    [(Lab::new().cluster(2), "10.0.0.1:7000"), (Lab::new().cluster_v6(2), "[fd00::1]:7000")]
}

#[test]
#[ignore = "needs root and NCCL"]
fn nccl_dials_our_listener() {
    for (hosts, address) in clusters() {
        let ours = hosts[0].rankwire(&format!("listen {address} --nccl --type net-ib")).spawn();
        let nccl = peers::nccl(&format!("dial {address} 0x564ab9f2fc4b9d6c 4")).on(&hosts[1]).run();
        assert_eq!(nccl.assert_ok().stdout, "ping\n");
        assert_eq!(ours.wait().assert_ok().json()["type"], "net-ib");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn we_dial_nccls_listener() {
    for (hosts, address) in clusters() {
        let nccl = peers::nccl(&format!("listen {address} 0x1234 2")).on(&hosts[0]).spawn();
        let words = format!("dial {address} --nccl --magic 0x1234 --type proxy");
        hosts[1].rankwire(&words).run().assert_ok();
        nccl.wait().assert_ok();
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn our_listener_names_the_type_that_nccl_got_wrong() {
    let hosts = Lab::new().cluster(2);
    let ours = hosts[0].rankwire("listen 10.0.0.1:7000 --nccl --magic 7 --type net-socket").spawn();
    let _nccl = peers::nccl("dial 10.0.0.1:7000 7 4").on(&hosts[1]).spawn();
    let outcome = ours.wait();
    outcome.assert_cause("wrong-type").assert_mentions("net-ib").assert_mentions("net-socket");
}

#[test]
#[ignore = "needs root and NCCL"]
fn our_own_handshake_finds_nccl_no_peer_and_leaves_it_working() {
    let hosts = Lab::new().cluster(2);
    let nccl = peers::nccl("listen 10.0.0.1:7000 0x564ab9f2fc4b9d6c 1").on(&hosts[0]).spawn();
    nccl.wait_for_line("10.0.0.1");
    hosts[1].rankwire("dial 10.0.0.1:7000 --timeout 0.5").run().assert_cause("not-a-peer");
    hosts[1].rankwire("dial 10.0.0.1:7000 --nccl").run().assert_ok();
    nccl.wait().assert_ok();
}
