//! Something on the path ends connections between ranks that are alive.

use std::thread::sleep;
use std::time::Duration;

use rankwire_tests::{Host, Lab, Process, wait_until};

use super::forwarder::{Forwarder, MARK};
use super::{findings, jobs, routed_pair};

/// Sends all TCP between `hosts` through a sidecar on each side, as a service mesh does.
pub(super) fn add_sidecars(hosts: &[Host], idle: Duration) -> Vec<Forwarder> {
    let mut sidecars = Vec::new();
    for host in hosts {
        host.nat("prerouting", "iifname eth0 meta l4proto tcp redirect to :15006");
        let outbound = format!("oifname eth0 meta mark != {MARK} meta l4proto tcp");
        host.nat("output", &format!("{outbound} redirect to :15001"));
        sidecars.extend([15001, 15006].map(|port| Forwarder::sidecar(host, port, idle)));
    }
    sidecars
}

#[test]
#[ignore = "needs root"]
fn a_router_resets_live_links() {
    let (pair, router) = routed_pair(&Lab::new());
    let placement = [pair.clone(), pair].concat();
    for job in jobs(&placement, 1, "--root 10.1.0.1:29400 --hold 2") {
        let running = job.spawn();
        wait_until("the hosts have a link", || {
            let links = "ss -Htn state established 'dport != 29400 and sport != 29400'";
            !placement[1].sh(links).is_empty()
        });
        // The ranks go on talking while they hold, so the resets meet traffic.
        sleep(Duration::from_millis(500));
        router.filter("forward", "meta l4proto tcp counter reject with tcp reset");
        sleep(Duration::from_millis(300));
        wait_until("a link is reset", || !router.sh("nft list ruleset").contains("packets 0 "));
        router.nft("flush ruleset");
        let ranks = running.wait();
        for rank in &ranks {
            rank.assert_ok();
        }
        assert!(!findings(&ranks).is_empty(), "a resumed link is a finding: {ranks:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_sidecar_closes_idle_links_during_the_join() {
    const IDLE: Duration = Duration::from_secs(1);
    let pair = Lab::new().cluster(2);
    let _sidecars = add_sidecars(&pair, IDLE);
    let placement = [&pair[..], &pair[..1]].concat();
    for job in jobs(&placement, 1, "--root 10.0.0.1:29400") {
        let early = [job.ranks[0].spawn(), job.ranks[1].spawn()];
        sleep(IDLE * 5 / 2);
        job.ranks[2].run().assert_ok();
        for rank in early.map(Process::wait) {
            rank.assert_ok();
        }
    }
}
