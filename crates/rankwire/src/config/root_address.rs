//! Where the root of a job that has no unique id listens, and which process starts it.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use rankwire_iface::{Family, Host, Node, Target, is_link_local, route};
use rankwire_proto::JobKey;
use rankwire_socket::lookup::resolve_within;

use super::Given;
use super::addresses::is_service_address;

/// The range for a root whose port is not written. It is below Kubernetes' NodePorts and the kernel's ephemeral ports.
pub(super) const DERIVED_PORTS: RangeInclusive<u16> = 20000..=29999;
/// How many derived ports the root may choose from, and so how many a dialler tries.
const DERIVED_COUNT: usize = 4;
/// A job with no key waits this long to learn whether its root's name is another host's.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(500);

/// The address of a root that one of the ranks starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RootAddress {
    /// The host, and the port if one was written.
    pub target: Target,
    /// The written port alone, or a few of which the root takes the first that is free.
    pub ports: Vec<u16>,
    /// The setting that it came from.
    pub given: Given,
    /// The only family that a name may resolve to.
    pub family: Option<Family>,
    pub(super) starter: Starter,
}

/// Who starts a root.
#[derive(Clone, Copy, Debug)]
pub(super) enum Starter {
    RankZero,
    /// The first task on the first node of a Slurm step, which need not be rank 0. The numbers are
    /// this process's own.
    FirstTask {
        node: u32,
        task: u32,
        rank: u32,
    },
}

impl RootAddress {
    /// Whether this process, which joins as `rank`, is the one to start the root.
    pub fn is_started_by(&self, rank: u32) -> bool {
        match self.starter {
            Starter::RankZero => rank == 0,
            Starter::FirstTask { node, task, .. } => (node, task) == (0, 0),
        }
    }

    /// The rank of this process, if it is the one to start the root.
    pub(crate) fn starters_rank(&self) -> u32 {
        match self.starter {
            Starter::RankZero => 0,
            Starter::FirstTask { rank, .. } => rank,
        }
    }

    /// Whether the root is on this host, if the launcher tells.
    pub(crate) fn is_here(&self) -> Option<bool> {
        match self.starter {
            Starter::RankZero => None,
            Starter::FirstTask { node, .. } => Some(node == 0),
        }
    }

    /// Who starts the root, in words for a message.
    pub(crate) fn starter(&self) -> &'static str {
        match self.starter {
            Starter::RankZero => "rank 0",
            Starter::FirstTask { .. } => "the first node's first task",
        }
    }

    /// A line of evidence for any failure that involves this address.
    pub(crate) fn note(&self) -> String {
        format!("ranks meet at the root, which {} starts at {}", self.starter(), self.given)
    }

    /// The address, if it is a literal that belongs to this host, on one interface.
    pub(super) fn own_ip(&self) -> Option<IpAddr> {
        let ip = self.target.ip()?;
        let is_own = !ip.is_unspecified() && interfaces_with(ip) == 1 && !is_service_address(ip);
        is_own.then_some(ip)
    }
}

/// Whether `target` means this host wherever it is used.
pub(crate) fn is_loopback(target: &Target) -> bool {
    match &target.node {
        Node::Ip { ip, .. } => ip.to_canonical().is_loopback(),
        Node::Name(name) => ["localhost", "localhost.localdomain", "ip6-localhost"]
            .iter()
            .any(|known| name.trim_end_matches('.').eq_ignore_ascii_case(known)),
    }
}

pub(super) fn is_another_host(target: &Target) -> bool {
    resolve_within(target, RESOLVE_TIMEOUT)
        .is_ok_and(|ips| ips.into_iter().all(|ip| interfaces_with(ip) == 0))
}

/// How many of this host's interfaces have `ip`. Only an fe80:: address can count twice, once for each link.
fn interfaces_with(ip: IpAddr) -> usize {
    if ip.is_ipv6() && is_link_local(ip) {
        let interfaces = Host::read().map(|host| host.interfaces).unwrap_or_default();
        return interfaces.iter().flat_map(|i| &i.addresses).filter(|a| a.ip == ip).count();
    }
    usize::from(ip.is_loopback() || ip.is_unspecified() || route(ip).is_ok_and(|route| route.local))
}

/// Distinct ports that every rank works out alike, and that are not in `reserved` if that can be done.
///
/// The first depends on nothing secret, so ranks whose keys differ meet there, and are told so. The
/// others are for when another job or another user holds it, and only the job can foretell them.
pub(super) fn derive_ports(
    public: &JobKey,
    secret: &JobKey,
    reserved: &[u16],
    range: RangeInclusive<u16>,
) -> Vec<u16> {
    let len = range.len();
    let ports_from = |key: &JobKey| {
        let tag = u128::from_le_bytes(key.tag(format!("root port {reserved:?}").as_bytes()));
        let ports = range.clone().cycle().skip((tag % len as u128) as usize).take(len);
        ports.filter(|port| !reserved.contains(port))
    };
    let first = ports_from(public).next().unwrap_or(*range.start());
    // Ranks' own listeners keep off these ports, so a small range cannot spare many.
    let count = (len / 4).clamp(1, DERIVED_COUNT);
    let others = ports_from(secret).filter(|&port| port != first);
    std::iter::once(first).chain(others).take(count).collect()
}
