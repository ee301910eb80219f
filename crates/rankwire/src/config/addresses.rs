//! Which of this host's addresses a job uses.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rankwire_iface::{
    Candidate, Family, Host, Needs, Reason, Route, Selection, is_link_local, route,
};
use rankwire_proto::{Cause, Error, Result, error::Phase};
use rankwire_socket::lookup::resolve_within;
use rankwire_socket::{Cancel, os_error};

use super::{Setting, Settings};

/// Each advertised address may cost a dialler a socket.
const MAX_ADVERTISED: usize = 16;
/// How many of them may be fe80:: addresses, each of which costs a socket on every link.
const MAX_LINK_LOCAL: usize = 4;
/// A message lists this many interfaces, and counts the rest.
const INTERFACES_SHOWN: usize = 12;
/// Duplicate address detection takes up to 2 s by default.
const DAD_TIMEOUT: Duration = Duration::from_secs(3);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);

/// How other hosts reach this one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// What peers should dial, best first. Never empty, and loopback only if nothing else is allowed.
    pub advertised: Vec<IpAddr>,
    /// The one address to listen on, if one will do. `None` is all addresses.
    pub only: Option<IpAddr>,
    /// The interfaces that the setting asks for, best first. Traffic belongs on the first. Empty if
    /// the choice was automatic, and so is left to the routing table.
    pub named: Vec<Candidate>,
    /// Whether the address that reaches the root may be added to the named ones.
    may_fall_back: bool,
}

impl Addresses {
    /// Adds `source`, which is known to reach the root, as the last resort of a named interface.
    /// Strict `rp_filter` and a wrong route can leave the named address unreachable from one side.
    pub fn fall_back_on(&mut self, source: IpAddr) {
        let is_new = !self.advertised.contains(&source);
        if self.may_fall_back && is_new && !source.is_loopback() && !is_link_local(source) {
            self.advertised.push(source);
            self.only = None;
        }
    }
}

impl Settings {
    /// Judges every interface of this host, as for a job that has to reach `peer`.
    pub fn select(&self, peer: Option<IpAddr>) -> Result<(Host, Selection)> {
        self.select_by_route(peer.and_then(route_to))
    }

    /// The address of the [written root](Self::written_root) that a selection should reach.
    pub fn root_ip(&self) -> Result<Option<IpAddr>> {
        let Some(root) = self.written_root() else { return Ok(None) };
        let unresolved =
            |why| Error::new(Cause::NameUnresolved, format!("{root} has no address: {why}"));
        let ips =
            resolve_within(root, RESOLVE_TIMEOUT).map_err(|error| unresolved(error.to_string()))?;
        let routed = ips.iter().find(|&&ip| route(ip).is_ok());
        routed
            .or(ips.first())
            .map(|&ip| Some(ip))
            .ok_or_else(|| unresolved("none is listed".into()))
    }

    /// What this host listens on and advertises. `root` is the root's addresses, or empty if they are
    /// not known. It fails with `no-interface` if the settings select nothing.
    pub fn addresses(&self, root: &[SocketAddr]) -> Result<Addresses> {
        let (peers, routes) = routes_to(root);
        let mut addresses = match (&peers[..], &routes[..]) {
            // The usual case needs no look at the interfaces.
            (&[_], &[Route { source: Some(source), local, .. }])
                if self.values.selector.is_automatic()
                    && self.allows(source)
                    && !source.is_loopback()
                    && !(local && is_service_address(source)) =>
            {
                Addresses {
                    advertised: vec![source],
                    only: Some(source),
                    named: Vec::new(),
                    may_fall_back: false,
                }
            }
            _ => self.selected_addresses(&peers, &routes)?,
        };
        if !self.values.advertise.is_empty() {
            addresses = Addresses {
                advertised: self.advertised()?,
                only: None,
                may_fall_back: false,
                ..addresses
            };
        }
        if let Some(source) =
            routes.first().and_then(|route| route.source).filter(|&ip| self.allows(ip))
        {
            addresses.fall_back_on(source);
        }
        Ok(addresses)
    }

