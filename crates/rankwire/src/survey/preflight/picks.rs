//! What NCCL and Gloo would pick on this host with no help. These are their rules, and not ours.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{fmt, fs, io};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use rankwire_iface::{Address, Family, Node, Selector, Target, interface_index};
use rankwire_proto::survey::{Listener, Purpose, Usage};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::lookup::resolve_within;
use rankwire_socket::{os_error, sparing_stdio};

use super::transport::Transport;
use super::variables::Variables;
use super::{IDLE_PATIENCE, Options};
use crate::Group;
use crate::config::Setting;
use crate::survey::Library;
use crate::survey::library::{NCCL_MAX_IFS, nccl_takes};
use crate::survey::probe::time_allowed;

/// Past the 5 s after which the resolver tries its next server.
const NAME_PATIENCE: Duration = Duration::from_secs(7);

/// What a library would do on this host.
#[derive(Default)]
pub(super) struct Pick {
    pub(super) usage: Usage,
    /// One for each address of `usage`.
    pub(super) listeners: Vec<Listener>,
    /// Where `NCCL_COMM_ID` puts NCCL's root, as this host resolves it.
    pub(super) root: Option<SocketAddr>,
}

/// This host, as the libraries see it.
pub(super) struct Picker<'a> {
    /// In the order of `getifaddrs`, in which both libraries take the first match.
    entries: Vec<Entry>,
    group: &'a Group,
    options: Options,
}

/// One address of one interface.
struct Entry {
    listener: Listener,
    is_running: bool,
}

impl<'a> Picker<'a> {
    pub(super) fn new(group: &'a Group, options: &Options) -> Result<Self> {
        let entries = sparing_stdio(|| getifaddrs().map_err(io::Error::from))
            .map_err(|error| os_error("list this host's interfaces", error))?;
        let entries = entries.filter_map(Entry::new).collect();
        Ok(Self { entries, group, options: options.clone() })
    }

    /// What `library`, which is NCCL or Gloo, would do for ranks that have these `variables`.
    pub(super) fn pick(&self, library: Library, variables: &[Variables]) -> Pick {
        let mut pick = Pick::default();
        for variables in variables {
            let picked = match library {
                Library::Nccl => self.for_nccl(variables, &mut pick),
                _ => self.for_gloo(variables, &mut pick),
            };
            if let Err(obstacle) = picked {
                pick.usage.obstacle.get_or_insert(obstacle);
            }
        }
        pick
    }

    fn for_nccl(&self, variables: &Variables, pick: &mut Pick) -> Result<()> {
        let value = variables.interfaces(Library::Nccl.variable());
        let has_env_plugin =
            variables.get("NCCL_ENV_PLUGIN").is_some_and(|p| p.contains("rankwire"));
        pick.usage.basis = match value {
            _ if has_env_plugin => "by rankwire's env plugin".into(),
            Some(value) => format!("by NCCL_SOCKET_IFNAME=\"{value}\""),
            None => "by its own choice".into(),
        };
        let family = match variables.get("NCCL_SOCKET_FAMILY") {
            Some("AF_INET") => Some(Family::V4),
            Some("AF_INET6") => Some(Family::V6),
            _ => None,
        };
        let near_root = match variables.get("NCCL_COMM_ID") {
            Some(id) => Some(self.near_root(id, pick)?),
            None => None,
        };
        let named = |list: &str| self.nccl_named(list, family);
        let chosen = match value {
            _ if has_env_plugin => self.plugins_choice(pick.root, family)?,
            Some(value) => named(value),
            None => {
                let rest = ["^docker,lo,virbr", "docker", "lo", "virbr"].map(named);
                let mut in_turn = [named("ib"), Vec::from_iter(near_root)].into_iter().chain(rest);
                in_turn.find(|found| !found.is_empty()).unwrap_or_default()
            }
        };
        let Some(&first) = chosen.first() else {
            let summary = format!("no running interface is selected, among {}", self.names());
            return Err(Error::new(Cause::NoInterface, summary));
        };
        pick.add(near_root.unwrap_or(first));

        let transport = Transport::of(variables)?;
        pick.share("NCCL's transport", &transport);
        let for_data = match &transport {
            Transport::Socket | Transport::Plugin => chosen,
            Transport::Rankwire => self.plugins_choice(pick.root, family)?,
            // RDMA uses a socket only to set each connection up.
            Transport::Rdma => vec![first],
            Transport::Named(_) => Vec::new(),
        };
        if !matches!(transport, Transport::Socket | Transport::Rankwire) {
            pick.usage.basis += &format!(" (its data goes by {transport}, which is not tried)");
        }
        for listener in for_data {
            pick.add(listener);
        }
        Ok(())
    }

