//! What the outcomes of all probes say about each address, and about the hosts at fault.

use std::collections::BTreeSet;
use std::net::IpAddr;

use foldhash::HashSet;

use super::blame::{Blame, Connects};
use super::{Listener, Outcome, Plan, Probe};
use crate::error::Phase;
use crate::{Cause, Error};

/// The judgement of a survey.
#[derive(Debug)]
pub struct Reach<'a> {
    plan: &'a Plan,
    /// For each host and each of its listeners, who dialled it and how that ended.
    dials: Vec<Vec<Vec<(usize, Outcome)>>>,
    failed_subnets: HashSet<(bool, u8, u128)>,
    failed_names: HashSet<&'a str>,
    /// Gloo cannot connect two families, so all hosts lean to the same one.
    prefers_ipv4: bool,
}

/// What is known of one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Every host that dialled it got through.
    Works(Doubt),
    /// Nobody listened on it.
    Untried,
    /// It is loopback, or other hosts have the same address.
    Private,
    /// Some host did not get through.
    Failed,
}

/// Reasons to prefer another address that works. Earlier fields matter more, and less is better.
///
/// In a sample, the one host that cannot use a network dials only a few of its addresses. The
/// failures that it does see must move all hosts off that network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Doubt {
    subnet_failed_elsewhere: bool,
    name_failed_elsewhere: bool,
    other_family: bool,
}

impl<'a> Reach<'a> {
    /// Judges `outcomes`: host after host, each in the order of [`Plan::probes`]. A probe whose
    /// outcome is missing counts as failed.
    pub fn judge(plan: &'a Plan, outcomes: impl IntoIterator<Item = Outcome>) -> Self {
        let offers = plan.offers();
        let mut reach = Self {
            plan,
            dials: offers.iter().map(|offer| vec![Vec::new(); offer.listeners.len()]).collect(),
            failed_subnets: HashSet::default(),
            failed_names: HashSet::default(),
            prefers_ipv4: true,
        };
        let mut outcomes = outcomes.into_iter();
        for from in 0..offers.len() {
            for probe in plan.probes(from) {
                let outcome = outcomes.next().unwrap_or(Outcome::Silent);
                reach.dials[probe.host][probe.listener].push((from, outcome));
                if outcome != Outcome::Reached {
                    reach.failed_subnets.insert(plan.listener(probe).subnet());
                    reach.failed_names.insert(&plan.listener(probe).interface);
                }
            }
        }
        let is_everywhere = |ipv4: &bool| {
            (0..offers.len()).all(|host| reach.working(host).any(|l| l.ip.is_ipv4() == *ipv4))
        };
        let first_hosts = offers.first().into_iter().flat_map(|_| reach.working(0));
        let common = first_hosts.map(|listener| listener.ip.is_ipv4()).find(is_everywhere);
        reach.prefers_ipv4 = common.unwrap_or(true);
        reach
    }

    /// What is known of `host`'s address `ip`.
    pub fn standing(&self, host: usize, ip: IpAddr) -> Standing {
        if self.plan.is_private(ip) {
            return Standing::Private;
        }
        let Some(probe) = self.find(host, ip) else { return Standing::Untried };
        if self.failures(probe).next().is_some() {
            return Standing::Failed;
        }
        let listener = self.plan.listener(probe);
        Standing::Works(Doubt {
            subnet_failed_elsewhere: self.failed_subnets.contains(&listener.subnet()),
            name_failed_elsewhere: self.failed_names.contains(listener.interface.as_str()),
            other_family: ip.is_ipv4() != self.prefers_ipv4,
        })
    }

    /// Those of `host`'s `addresses` that work, and are in the least doubt. They keep their order.
    pub fn best(&self, host: usize, addresses: &[IpAddr]) -> Vec<IpAddr> {
        let doubt = |ip: &IpAddr| match self.standing(host, *ip) {
            Standing::Works(doubt) => Some(doubt),
            _ => None,
        };
        let Some(least) = addresses.iter().filter_map(doubt).min() else { return Vec::new() };
        addresses.iter().copied().filter(|ip| doubt(ip) == Some(least)).collect()
    }

    /// What is left of the `addresses` that a user asked for. One that was not tried stays, unless
    /// the list has to change anyway and something in it is known to work.
    pub fn narrow(&self, host: usize, addresses: &[IpAddr]) -> Vec<IpAddr> {
        let is_untried = |ip: &IpAddr| self.standing(host, *ip) == Standing::Untried;
        let untried: Vec<_> = addresses.iter().copied().filter(is_untried).collect();
        match self.best(host, addresses) {
            best if best.len() + untried.len() == addresses.len() => addresses.to_vec(),
            best if best.is_empty() => untried,
            best => best,
        }
    }

