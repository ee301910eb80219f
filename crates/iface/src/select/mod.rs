//! The selector: a pure function from a value and a snapshot of a host to ranked candidates.

mod role;
mod selection;
mod shortlist;
mod syntax;

use std::io;
use std::net::IpAddr;
use std::str::FromStr;

use self::role::Role;
pub(crate) use self::role::Roles;
pub use self::selection::{Candidate, Reason, Selection, Skipped};
use self::syntax::Term;
use crate::{Address, Family, Host, Interface, ParseError, Route, is_link_local};

/// Which interfaces may be used, in the syntax of `NCCL_SOCKET_IFNAME`. The default, like an empty
/// value, is the automatic choice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    terms: Vec<Term>,
}

/// What a selection is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The only family allowed.
    pub family: Option<Family>,
    /// The route to a peer that must be reached, such as the root.
    pub route: Option<Route>,
}

/// How far an address carries. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Network,
    Link,
    Containers,
    Loopback,
}

/// A candidate's place in the order. Earlier fields matter more, and less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    scope: Scope,
    /// It matches only as a prefix, as eth10 does for `eth1`, beside an interface of that very name.
    is_prefix_match_only: bool,
    off_route: bool,
    off_subnet: bool,
    term: usize,
    role: Role,
    index: u32,
}

impl FromStr for Selector {
    type Err = ParseError;

    fn from_str(value: &str) -> Result<Self, ParseError> {
        syntax::parse(value).map(|terms| Self { terms })
    }
}

impl Selector {
    /// Whether the value is empty.
    pub fn is_automatic(&self) -> bool {
        self.terms.is_empty()
    }

    /// Whether the value asks for some interfaces, and does not only rule some out.
    pub fn names_interfaces(&self) -> bool {
        self.terms.iter().any(|term| !term.excludes)
    }

    /// Whether the value rules some interfaces out.
    pub fn excludes_interfaces(&self) -> bool {
        self.terms.iter().any(|term| term.excludes)
    }

    /// A snapshot of this host with all that this value needs: sysfs is read only if some name in
    /// it could be an RDMA device's.
    pub fn read_host(&self) -> io::Result<Host> {
        let mut host = Host::read()?;
        let unknown =
            |term: &Term| !host.interfaces.iter().any(|interface| term.matches(interface));
        if self.terms.iter().any(|term| term.is_name() && unknown(term)) {
            host.read_rdma_devices();
        }
        Ok(host)
    }

    /// Ranks the interfaces of `host` that can be used, and says why the others cannot.
    pub fn select(&self, host: &Host, needs: &Needs) -> Selection {
        let ranker = Ranker {
            selector: self,
            named: self.names_interfaces(),
            has_exact_match: (self.terms.iter())
                .map(|term| host.interfaces.iter().any(|interface| term.is_full_name_of(interface)))
                .collect(),
            roles: Roles::of(host),
            family: needs.family,
            // A route to this host itself says nothing about interfaces, but its address does.
            route: needs.route.filter(|route| !route.local),
            peer: needs.route.map(|route| route.destination).filter(|peer| !peer.is_loopback()),
        };
        let verdicts: Vec<_> = host.interfaces.iter().map(|i| ranker.interface(i)).collect();
        let best = verdicts.iter().flatten().map(|(key, _)| key.scope).min();

        let (mut ranked, mut skipped) = (Vec::new(), Vec::new());
        for (interface, verdict) in host.interfaces.iter().zip(verdicts) {
            let verdict = verdict.and_then(|(key, candidate)| match (key.scope, best) {
                _ if ranker.named => Ok((key, candidate)),
                (Scope::Containers, Some(Scope::Network)) => Err(Reason::Container),
                (Scope::Loopback, Some(best)) if best < Scope::Loopback => Err(Reason::Loopback),
                _ => Ok((key, candidate)),
            });
            match verdict {
                Ok(candidate) => ranked.push(candidate),
                Err(reason) => skipped.push(Skipped { name: interface.name.clone(), reason }),
            }
        }
        ranked.sort_unstable_by_key(|(key, _)| *key);
        Selection {
            selected: ranked.into_iter().map(|(_, candidate)| candidate).collect(),
            skipped,
        }
    }
}

/// Ranks the interfaces of one host, each on its own.
struct Ranker<'a> {
    selector: &'a Selector,
    named: bool,
    /// For each term, whether some interface has just that name.
    has_exact_match: Vec<bool>,
    roles: Roles,
    family: Option<Family>,
    route: Option<Route>,
    peer: Option<IpAddr>,
}

