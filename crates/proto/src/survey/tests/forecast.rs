//! Forecasts of seeded random clusters, against the faults that were put in them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fastrand::Rng;

use super::super::*;
use super::{SEEDS, listener};

/// Hosts with `eth0`, `eth1`... and a second port on each. A library needs them all.
pub(super) fn plan(hosts: usize, rails: u8, scope: Scope) -> Plan {
    let offer = |host: usize| {
        let on_rail = |rail, port, purpose| {
            let ip = [10, rail, (host >> 8) as u8, host as u8];
            Listener { port, purpose, ..listener(&format!("eth{rail}"), ip, 16) }
        };
        let main = (0..rails).map(|rail| on_rail(rail, 1, Purpose::Needed));
        let other = (0..rails).map(|rail| on_rail(rail, 2, Purpose::OtherPort));
        Offer {
            host: format!("node{host}"),
            listeners: main.chain(other).collect(),
            ..Offer::default()
        }
    };
    Plan::new((0..hosts).map(offer).collect(), scope)
}

fn usages(plan: &Plan) -> Vec<Usage> {
    let usage = |offer: &Offer| {
        let main = offer.listeners.iter().filter(|listener| listener.is_main());
        Usage { addresses: main.map(|l| (l.interface.clone(), l.ip)).collect(), ..Usage::default() }
    };
    plan.offers().iter().map(usage).collect()
}

/// `fails` is given the dialler, the target's host and its listener.
fn forecast(
    plan: &Plan,
    usages: &[Usage],
    fails: impl Fn(usize, usize, &Listener) -> bool,
) -> Forecast {
    let fails = &fails;
    let outcomes = (0..plan.offers().len()).flat_map(|from| {
        plan.probes(from).map(move |to| match fails(from, to.host, plan.listener(to)) {
            true => Outcome::Silent,
            false => Outcome::Reached,
        })
    });
    Forecast::judge(&Reach::judge(plan, outcomes), &Vec::from_iter(usages))
}

fn between_hosts(hosts: usize, fails: impl Fn(usize, usize) -> bool) -> Vec<Subject> {
    let plan = plan(hosts, 1, Scope::CHECK);
    let forecast = forecast(&plan, &usages(&plan), |from, to, _| from != to && fails(from, to));
    forecast.faults.into_iter().map(|fault| fault.subject).collect()
}

fn random_size(rng: &mut Rng) -> usize {
    if rng.bool() { rng.usize(5..=32) } else { rng.usize(33..150) }
}

#[test]
fn every_bad_host_is_named_with_its_rail_and_no_other_is() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (hosts, rails) = (if seed == 0 { 4000 } else { random_size(rng) }, rng.u8(1..4));
        let count = rng.usize(..=(hosts / 4).min(40));
        let bad = rng.choose_multiple(0..hosts, count);
        let bad: Vec<_> = bad
            .into_iter()
            .map(|host| (host, format!("eth{}", rng.u8(..rails)), rng.u8(..5)))
            .collect();
        let plan = plan(hosts, rails, Scope::CHECK);
        let forecast = forecast(&plan, &usages(&plan), |from, to, listener| {
            bad.iter().filter(|(_, rail, _)| *rail == listener.interface).any(|&(host, _, how)| {
                let (inbound, outbound) = (to == host && from != host, from == host && to != host);
                match how {
                    0 => inbound || outbound,
                    1 => inbound,
                    2 => outbound,
                    3 => inbound && listener.port == 2,
                    _ => from == host && to == host,
                }
            })
        });
        let named = forecast.faults.iter().map(|f| (f.bad_host(), f.rail.clone().unwrap()));
        let expected = bad.iter().map(|(host, rail, _)| (Some(*host), rail.clone()));
        assert_eq!(BTreeSet::from_iter(named), expected.collect(), "seed {seed}: {bad:?}");
    }
}

#[test]
fn a_library_starts_only_if_every_probe_that_it_needs_got_through() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let plan = plan(rng.usize(1..50), 2, Scope::CHECK);
        let mut usages = usages(&plan);
        for usage in &mut usages {
            usage.addresses.truncate(rng.usize(1..=2));
        }
        let all: Vec<_> = (0..usages.len())
            .flat_map(|from| plan.probes(from).map(move |to| (from, to)))
            .map(|(from, to)| (from, to.host, plan.listener(to).address()))
            .collect();
        let count = [0, 1, 2, all.len() / 2, all.len()][rng.usize(..5)];
        let failed: BTreeSet<_> = rng.choose_multiple(all, count).into_iter().collect();
        let forecast =
            forecast(&plan, &usages, |from, to, l| failed.contains(&(from, to, l.address())));
        let matters = failed.iter().any(|&(_, to, address)| usages[to].needs(address.ip()));
        assert_eq!(forecast.error("NCCL").is_some(), matters, "seed {seed}");
    }
}

