//! Seeded random clusters, whose truth is known, against the judgement of their probes.

mod forecast;
mod quality;

use std::net::{IpAddr, Ipv6Addr};

use fastrand::Rng;

use super::*;

const SEEDS: u64 = 300;
const DOCKER: [u8; 4] = [172, 17, 0, 1];

/// Hosts with one interface on each rail. A host that is cut from a rail neither dials nor answers
/// on it.
struct Cluster {
    plan: Plan,
    /// Pairs of a host and a rail.
    cuts: Vec<(usize, u8)>,
}

impl Cluster {
    /// Hosts name and order their interfaces alike, or each in its own way. All have docker0.
    fn new(rng: &mut Rng, hosts: usize, rails: u8, cuts: Vec<(usize, u8)>) -> Self {
        let (same_names, routed) = (rng.bool(), rng.bool());
        let offer = |host: usize| {
            let mut names: Vec<_> = (0..rails).collect();
            if !same_names {
                rng.shuffle(&mut names);
            }
            // Addresses alone tell the rail, or names alone, or both.
            let prefix_len = if routed && same_names { 32 } else { 16 };
            let on_rail = |rail| {
                let ip = [10, rail, (host >> 8) as u8, host as u8];
                listener(&format!("eth{}", names[usize::from(rail)]), ip, prefix_len)
            };
            let mut listeners: Vec<_> = (0..rails).map(on_rail).collect();
            listeners.push(listener("docker0", DOCKER, 16));
            rng.shuffle(&mut listeners);
            Offer { host: format!("node{host}"), listeners, ..Offer::default() }
        };
        Self { plan: Plan::new((0..hosts).map(offer).collect(), Scope::START), cuts }
    }

    fn connects(&self, from: usize, to: usize, ip: IpAddr) -> bool {
        let IpAddr::V4(ip) = ip else { return false };
        let is_cut = |host| self.cuts.contains(&(host, ip.octets()[1]));
        ip.octets() != DOCKER && !is_cut(from) && !is_cut(to)
    }

    fn judge(&self) -> Reach<'_> {
        let of_host = |from| {
            self.plan.probes(from).map(move |probe| {
                let connects = self.connects(from, probe.host, self.plan.listener(probe).ip);
                if connects { Outcome::Reached } else { Outcome::Silent }
            })
        };
        Reach::judge(&self.plan, (0..self.plan.offers().len()).flat_map(of_host))
    }

    fn addresses(&self, host: usize) -> Vec<IpAddr> {
        self.plan.offers()[host].listeners.iter().map(|listener| listener.ip).collect()
    }
}

fn listener(interface: &str, ip: impl Into<IpAddr>, prefix_len: u8) -> Listener {
    Listener {
        interface: interface.into(),
        ip: ip.into(),
        prefix_len,
        zone: 0,
        port: 1,
        padding: 0,
        purpose: Purpose::Spare,
    }
}

fn all_reached(plan: &Plan) -> Reach<'_> {
    Reach::judge(plan, std::iter::repeat(Outcome::Reached))
}

#[test]
fn what_is_chosen_works_between_all_pairs_even_those_not_tried() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (hosts, rails) = (rng.usize(2..60), rng.u8(2..5));
        let whole = rng.u8(..rails);
        let mut cuts: Vec<_> = (0..5).map(|_| (rng.usize(..hosts), rng.u8(..rails))).collect();
        cuts.retain(|&(_, rail)| rail != whole);
        let cluster = Cluster::new(rng, hosts, rails, cuts);
        let reach = cluster.judge();
        for to in 0..hosts {
            let chosen = reach.narrow(to, &cluster.addresses(to));
            assert_eq!(reach.address(to), Some(chosen[0]), "seed {seed}");
            for ip in chosen {
                assert!((0..hosts).all(|from| cluster.connects(from, to, ip)), "seed {seed}: {ip}");
            }
        }
    }
}

#[test]
fn a_healthy_cluster_loses_only_the_address_that_every_host_has() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (hosts, rails) = (rng.usize(2..40), rng.u8(1..5));
        let cluster = Cluster::new(rng, hosts, rails, Vec::new());
        let (reach, host) = (cluster.judge(), rng.usize(..hosts));
        let mut expected = cluster.addresses(host);
        expected.retain(|&ip| ip != IpAddr::from(DOCKER));
        assert_eq!(reach.narrow(host, &cluster.addresses(host)), expected, "seed {seed}");
        assert_eq!(reach.suspects(|_| true), [], "seed {seed}");
    }
}

