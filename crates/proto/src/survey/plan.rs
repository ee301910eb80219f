//! Who dials what, and for how long. Every host works out the same plan.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::{Listener, Offer, Purpose};

/// How many of a host's addresses are tried.
pub const MAX_LISTENERS: usize = 16;
/// How many hosts dial each of a host's other ports.
const NEAR_PEERS: usize = 4;
/// A message names this many hosts, and counts the rest.
const HOSTS_SHOWN: usize = 6;

/// Past the 3 s after which the kernel gives up on ARP, and past two resent SYNs.
const FULL_PATIENCE: Duration = Duration::from_secs(5);
/// For an address that the user asked for, when another of its host has answered: one resent SYN.
const NAMED_PATIENCE: Duration = Duration::from_millis(1200);
/// For any other address then. This is what a dead port costs.
const SPARE_PATIENCE: Duration = Duration::from_millis(250);

/// How much a survey tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    /// Up to this many hosts, each dials all the others.
    all_pairs_up_to: usize,
    /// In a larger job each host dials at this many distances, in both directions around a ring.
    distances: usize,
    most_listeners: usize,
    /// Whether a host also dials itself, as NCCL's ranks dial their own proxies.
    dials_itself: bool,
}

impl Scope {
    /// Enough to choose an interface while a job waits to start.
    pub const START: Self = Self {
        all_pairs_up_to: 16,
        distances: 4,
        most_listeners: MAX_LISTENERS,
        dials_itself: false,
    };
    /// A preflight's.
    pub const CHECK: Self =
        Self { all_pairs_up_to: 32, distances: 8, most_listeners: 256, dials_itself: true };
    /// A thorough preflight's. With more peers, a host with many rails would pass the 1,024 entries
    /// that the kernel's neighbour table holds by default.
    pub const THOROUGH: Self = Self { all_pairs_up_to: 64, distances: 16, ..Self::CHECK };
}

/// The probes of a job.
#[derive(Clone, Debug)]
pub struct Plan {
    scope: Scope,
    offers: Vec<Offer>,
    /// The addresses that several hosts hold, as they do docker0's. Such an address names no host.
    shared: HashSet<IpAddr>,
}

/// One connection that a host makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The host that it goes to.
    pub host: usize,
    /// Which of that host's listeners.
    pub listener: usize,
}

/// How much of a job was tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Coverage {
    /// How many hosts the job has.
    pub hosts: usize,
    /// How many pairs of hosts dialled each other.
    pub pairs: usize,
}

impl Plan {
    /// The plan for these hosts. A job on one host dials itself.
    pub fn new(mut offers: Vec<Offer>, scope: Scope) -> Self {
        let (mut holders, mut shared) = (HashMap::default(), HashSet::default());
        for (host, offer) in offers.iter_mut().enumerate() {
            offer.listeners.truncate(scope.most_listeners);
            for listener in &offer.listeners {
                if *holders.entry(listener.ip).or_insert(host) != host {
                    shared.insert(listener.ip);
                }
            }
        }
        Self { scope, offers, shared }
    }

    /// Each host's offer.
    pub fn offers(&self) -> &[Offer] {
        &self.offers
    }

    /// What `probe` dials.
    pub fn listener(&self, probe: Probe) -> &Listener {
        &self.offers[probe.host].listeners[probe.listener]
    }

    /// The connections that `host` makes, in the order in which it reports their outcomes.
    pub fn probes(&self, host: usize) -> impl Iterator<Item = Probe> + '_ {
        let to_peer = |host: usize| {
            (0..self.offers[host].listeners.len()).map(move |listener| Probe { host, listener })
        };
        let mut peers = self.peers(host);
        let near: Vec<_> = peers.iter().copied().take(NEAR_PEERS).collect();
        if self.scope.dials_itself || peers.is_empty() {
            peers.push(host);
        }
        peers.into_iter().flat_map(to_peer).filter(move |&probe| {
            let listener = self.listener(probe);
            let is_wanted = listener.purpose != Purpose::OtherPort || near.contains(&probe.host);
            is_wanted && !self.is_private(listener.ip)
        })
    }

    /// For each host that `host` dials, its listener on the same rail as `own`, if it has one.
    pub fn counterparts<'a>(
        &'a self,
        host: usize,
        own: &'a Listener,
    ) -> impl Iterator<Item = Probe> + 'a {
        self.peers(host).into_iter().filter_map(move |host| {
            let listeners = self.offers[host].listeners.iter().enumerate().rev();
            let alike = listeners.filter(|(_, l)| l.shares_rail(own) && !self.is_private(l.ip));
            let (listener, _) = alike.max_by_key(|(_, listener)| listener.likeness(own))?;
            Some(Probe { host, listener })
        })
    }

    /// How long to wait for an answer to `probe`'s SYN. With `has_alternative`, another address of
    /// that host has answered, so the job can do without this one.
    pub fn patience(&self, probe: Probe, has_alternative: bool) -> Duration {
        match (has_alternative, self.listener(probe).purpose) {
            (true, Purpose::Named) => NAMED_PATIENCE,
            (true, Purpose::Spare) => SPARE_PATIENCE,
            _ => FULL_PATIENCE,
        }
    }

    /// How much of the job the probes cover.
    pub fn coverage(&self) -> Coverage {
        let hosts = self.offers.len();
        Coverage { hosts, pairs: hosts * self.peers(0).len() / 2 }
    }

    /// The names of `hosts`, for a message.
    pub fn names(&self, hosts: &[usize]) -> String {
        let shown = hosts.iter().take(HOSTS_SHOWN).map(|&host| &*self.offers[host].host);
        let shown = shown.collect::<Vec<_>>().join(", ");
        match hosts.len().saturating_sub(HOSTS_SHOWN) {
            0 => shown,
            more => format!("{shown} and {more} more"),
        }
    }

    /// Whether `ip` would lead another host back to itself, so that there is no use in dialling it.
    pub(super) fn is_private(&self, ip: IpAddr) -> bool {
        self.shared.contains(&ip) || (ip.is_loopback() && self.offers.len() > 1)
    }

    /// The other hosts that `host` dials, which are also those that dial it. The distances run from the
    /// next host to the far side of the ring, so they cross racks.
    fn peers(&self, host: usize) -> Vec<usize> {
        let (count, Scope { all_pairs_up_to, distances, .. }) = (self.offers.len(), self.scope);
        let both_ways = |distance| [(host + distance) % count, (host + count - distance) % count];
        if count <= all_pairs_up_to {
            return (1..=count / 2).flat_map(both_ways).take(count.saturating_sub(1)).collect();
        }
        let farthest = (count - 1) / 2;
        (0..distances)
            .map(|n| 1 + n * (farthest - 1) / (distances - 1))
            .flat_map(both_ways)
            .collect()
    }
}

impl Coverage {
    /// How many pairs of hosts the job has.
    pub fn all_pairs(&self) -> usize {
        self.hosts * self.hosts.saturating_sub(1) / 2
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.hosts, self.pairs, self.all_pairs()) {
            (..=1, ..) => f.write_str("tried on this host, the job's only one"),
            (2, ..) => f.write_str("tried between both hosts"),
            (hosts, pairs, all) if pairs == all => write!(f, "tried between all {hosts} hosts"),
            (hosts, pairs, all) => {
                write!(f, "tried on all {hosts} hosts, in {pairs} of {all} pairs")
            }
        }
    }
}
