//! The part of a preflight that the first rank of each host does for its host.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rankwire_proto::survey::{Listener, Offer, Plan, Purpose, Reach, Standing, Usage};
use rankwire_proto::{Cause, Error, Result};
use serde::{Deserialize, Serialize};

use super::picks::{Pick, Picker};
use super::variables::Variables;
use super::{LIBRARIES, Options};
use crate::Group;
use crate::survey::choice::Chooser;
use crate::survey::probe::{Responder, time_allowed};
use crate::survey::{Library, UserValues, chooser, ports, routes};

/// On each address that is needed, this many of the kernel's ports are dialled by other hosts.
const OTHER_PORTS: usize = 6;
/// It fits a new socket's send buffer, and is more than a jumbo frame.
const MOST_PADDING: u32 = 12 << 10;
/// How long the search for captured ports may take. An idle host tries 28,000 in about 2 s.
const SEARCH_TIME: Duration = Duration::from_secs(5);

/// Variables and their values.
pub(super) type Exports = Vec<(String, String)>;

/// What a host tells the others about itself.
#[derive(Serialize, Deserialize)]
pub(super) struct Profile {
    /// In the order of [`LIBRARIES`].
    pub(super) usages: [Usage; LIBRARIES.len()],
    /// What is amiss, and would not stop a start.
    pub(super) findings: Vec<Error>,
    /// How many ports its search had no time for.
    pub(super) ports_left: usize,
    /// Where `NCCL_COMM_ID` puts NCCL's root, as this host resolves it.
    pub(super) root: Option<SocketAddr>,
}

/// Variables under which a library would pick only what works on one host.
#[derive(Serialize, Deserialize)]
pub(super) struct Mend {
    pub(super) exports: Exports,
    /// What must be the same on all hosts, as it would then be on this one.
    pub(super) shared: Vec<(String, String)>,
}

pub(super) struct Leader<'a> {
    group: &'a Group,
    chooser: Chooser,
    picker: Picker<'a>,
    /// The distinct variables of this host's ranks.
    variables: Vec<Variables>,
    /// In the order of [`LIBRARIES`].
    picks: [Pick; LIBRARIES.len()],
    ports_left: usize,
    responder: Option<Responder>,
}

impl<'a> Leader<'a> {
    pub(super) fn new(
        group: &'a Group,
        variables: Vec<Variables>,
        options: &Options,
    ) -> Result<Self> {
        let chooser = chooser(&UserValues::read(), group.settings(), own_address(group))?;
        let picker = Picker::new(group, options)?;
        let picks = LIBRARIES.map(|library| picker.pick(library, &variables));
        Ok(Self { group, chooser, picker, variables, picks, ports_left: 0, responder: None })
    }

    /// Tries the NodePorts that the kernel could hand out, on each address that is needed. With
    /// `thorough` it tries all the kernel's ports on the first.
    pub(super) fn search_ports(&mut self, thorough: bool) -> Result<()> {
        let Some(kernel) = ports::kernel_ports() else { return Ok(()) };
        let settings = self.group.settings();
        let deadline = Instant::now() + SEARCH_TIME.min(time_allowed(settings));
        let needed = self.needed();
        let mut searches = Vec::new();
        for listener in &needed {
            let search = ports::search(listener, kernel.node_ports(), deadline, settings.cancel())?;
            searches.push((listener.ip, search));
        }
        if thorough && let Some(first) = needed.first() {
            let search = ports::search(first, kernel.other_ports(), deadline, settings.cancel())?;
            searches.push((first.ip, search));
        }
        self.ports_left = searches.iter().map(|(_, search)| search.left).sum();
        for Pick { usage, .. } in &mut self.picks {
            let own = searches.iter().filter(|(ip, _)| usage.needs(*ip));
            let captured: Vec<_> = own.flat_map(|(_, search)| &search.captured).copied().collect();
            usage.captured = kernel.captured(&captured, self.ports_left > 0);
        }
        Ok(())
    }