#[test]
fn a_rack_that_is_cut_off_is_blamed_whole() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let hosts = random_size(rng);
        let size = rng.usize(2..=(hosts / 3).max(2));
        let first = rng.usize(..=hosts - size);
        let rack = first..first + size;
        let blamed = between_hosts(hosts, |from, to| rack.contains(&from) != rack.contains(&to));
        assert_eq!(blamed, rack.map(Subject::Host).collect::<Vec<_>>(), "seed {seed}");
    }
}

#[test]
fn what_no_host_explains_blames_no_host() {
    assert_eq!(between_hosts(8, |from, to| [from, to] == [5, 3]), [Subject::Pair([3, 5])]);
    assert_eq!(between_hosts(2, |_, to| to == 1), [Subject::Pair([0, 1])]);
    for hosts in [8, 100] {
        let everywhere = [Subject::Widespread((0..hosts).collect())];
        assert_eq!(between_hosts(hosts, |_, _| true), everywhere);
        assert_eq!(between_hosts(hosts, |from, to| from * 2 / hosts != to * 2 / hosts), everywhere);
    }
}

#[test]
fn the_one_host_that_works_is_not_blamed_for_the_rest() {
    let rest = [1, 2, 3].map(Subject::Host);
    assert_eq!(between_hosts(4, |_, to| to != 0), rest);
    assert_eq!(between_hosts(4, |from, _| from != 0), rest);
}

#[test]
fn a_host_that_refuses_a_few_peers_is_blamed_and_they_are_not() {
    assert_eq!(between_hosts(9, |from, to| to == 4 && from < 2), [Subject::Host(4)]);
}

#[test]
fn a_setting_blames_the_few_hosts_that_differ_and_never_most_hosts() {
    let plan = plan(5, 1, Scope::CHECK);
    let subjects = |odd: usize, change: &dyn Fn(&mut Usage)| {
        let mut usages = usages(&plan);
        for (host, usage) in usages.iter_mut().enumerate() {
            usage.shared = vec![("the transport".into(), "IB".into())];
            if host < odd {
                change(usage);
            }
        }
        let faults = forecast(&plan, &usages, |_, _, _| false).faults;
        faults.into_iter().map(|fault| fault.subject).collect::<Vec<_>>()
    };
    let on_loopback = |usage: &mut Usage| usage.addresses[0].1 = IpAddr::from([127, 0, 0, 1]);
    assert_eq!(subjects(2, &on_loopback), [0, 1].map(Subject::Host));
    assert_eq!(subjects(3, &on_loopback), [Subject::Widespread(vec![0, 1, 2])]);
    assert_eq!(subjects(1, &|usage| usage.shared[0].1 = "Socket".into()), [Subject::Host(0)]);
}

#[test]
fn a_rail_is_one_rail_whatever_a_few_hosts_call_it() {
    let mut offers = plan(5, 2, Scope::CHECK).offers().to_vec();
    for listener in &mut offers[3].listeners {
        listener.interface = if listener.interface == "eth0" { "eth1" } else { "ens7" }.into();
    }
    let plan = Plan::new(offers, Scope::CHECK);
    let rails = forecast(&plan, &usages(&plan), |_, _, _| false).rails;
    let rails: Vec<_> = rails.iter().map(|rail| (&*rail.name, rail.members.len())).collect();
    assert_eq!(rails, [("eth0", 5), ("eth1", 5)]);
}

#[test]
fn every_pair_is_tried_up_to_a_size_and_then_a_hosts_work_stays_the_same() {
    for (scope, all_up_to, peers) in [(Scope::CHECK, 32, 16), (Scope::THOROUGH, 64, 32)] {
        for hosts in (5..80).chain([4000]) {
            let plan = plan(hosts, 1, scope);
            let expected = if hosts <= all_up_to { hosts - 1 } else { peers };
            let dialled: BTreeSet<_> = plan.probes(hosts / 2).map(|probe| probe.host).collect();
            // It also dials itself, and one more port of four peers.
            assert_eq!([dialled.len(), plan.probes(0).count()], [expected + 1, expected + 5]);
            assert_eq!(plan.coverage().pairs, hosts * expected / 2);
        }
    }
}