    /// The first running address of each interface that `list` selects.
    fn nccl_named(&self, list: &str, family: Option<Family>) -> Vec<&Listener> {
        let mut found: Vec<&Listener> = Vec::new();
        for Entry { listener, is_running } in &self.entries {
            let Listener { interface, ip, .. } = listener;
            let is_usable = *is_running
                && family.is_none_or(|family| family == Family::of(*ip))
                && !(ip.is_ipv6() && ip.is_loopback());
            let is_new = found.iter().all(|earlier| earlier.interface != *interface);
            if is_usable && is_new && nccl_takes(list, interface) {
                found.push(listener);
            }
        }
        found.truncate(NCCL_MAX_IFS);
        found
    }

    /// With `NCCL_COMM_ID`, the bootstrap takes the first address on that address's subnet,
    /// whatever `NCCL_SOCKET_IFNAME` says. Rank 0 also listens at that very address.
    fn near_root(&self, id: &str, pick: &mut Pick) -> Result<&Listener> {
        pick.usage.basis += &format!(" and NCCL_COMM_ID=\"{id}\"");
        let (root, zone) = self.resolve_root(id)?;
        pick.root = Some(root);
        pick.share("NCCL_COMM_ID's address", &root);
        let on_subnet =
            |listener: &&Listener| listener.zone == zone && is_on_subnet(listener, root.ip());
        let near = self.listeners().find(on_subnet).ok_or_else(|| {
            let summary = format!("no interface is on the subnet of NCCL_COMM_ID's {}", root.ip());
            Error::new(Cause::NoInterface, summary)
        })?;
        if self.group.host_index() == 0 {
            pick.add(&self.holding(root.ip()).ok_or_else(|| {
                let summary = format!("NCCL_COMM_ID's {} is not an address of rank 0's", root.ip());
                Error::new(Cause::BadSetting, summary)
            })?);
        }
        Ok(near)
    }

    /// The address and its zone. NCCL reads `HOST:PORT` and `[ADDRESS%LINK]:PORT`, and nothing else.
    fn resolve_root(&self, id: &str) -> Result<(SocketAddr, u32)> {
        let (host, port) = match id.strip_prefix('[') {
            Some(rest) => rest.split_once("]:"),
            None => id.split_once(':').or(Some((id, "65535"))),
        }
        .unwrap_or_default();
        let Some(port) = port.parse().ok().filter(|_| !host.is_empty()) else {
            return Err(Error::new(Cause::BadSetting, "NCCL cannot read NCCL_COMM_ID")
                .with_advice("write HOST:PORT or [ADDRESS]:PORT, or unset it"));
        };
        let (host, link) = host.split_once('%').unwrap_or((host, ""));
        let ip = match host.parse() {
            Ok(ip) => Some(ip),
            Err(_) => self.resolve(Library::Nccl, host)?.first().copied(),
        };
        let ip = ip.ok_or_else(|| {
            Error::new(Cause::NameUnresolved, format!("NCCL_COMM_ID's {host} has no address"))
        })?;
        Ok((SocketAddr::new(ip, port), interface_index(link).unwrap_or(0)))
    }

    /// The interfaces that rankwire's plugins choose, best first.
    fn plugins_choice(
        &self,
        root: Option<SocketAddr>,
        family: Option<Family>,
    ) -> Result<Vec<&Listener>> {
        let by_launcher = || {
            let root = self.group.settings().meeting(self.group.size()).ok()?.root?;
            resolve_within(&root.target, self.name_patience(Library::Nccl)).ok()?.first().copied()
        };
        let (host, selection) =
            self.group.settings().select(root.map(|root| root.ip()).or_else(by_launcher))?;
        let given = self.group.settings().given(Setting::Interfaces);
        let selector = given.and_then(|given| given.value().parse::<Selector>().ok());
        let nics = selection.like_the_best(&host, selector.is_some_and(|s| s.names_interfaces()));
        Ok(nics.iter().flat_map(|nic| self.nccl_named(&format!("={}", nic.name), family)).collect())
    }

    fn for_gloo(&self, variables: &Variables, pick: &mut Pick) -> Result<()> {
        let chosen = match variables.interfaces(Library::Gloo.variable()) {
            Some(value) => {
                pick.usage.basis = format!("by GLOO_SOCKET_IFNAME=\"{value}\"");
                let named = |name| {
                    self.listeners().find(|l| l.interface == name).cloned().ok_or_else(|| {
                        let summary = format!("\"{name}\" is none of {}", self.names());
                        Error::new(Cause::NoInterface, summary)
                    })
                };
                value.split_terminator(',').map(named).collect::<Result<_>>()?
            }
            None => Vec::from_iter(self.by_own_name(&mut pick.usage.basis)?),
        };
        // Gloo pairs each rank's n-th interface with the others', and cannot mix families.
        let families: Vec<_> = chosen.iter().map(|nic| Family::of(nic.ip).to_string()).collect();
        pick.share("the list of Gloo's address families", &families.join(","));
        for listener in &chosen {
            pick.add(listener);
        }
        Ok(())
    }