impl Ranker<'_> {
    fn interface(&self, interface: &Interface) -> Result<(SortKey, Candidate), Reason> {
        let mut addresses = self.usable_addresses(interface)?;
        let on_route = self.route.filter(|route| route.interface == interface.index);
        let source = on_route.and_then(|route| route.source);
        let on_subnet = |a: &Address| {
            self.peer.is_some_and(|peer| !is_link_local(peer) && a.shares_subnet(peer))
        };
        addresses.sort_by_key(|a| {
            let other_family = self.peer.is_some_and(|peer| Family::of(peer) != Family::of(a.ip));
            let exact = Some(a.ip) == source || Some(a.ip) == self.peer;
            (!exact, scope_of(a.ip), !on_subnet(a), other_family, a.ip.is_ipv6(), a.fleeting)
        });
        let best = addresses[0];
        let alternate = addresses.iter().map(|a| a.ip).find(|ip| ip.is_ipv4() != best.ip.is_ipv4());

        let role = self.roles.role(interface);
        let leads_to_peer = on_route.is_some() || Some(best.ip) == self.peer;
        let scope = match scope_of(best.ip) {
            // Whatever it looks like, it is known to carry as far as it has to.
            _ if leads_to_peer => Scope::Network,
            scope if role == Role::Container => scope.max(Scope::Containers),
            scope => scope,
        };
        let (is_prefix_match_only, term) = (self.selector.terms.iter().enumerate())
            .filter(|(_, term)| !term.excludes && covers(term, interface, best))
            .map(|(at, term)| (self.has_exact_match[at] && !term.is_full_name_of(interface), at))
            .min()
            .unwrap_or_default();
        let key = SortKey {
            scope,
            is_prefix_match_only,
            off_route: !leads_to_peer,
            off_subnet: !on_subnet(best),
            term,
            role,
            index: interface.index,
        };
        let name = interface.name.clone();
        Ok((key, Candidate { name, index: interface.index, address: best.ip, alternate }))
    }

    /// At least one address, or the first test that leaves none.
    fn usable_addresses<'i>(&self, interface: &'i Interface) -> Result<Vec<&'i Address>, Reason> {
        let wanted = || self.selector.terms.iter().filter(|term| !term.excludes);
        let unwanted = || self.selector.terms.iter().filter(|term| term.excludes);
        if let Some(term) = unwanted().find(|term| term.matches(interface)) {
            return Err(Reason::Excluded(term.text.clone()));
        }
        let mut addresses: Vec<_> = interface.addresses.iter().collect();
        if self.named && !wanted().any(|term| term.matches(interface)) {
            keep(&mut addresses, |a| wanted().any(|term| term.matches_address(a)))
                .ok_or(Reason::NotNamed)?;
        }
        for term in
            unwanted().filter(|term| interface.addresses.iter().any(|a| term.matches_address(a)))
        {
            // The fe80:: address that every link has is no reason to keep an excluded network.
            keep(&mut addresses, |a| !term.matches_address(a) && scope_of(a.ip) == Scope::Network)
                .ok_or_else(|| Reason::Excluded(term.text.clone()))?;
        }
        if !interface.up {
            return Err(Reason::Down);
        }
        if !interface.carrier {
            return Err(Reason::NoCarrier);
        }
        if addresses.is_empty() {
            return Err(Reason::NoAddress);
        }
        if let Some(family) = self.family {
            keep(&mut addresses, |a| Family::of(a.ip) == family)
                .ok_or(Reason::NoAddressOf(family))?;
        }
        keep(&mut addresses, |a| !a.tentative).ok_or(Reason::Tentative)?;
        Ok(addresses)
    }
}

/// Keeps the addresses that pass `test`. `None` if none does.
fn keep(addresses: &mut Vec<&Address>, test: impl Fn(&Address) -> bool) -> Option<()> {
    addresses.retain(|address| test(address));
    (!addresses.is_empty()).then_some(())
}

fn covers(term: &Term, interface: &Interface, address: &Address) -> bool {
    term.matches(interface) || term.matches_address(address)
}

fn scope_of(ip: IpAddr) -> Scope {
    match ip {
        _ if ip.is_loopback() => Scope::Loopback,
        _ if is_link_local(ip) => Scope::Link,
        _ => Scope::Network,
    }
}