    /// What a host advertises once it has `reached` the root from `source`, if no setting chooses.
    /// `written` is the root's literal addresses, and is empty if the root has a name.
    pub(crate) fn addresses_after_dial(
        &self,
        source: IpAddr,
        reached: SocketAddr,
        written: &[SocketAddr],
    ) -> Result<Vec<IpAddr>> {
        let is_routable = !source.is_loopback() && !is_link_local(source);
        let is_root_here = source == reached.ip();
        let has_one_ip = !written.is_empty() && written.iter().all(|it| it.ip() == written[0].ip());
        // Every host reaches that one address, so the network that leads to it serves them all.
        if has_one_ip && is_routable && !(is_root_here && is_service_address(source)) {
            return Ok(vec![source]);
        }
        // Other hosts may have reached the root over other networks, or in the other family.
        let root = if has_one_ip || written.is_empty() { &[reached] } else { written };
        let (peers, routes) = routes_to(root);
        let mut advertised = Vec::new();
        // A connection within this host has shown nothing about its source address.
        if is_routable && !is_root_here {
            advertised.push(source);
        }
        extend_distinct(&mut advertised, self.selected_addresses(&peers, &routes)?.advertised);
        advertised.truncate(MAX_ADVERTISED);
        Ok(advertised)
    }

    /// The `no-interface` error for a selection that is empty.
    pub fn no_interface(&self, host: &Host, selection: &Selection) -> Error {
        let given = self.given(Setting::Interfaces);
        let faults: Vec<_> = selection.skipped.iter().filter(|s| s.reason.is_fault()).collect();
        let why = match faults.len() {
            0 if self.values.selector.names_interfaces() => {
                "what it names is absent from this host".to_owned()
            }
            0 => "it excludes every interface".to_owned(),
            _ => list(faults.iter().map(|fault| format!("{} {}", fault.name, fault.reason))),
        };
        let summary = match given {
            Some(given) => format!("{given} selects no usable interface: {why}"),
            None => format!("this host has no usable interface: {why}"),
        };
        let mut error = with_interfaces(Error::new(Cause::NoInterface, summary), host);
        if let Some(family) = self.given(Setting::Family) {
            error = error.with_note(format!("{family} rules out the other address family"));
        }
        match given {
            Some(given) => error.with_advice(format!(
                "name one of those, or unset {} to use whichever reaches the root",
                given.name()
            )),
            None => error,
        }
    }

    fn select_by_route(&self, route: Option<Route>) -> Result<(Host, Selection)> {
        let host = self
            .values
            .selector
            .read_host()
            .map_err(|e| os_error("list this host's interfaces", e))?;
        let selection = self.values.selector.select(&host, &Needs { family: self.family(), route });
        Ok((host, selection))
    }

