//! Liveness: a lost link, a stopped peer and an MTU black hole are told apart.

use std::thread::{scope, sleep};

use super::*;

const LARGE: usize = 32 << 20;

fn connect(net: &Net, link_timeout: u64) -> (Connection, Connection) {
    let tuning = Tuning { link_timeout: Duration::from_secs(link_timeout), ..Tuning::default() };
    net.connect(&Credentials::keyed(random_key()), tuning)
}

#[test]
#[ignore = "needs root"]
fn a_cut_link_is_lost_at_both_ends() {
    Net::each(|net| {
        for sender_dialled in [true, false] {
            let (a, b) = connect(&net, 2);
            let (mut sender, mut idle) = if sender_dialled { (a, b) } else { (b, a) };
            net.listener.nic("eth0").cut();
            scope(|scope| {
                let sent = scope.spawn(|| sender.send_recv(b"x", &mut [0], &soon()).unwrap_err());
                for error in [idle.recv(&mut [0], &soon()).unwrap_err(), sent.join().unwrap()] {
                    assert_says(&error, Cause::LinkLost, "got no answer");
                    assert!((2..10).contains(&error.evidence.elapsed.unwrap().as_secs()));
                }
            });
            net.listener.nic("eth0").restore();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_does_not_read_is_never_lost() {
    Net::each(|net| {
        let (mut a, _b) = connect(&net, 1);
        let error = a.send(&vec![0; LARGE], &within(6.0)).unwrap_err();
        assert_says(&error, Cause::PeerStalled, "not reading");
    });
}

#[test]
#[ignore = "needs root"]
fn an_outage_harms_nothing_while_no_call_waits() {
    Net::each(|net| {
        let (mut a, mut b) = connect(&net, 2);
        net.listener.nic("eth0").cut();
        a.send(&[0; 5000], &soon()).unwrap();
        // The retransmission at 3 s is lost, and the next comes only after 6 s.
        sleep(Duration::from_millis(3600));
        net.listener.nic("eth0").restore();
        scope(|scope| {
            scope.spawn(|| {
                b.recv(&mut [0; 5000], &soon()).and_then(|()| b.send(b"x", &soon())).unwrap()
            });
            a.recv(&mut [0], &soon()).unwrap();
        });
    });
}

#[test]
#[ignore = "needs root"]
fn an_idle_link_outlives_a_firewall_that_forgets() {
    Net::each(|net| {
        net.router.filter("forward", "ct state new tcp flags != syn drop");
        net.router.sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", "2");
        let (mut a, mut b) = connect(&net, 4);
        sleep(Duration::from_secs(4));
        a.send(b"x", &soon()).unwrap();
        b.recv(&mut [0], &within(3.0)).unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn large_packets_vanish() {
    Net::each(|net| {
        net.router.filter("forward", "meta length gt 1300 drop");
        let (mut a, mut b) = connect(&net, 3);
        scope(|scope| {
            scope.spawn(|| b.recv(&mut [0; 9000], &within(5.0)).unwrap_err());
            let error = a.send_recv(&[0; 9000], &mut [0], &soon()).unwrap_err();
            assert_says(&error, Cause::MtuBlackHole, "the MTU in use is 1500");
        });
    });
}