    /// Listens wherever a library would, and on the interfaces that could stand in for those.
    pub(super) fn listen(&mut self, name: Option<&str>) -> Result<Offer> {
        let needed = self.needed();
        let mut listeners = needed.clone();
        let spares = self.chooser.to_try(own_address(self.group)).into_iter();
        let spares = spares.filter(|spare| needed.iter().all(|listener| listener.ip != spare.ip));
        listeners.extend(spares.map(|spare| Listener { purpose: Purpose::Spare, ..spare }));
        for listener in &mut listeners {
            let mtu = self.chooser.nics.host().interface_of(listener.ip).map_or(0, |nic| nic.mtu);
            listener.padding = mtu.min(MOST_PADDING) as u16;
        }
        let root = self.picks[0].root.filter(|_| self.group.host_index() == 0);
        let at_root =
            needed.iter().find(|listener| Some(listener.ip) == root.map(|root| root.ip()));
        if let Some((root, main)) = root.zip(at_root) {
            listeners.push(Listener {
                port: root.port(),
                purpose: Purpose::RootPort,
                ..main.clone()
            });
        }
        if self.group.host_count() > 1 {
            let ports = ports::kernel_ports().map(|kernel| kernel.spread(OTHER_PORTS));
            for port in ports.unwrap_or_default() {
                let on = |main: &Listener| Listener {
                    port,
                    purpose: Purpose::OtherPort,
                    ..main.clone()
                };
                listeners.extend(needed.iter().map(on));
            }
        }

        let name = name.unwrap_or(&self.chooser.host_name).to_owned();
        let (responder, offer) = Responder::start(name, listeners)?;
        self.responder = Some(responder);

        // Where our own root has that port, every host has just come through it.
        let ours = self.group.settings().written_root().and_then(|root| root.port);
        if let Some(root) = root.filter(|root| at_root.is_some() && Some(root.port()) != ours)
            && offer.listeners.iter().all(|listener| listener.purpose != Purpose::RootPort)
        {
            let summary = format!("NCCL's root cannot listen at {root}");
            let obstacle = Error::new(Cause::PortInUse, summary)
                .with_advice("give NCCL_COMM_ID a port that is free");
            self.picks[0].usage.obstacle.get_or_insert(obstacle);
        }
        Ok(offer)
    }

    pub(super) fn profile(&self, plan: &Plan, options: &Options) -> Profile {
        let (host, interfaces) = (self.group.host_index(), self.chooser.nics.host());
        let follows_routes = options.nccl && !routes::has_net_plugin(self.group.settings());
        let of_nccl = if follows_routes { &self.picks[0].listeners[..] } else { &[] };
        let detours = of_nccl.iter().filter_map(|own| routes::detour(plan, host, own, interfaces));
        Profile {
            usages: self.picks.each_ref().map(|pick| pick.usage.clone()),
            findings: detours.collect(),
            ports_left: self.ports_left,
            root: self.picks[0].root,
        }
    }

    /// Variables under which `library` would pick only what works on this host. They stay within the
    /// user's own value if they can. `root` is what `NCCL_COMM_ID` must become, if it must change.
    pub(super) fn mend(
        &self,
        library: Library,
        reach: &Reach,
        root: Option<SocketAddr>,
    ) -> Option<Mend> {
        let host = self.group.host_index();
        let narrowed = self.chooser.choose(library, reach, host).unwrap_or_default();
        let choices = [narrowed, self.chooser.choose_unasked(library, reach, host)];
        choices.into_iter().filter(|nics| !nics.is_empty()).find_map(|mut nics| {
            if library == Library::Gloo {
                // All hosts must name equally many.
                nics.truncate(1);
            }
            let mut exports: Exports =
                vec![(library.variable().into(), library.spell(&nics, &self.chooser.nics))];
            exports.extend(root.map(|root| ("NCCL_COMM_ID".into(), root.to_string())));
            let mut mended = self.variables.clone();
            for variables in &mut mended {
                for (name, value) in &exports {
                    variables.set(name, value);
                }
            }
            let usage = self.picker.pick(library, &mended).usage;
            usage.works(reach, host).then_some(Mend { exports, shared: usage.shared })
        })
    }

    /// The addresses that any library would listen on.
    fn needed(&self) -> Vec<Listener> {
        let mut needed: Vec<Listener> = Vec::new();
        for listener in self.picks.iter().flat_map(|pick| &pick.listeners) {
            if needed.iter().all(|earlier| earlier.ip != listener.ip) {
                needed.push(listener.clone());
            }
        }
        needed
    }
}

/// Where NCCL's root should move to, if it is not at an address that works and that all agree on.
pub(super) fn better_root(reach: &Reach, profiles: &[Profile]) -> Option<SocketAddr> {
    let root = profiles.iter().find_map(|profile| profile.root)?;
    let is_sound = profiles.iter().all(|profile| profile.root == Some(root))
        && matches!(reach.standing(0, root.ip()), Standing::Works(_));
    if is_sound { None } else { Some(SocketAddr::new(reach.address(0)?, root.port())) }
}

fn own_address(group: &Group) -> Option<IpAddr> {
    Some(group.party(group.rank()).ok()?.address?.ip())
}