    /// Selects again while the only addresses are tentative, since a container can start before
    /// its IPv6 address has passed duplicate address detection.
    fn select_once_ready(&self, route: Option<Route>) -> Result<(Host, Selection)> {
        let start = Instant::now();
        loop {
            let (host, selection) = self.select_by_route(route)?;
            let is_early = selection.selected.iter().all(|c| c.address.is_loopback())
                && selection.skipped.iter().any(|skipped| skipped.reason == Reason::Tentative);
            if !is_early || start.elapsed() >= DAD_TIMEOUT {
                return Ok((host, selection));
            }
            self.cancel().map_or(Ok(()), Cancel::check)?;
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn selected_addresses(&self, peers: &[IpAddr], routes: &[Route]) -> Result<Addresses> {
        let (host, selection) = self.select_once_ready(routes.first().copied())?;
        let Some(best) = selection.selected.first() else {
            return Err(self.no_interface(&host, &selection));
        };
        let is_root_elsewhere = !routes.is_empty() && routes.iter().all(|route| !route.local);
        if let Some(given) = self.given(Setting::Interfaces).or(self.given(Setting::Family))
            && best.address.is_loopback()
            && is_root_elsewhere
        {
            let summary = format!(
                "{given} selects only loopback, and the root, {}, is on another host",
                peers[0]
            );
            return Err(with_interfaces(Error::new(Cause::NoInterface, summary), &host));
        }

        let mut advertised = Vec::new();
        if !peers.is_empty() && peers.iter().all(|&peer| is_fe80(peer)) {
            // A job that meets at a link-local address may have no other addresses that work.
            let selected = selection.selected.iter().filter_map(|c| host.interface(c.index));
            let usable = selected.flat_map(|i| &i.addresses).filter(|a| !a.tentative).map(|a| a.ip);
            let own = usable.filter(|&ip| is_fe80(ip) && self.allows(ip));
            extend_distinct(&mut advertised, own.take(MAX_LINK_LOCAL));
        }
        let shortlist = self.values.selector.shortlist(&host, &selection, MAX_ADVERTISED);
        extend_distinct(&mut advertised, shortlist);
        advertised.truncate(MAX_ADVERTISED);
        if advertised.is_empty() {
            advertised.push(best.address);
        }

        let mut named = selection.selected;
        named.retain(|c| self.values.selector.names_interfaces() && !c.address.is_loopback());
        let may_fall_back = !named.is_empty() && !self.values.selector.excludes_interfaces();
        let only = match advertised[..] {
            [ip] if !is_fe80(ip) => Some(ip),
            _ => None,
        };
        Ok(Addresses { advertised, only, named, may_fall_back })
    }

    fn advertised(&self) -> Result<Vec<IpAddr>> {
        let mut advertised = Vec::new();
        for target in &self.values.advertise {
            let (mut ips, why) = match resolve_within(target, RESOLVE_TIMEOUT) {
                Ok(ips) => (ips, "only to loopback".to_owned()),
                Err(error) => (Vec::new(), error.to_string()),
            };
            ips.retain(|ip| !ip.is_loopback());
            if ips.is_empty() {
                let given = self.given(Setting::Advertise).map(ToString::to_string);
                let summary = format!("{} has no address to advertise", given.unwrap_or_default());
                return Err(Error::new(Cause::NameUnresolved, summary)
                    .with_phase(Phase::Setup)
                    .with_note(format!("resolving {target}: {why}")));
            }
            extend_distinct(&mut advertised, ips);
        }
        advertised.truncate(MAX_ADVERTISED);
        Ok(advertised)
    }

    fn allows(&self, ip: IpAddr) -> bool {
        self.family().is_none_or(|family| family == Family::of(ip))
    }
}

/// Whether this host holds `ip` only on an interface that is down. That is how kube-proxy puts a
/// service's address on every node, so the address is local and yet names no host.
pub(super) fn is_service_address(ip: IpAddr) -> bool {
    Host::read().is_ok_and(|host| host.interface_of(ip).is_some_and(|interface| !interface.up))
}

/// The distinct addresses of `root`, and the routes to them with the likeliest first.
fn routes_to(root: &[SocketAddr]) -> (Vec<IpAddr>, Vec<Route>) {
    let mut peers = Vec::new();
    extend_distinct(&mut peers, root.iter().map(|address| address.ip().to_canonical()));
    // Among a root's several candidates, one that we hold too is likely a container bridge's.
    let mut routes: Vec<Route> = peers.iter().copied().filter_map(route_to).collect();
    routes.sort_by_key(|route| (route.local, route.gateway.is_some()));
    (peers, routes)
}

/// Gives no route to an fe80:: address: every link has one, so the kernel's choice means nothing.
fn route_to(peer: IpAddr) -> Option<Route> {
    if is_fe80(peer) { None } else { route(peer).ok() }
}

fn is_fe80(ip: IpAddr) -> bool {
    ip.is_ipv6() && is_link_local(ip)
}

fn extend_distinct(list: &mut Vec<IpAddr>, more: impl IntoIterator<Item = IpAddr>) {
    for ip in more {
        if !list.contains(&ip) {
            list.push(ip);
        }
    }
}

/// Adds a note that lists the host's interfaces, with the usable ones first.
fn with_interfaces(error: Error, host: &Host) -> Error {
    let mut interfaces: Vec<_> = host.interfaces.iter().collect();
    interfaces.sort_by_key(|i| (!i.carrier, i.addresses.iter().all(|a| is_link_local(a.ip))));
    let name = nix::unistd::gethostname().unwrap_or_default();
    let has = list(interfaces.iter().map(ToString::to_string));
    error.with_phase(Phase::Setup).with_note(format!("{} has {has}", name.to_string_lossy()))
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(INTERFACES_SHOWN).filter(|&more| more > 0);
    let items = items.take(INTERFACES_SHOWN).chain(more.map(|more| format!("and {more} more")));
    items.collect::<Vec<_>>().join(", ")
}