    /// The best address that `host` has offered, if any works.
    pub fn address(&self, host: usize) -> Option<IpAddr> {
        let working: Vec<_> = self.working(host).map(|listener| listener.ip).collect();
        self.best(host, &working).first().copied()
    }

    /// Whether an address of `host` failed only by being given up early, so that it may yet work.
    pub fn was_hurried(&self, host: usize) -> bool {
        (0..self.dials[host].len()).any(|listener| {
            let mut failures = self.failures(Probe { host, listener }).peekable();
            failures.peek().is_some() && failures.all(|(_, outcome)| outcome == Outcome::Outrun)
        })
    }

    /// Why `host`'s address `ip` does not work, as the rest of a sentence about it.
    pub fn why_not(&self, host: usize, ip: IpAddr) -> Option<String> {
        if self.plan.is_private(ip) {
            let why = if ip.is_loopback() { "is loopback" } else { "is on other hosts too" };
            return Some(why.into());
        }
        let probe = self.find(host, ip)?;
        let (_, outcome) = self.failures(probe).next()?;
        let alike = self.failures(probe).filter(|failure| failure.1 == outcome);
        let diallers: Vec<_> = alike.map(|(from, _)| from).collect();
        Some(format!("{outcome} {}", self.plan.names(&diallers)))
    }

    /// The diagnosis for a `host` on which none of these interfaces works.
    pub fn diagnose(&self, host: usize, interfaces: &[(&str, IpAddr)], summary: String) -> Error {
        let mut probes: Vec<_> =
            interfaces.iter().filter_map(|&(_, ip)| self.find(host, ip)).collect();
        // A network that works for other hosts says more about this one than a dead network does.
        probes.sort_by_cached_key(|&probe| {
            let listener = self.plan.listener(probe);
            !(0..self.dials.len()).any(|other| self.working(other).any(|l| l.shares_rail(listener)))
        });
        let mut error = match probes.iter().find_map(|&probe| self.failures(probe).next()) {
            Some((_, outcome)) => {
                Error::new(outcome.cause(), summary).with_likely(outcome.likely())
            }
            None => Error::new(Cause::NoInterface, summary),
        };
        let name = &self.plan.offers()[host].host;
        for &(interface, ip) in interfaces {
            if let Some(why) = self.why_not(host, ip) {
                error = error.with_note(format!("{name}'s {interface} ({ip}) {why}"));
            }
        }
        let rail: Vec<_> = probes.iter().map(|&probe| self.plan.listener(probe)).collect();
        let suspects = self.suspects(|listener| rail.iter().any(|l| l.shares_rail(listener)));
        if !suspects.is_empty() && suspects.len() < self.dials.len() {
            let names = self.plan.names(&suspects);
            error = error.with_note(format!("every pair of hosts that failed includes {names}"));
        }
        error.with_note(self.plan.coverage().to_string()).with_phase(Phase::Setup)
    }

    /// The few hosts that explain every pair which cannot connect to any listener `on_rail`. Where
    /// either host of a pair could be at fault, both are named.
    pub fn suspects(&self, on_rail: impl Fn(&Listener) -> bool) -> Vec<usize> {
        let mut connects = Connects::new();
        for (to, offer) in self.plan.offers().iter().enumerate() {
            let dials = offer.listeners.iter().zip(&self.dials[to]).filter(|(l, _)| on_rail(l));
            for &(from, outcome) in dials.flat_map(|(_, dials)| dials) {
                *connects.entry([from, to]).or_default() |= outcome == Outcome::Reached;
            }
        }
        let blame = Blame::of(self.dials.len(), &connects);
        let suspects = blame.hosts.into_iter().chain(blame.pairs.into_iter().flatten());
        suspects.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The plan that was judged.
    pub fn plan(&self) -> &'a Plan {
        self.plan
    }

    /// Who dialled `probe`'s listener, and how that ended.
    pub(super) fn dials(&self, probe: Probe) -> &[(usize, Outcome)] {
        &self.dials[probe.host][probe.listener]
    }

    fn working(&self, host: usize) -> impl Iterator<Item = &Listener> {
        let listeners = self.plan.offers()[host].listeners.iter();
        listeners
            .filter(move |listener| matches!(self.standing(host, listener.ip), Standing::Works(_)))
    }

    pub(super) fn find(&self, host: usize, ip: IpAddr) -> Option<Probe> {
        let listener = self.plan.offers()[host].listeners.iter().position(|l| l.ip == ip)?;
        Some(Probe { host, listener })
    }

    fn failures(&self, probe: Probe) -> impl Iterator<Item = (usize, Outcome)> {
        let dials = self.dials(probe).iter().copied();
        dials.filter(|&(_, outcome)| outcome != Outcome::Reached)
    }
}
