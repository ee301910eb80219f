//! Who dials what, and for how long. Every host works out the same plan.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::{Listener, Offer};

/// How many of a host's addresses are tried.
pub const MAX_LISTENERS: usize = 16;
/// Up to this many hosts, each dials all the others.
const ALL_PAIRS_UP_TO: usize = 16;
/// In a larger job each host dials at this many distances, in both directions around a ring.
const DISTANCES: usize = 4;

/// Past the 3 s after which the kernel gives up on ARP, and past two resent SYNs.
const FULL_PATIENCE: Duration = Duration::from_secs(5);
/// For an address that the user asked for, when another of its host has answered: one resent SYN.
const NAMED_PATIENCE: Duration = Duration::from_millis(1200);
/// For any other address then. This is what a dead port costs.
const SPARE_PATIENCE: Duration = Duration::from_millis(250);

/// The probes of a job.
#[derive(Clone, Debug)]
pub struct Plan {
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
    pub fn new(mut offers: Vec<Offer>) -> Self {
        let (mut holders, mut shared) = (HashMap::default(), HashSet::default());
        for (host, offer) in offers.iter_mut().enumerate() {
            offer.listeners.truncate(MAX_LISTENERS);
            for listener in &offer.listeners {
                if *holders.entry(listener.ip).or_insert(host) != host {
                    shared.insert(listener.ip);
                }
            }
        }
        Self { offers, shared }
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
        let probes = self.peers(host).into_iter().flat_map(to_peer);
        probes.filter(|&probe| !self.is_private(self.listener(probe).ip))
    }

    /// How long to wait for an answer to `probe`'s SYN. With `has_alternative`, another address of
    /// that host has answered, so the job can do without this one.
    pub fn patience(&self, probe: Probe, has_alternative: bool) -> Duration {
        match (has_alternative, self.listener(probe).named) {
            (false, _) => FULL_PATIENCE,
            (true, true) => NAMED_PATIENCE,
            (true, false) => SPARE_PATIENCE,
        }
    }

    /// How much of the job the probes cover.
    pub fn coverage(&self) -> Coverage {
        let hosts = self.offers.len();
        Coverage { hosts, pairs: if hosts < 2 { 0 } else { hosts * self.peers(0).len() / 2 } }
    }

    /// Whether `ip` would lead another host back to itself, so that there is no use in dialling it.
    pub(super) fn is_private(&self, ip: IpAddr) -> bool {
        self.shared.contains(&ip) || (ip.is_loopback() && self.offers.len() > 1)
    }

    /// The hosts that `host` dials, which are also those that dial it. The distances run from the
    /// next host to the far side of the ring, so they cross racks.
    fn peers(&self, host: usize) -> Vec<usize> {
        match self.offers.len() {
            1 => vec![host],
            count @ ..=ALL_PAIRS_UP_TO => (0..count).filter(|&peer| peer != host).collect(),
            count => {
                let farthest = (count - 1) / 2;
                let distances = (0..DISTANCES).map(|n| 1 + n * (farthest - 1) / (DISTANCES - 1));
                distances.flat_map(|d| [(host + d) % count, (host + count - d) % count]).collect()
            }
        }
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