#[test]
fn the_hosts_that_are_cut_off_are_the_suspects() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let hosts = rng.usize(5..200);
        let mut bad = vec![rng.usize(..hosts), rng.usize(..hosts)];
        bad.sort_unstable();
        bad.dedup();
        let cuts = bad.iter().flat_map(|&host| [(host, 0), (host, 1)]).collect();
        let cluster = Cluster::new(rng, hosts, 2, cuts);
        let reach = cluster.judge();
        assert_eq!(reach.suspects(|_| true), bad, "seed {seed}");
        assert_eq!(reach.address(bad[0]), None, "seed {seed}");
    }
}

#[test]
fn a_host_makes_few_connections_and_the_coverage_counts_them() {
    for hosts in (2..70).chain([1000, 4001]) {
        let plan = Cluster::new(&mut Rng::with_seed(1), hosts, 1, Vec::new()).plan;
        let mut pairs = std::collections::BTreeSet::new();
        for from in 0..hosts {
            assert_eq!(plan.probes(from).count(), if hosts <= 16 { hosts - 1 } else { 8 });
            pairs.extend(plan.probes(from).map(|probe| (from, probe.host)));
        }
        assert!(pairs.iter().all(|&(from, to)| from != to && pairs.contains(&(to, from))));
        assert_eq!(plan.coverage().pairs * 2, pairs.len(), "{hosts} hosts");
    }
}

#[test]
fn the_network_that_works_for_others_gives_the_cause_and_only_haste_earns_a_second_try() {
    let offer = |n| {
        let listeners =
            vec![listener("ib0", [10, 9, 0, n], 24), listener("eth0", [10, 0, 0, n], 24)];
        Offer { host: format!("node{n}"), listeners, ..Offer::default() }
    };
    let plan = Plan::new(vec![offer(0), offer(1)], Scope::START);
    let outcomes = [Outcome::Absent, Outcome::Refused, Outcome::Outrun, Outcome::Reached];
    let reach = Reach::judge(&plan, outcomes);
    let interfaces: Vec<_> =
        plan.offers()[1].listeners.iter().map(|l| (&*l.interface, l.ip)).collect();
    assert_eq!(reach.diagnose(1, &interfaces, String::new()).cause, Cause::Refused);
    assert_eq!([reach.was_hurried(0), reach.was_hurried(1)], [true, false]);
}

#[test]
fn hosts_lean_to_one_family() {
    let v6 = |host| listener("ib0", Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host), 64);
    let v4 = |host| listener("eth0", [10, 0, 0, host], 24);
    let offers = [vec![v6(1), v4(1)], vec![v4(2), v6(2)]];
    let plan = Plan::new(
        offers.map(|listeners| Offer { listeners, ..Offer::default() }).into(),
        Scope::START,
    );
    let reach = all_reached(&plan);
    assert_eq!([reach.address(0), reach.address(1)], [Some(v6(1).ip), Some(v6(2).ip)]);
}

#[test]
fn loopback_works_on_one_host_only_and_an_untried_address_stays() {
    let (lo, other) = (listener("lo", [127, 0, 0, 1], 8), IpAddr::from([10, 9, 9, 9]));
    let offer = Offer { listeners: vec![lo.clone()], ..Offer::default() };
    let (one, two) = (
        Plan::new(vec![offer.clone()], Scope::START),
        Plan::new(vec![offer, Offer::default()], Scope::START),
    );
    assert_eq!(all_reached(&one).narrow(0, &[lo.ip, other]), [lo.ip, other]);
    assert_eq!(all_reached(&two).narrow(0, &[lo.ip, other]), [other]);
}

#[test]
fn every_outcome_survives_the_wire_and_a_missing_one_is_a_failure() {
    assert!(Outcome::ALL.iter().all(|&outcome| Outcome::from_byte(outcome as u8) == outcome));
    let cluster = Cluster::new(&mut Rng::with_seed(1), 3, 1, Vec::new());
    assert_eq!(Reach::judge(&cluster.plan, [Outcome::from_byte(200)]).address(0), None);
}