    /// The first address of the host's name that is its own, or else loopback.
    fn by_own_name(&self, basis: &mut String) -> Result<Option<Listener>> {
        let loopback = self.holding(Ipv4Addr::LOCALHOST.into());
        if self.group.host_count() == 1 {
            *basis = "or any other address of this one host".into();
            return Ok(loopback);
        }
        *basis = "by each host's own name".into();
        let name = nix::unistd::gethostname().unwrap_or_default();
        let addresses = self.resolve(Library::Gloo, &name.to_string_lossy())?;
        let own = addresses.into_iter().find_map(|ip| self.holding(ip));
        if own.is_none() {
            *basis = "as the host's name gives none of its addresses".into();
        }
        Ok(own.or(loopback))
    }

    /// The addresses that `library` would find for `name`. It fails only if that cannot be told.
    fn resolve(&self, library: Library, name: &str) -> Result<Vec<IpAddr>> {
        let unknown = |why: String| Error::new(Cause::NameUnresolved, why);
        if !self.options.nccl && !self.options.gloo {
            // A check of rankwire alone sends no packet to a name server, as rankwire sends none.
            let found = in_hosts_file(name);
            let why = format!("{name} is not in /etc/hosts, and no name server was asked");
            let advice = format!("check with --for {}", library.to_string().to_lowercase());
            return if found.is_empty() {
                Err(unknown(why).with_advice(advice))
            } else {
                Ok(found)
            };
        }
        let patience = self.name_patience(library);
        match resolve_within(&Target { node: Node::Name(name.into()), port: None }, patience) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                let why = format!("no answer about {name} came in {patience:.1?}");
                Err(unknown(why).with_likely("a name server is down"))
            }
            addresses => Ok(addresses.unwrap_or_default()),
        }
    }

    fn name_patience(&self, library: Library) -> Duration {
        let patience = if self.options.needs(library) { NAME_PATIENCE } else { IDLE_PATIENCE };
        patience.min(time_allowed(self.group.settings()) / 2)
    }

    fn holding(&self, ip: IpAddr) -> Option<Listener> {
        let holds = |l: &&Listener| l.ip == ip || (l.ip.is_loopback() && is_on_subnet(l, ip));
        Some(Listener { ip, ..self.listeners().find(holds)?.clone() })
    }

    fn listeners(&self) -> impl Iterator<Item = &Listener> {
        self.entries.iter().map(|entry| &entry.listener)
    }

    /// The interfaces that have an address, for a message.
    fn names(&self) -> String {
        let mut names: Vec<_> = self.listeners().map(|listener| &*listener.interface).collect();
        names.sort_unstable();
        names.dedup();
        names.truncate(NCCL_MAX_IFS);
        names.join(", ")
    }
}

impl Pick {
    fn add(&mut self, listener: &Listener) {
        if !self.usage.needs(listener.ip) {
            self.usage.addresses.push((listener.interface.clone(), listener.ip));
            self.listeners.push(listener.clone());
        }
    }

    fn share(&mut self, name: &str, value: &dyn fmt::Display) {
        let entry = (name.to_owned(), value.to_string());
        if !self.usage.shared.contains(&entry) {
            self.usage.shared.push(entry);
        }
    }
}

impl Entry {
    fn new(entry: InterfaceAddress) -> Option<Self> {
        let parts = |address: SockaddrStorage| match address.as_sockaddr_in6() {
            Some(v6) => Some((IpAddr::V6(v6.ip()), v6.scope_id())),
            None => Some((IpAddr::V4(address.as_sockaddr_in()?.ip()), 0)),
        };
        let (ip, zone) = parts(entry.address?)?;
        let prefix_len = match parts(entry.netmask?)?.0 {
            IpAddr::V4(mask) => mask.to_bits().count_ones() as u8,
            IpAddr::V6(mask) => mask.to_bits().count_ones() as u8,
        };
        let (interface, purpose) = (entry.interface_name, Purpose::Needed);
        Some(Self {
            listener: Listener { interface, ip, prefix_len, zone, port: 0, padding: 0, purpose },
            is_running: entry.flags.contains(InterfaceFlags::IFF_RUNNING),
        })
    }
}

fn is_on_subnet(listener: &Listener, ip: IpAddr) -> bool {
    Address::new(listener.ip, listener.prefix_len).shares_subnet(ip)
}

fn in_hosts_file(name: &str) -> Vec<IpAddr> {
    let text = sparing_stdio(|| fs::read_to_string("/etc/hosts")).unwrap_or_default();
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let ip = words.next()?.parse().ok()?;
        words.any(|word| word.eq_ignore_ascii_case(name)).then_some(ip)
    };
    text.lines().filter_map(address).collect()
}
