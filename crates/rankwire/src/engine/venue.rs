//! Where one join meets, and how its ranks listen and dial.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

use rankwire_iface::Node;
use rankwire_proto::error::Phase;
use rankwire_proto::group::{Contact, PeerId};
use rankwire_proto::{Cause, Error, JobKey, Result, SocketType};
use rankwire_socket::{
    ANY_ID, Bind, Connection, Credentials, DialOptions, ListenOptions, Listener, Port, Target,
};

use crate::config::{Addresses, Admission, Meeting, RootAddress, Setting, is_loopback, unix_name};
use crate::{Settings, UniqueId};

pub(super) const MEANS_THIS_HOST: &str =
    "the root's address means this host, so ranks on other hosts need its real one";

pub(super) struct Venue {
    pub settings: Settings,
    pub root: RootPlace,
    pub credentials: Credentials,
    /// What to tell the user if ranks are missing.
    pub advice: Option<String>,
    key: JobKey,
    /// `None` if the join has a unique id.
    meeting: Option<Meeting>,
    /// Worked out up front only where a setting can make it fail or differ between ranks.
    addresses: Option<Addresses>,
    /// Known only to a host's leader, once it has dialled the root.
    root_reached_at: OnceLock<IpAddr>,
}

pub(super) enum RootPlace {
    /// Every rank is on this host, so the first needs no root.
    Nowhere,
    /// The root of a unique id, which is running already.
    Running(Vec<SocketAddr>),
    /// One of the ranks starts it there.
    Fixed(Box<RootAddress>),
}

impl Venue {
    pub(super) fn new(settings: Settings, id: Option<&UniqueId>, nranks: u32) -> Result<Self> {
        let (key, root, meeting) = match id.map(UniqueId::endpoint).transpose()?.flatten() {
            Some(endpoint) => (endpoint.key, RootPlace::Running(endpoint.addresses), None),
            None => {
                let mut meeting = settings.meeting(nranks)?;
                let root = match meeting.root.take() {
                    Some(root) => RootPlace::Fixed(root.into()),
                    None => RootPlace::Nowhere,
                };
                (meeting.key.clone(), root, Some(meeting))
            }
        };
        let advice = meeting.as_ref().and_then(|meeting| meeting.advice.clone());
        let has_root = !matches!(root, RootPlace::Nowhere);
        let credentials = settings.meeting_credentials(key.clone(), has_root)?;
        let chosen = [Setting::Interfaces, Setting::Advertise, Setting::Family];
        let is_chosen = chosen.into_iter().any(|setting| settings.given(setting).is_some());
        let mut addresses = is_chosen.then(|| settings.addresses(&root.addresses())).transpose()?;
        if let Some(addresses) = &mut addresses
            && root.is_name()
            && !addresses.named.is_empty()
        {
            // Which address reaches the root is not known yet, and it may be needed as a last resort.
            addresses.only = None;
        }
        let root_reached_at = OnceLock::new();
        Ok(Self { settings, root, credentials, advice, key, meeting, addresses, root_reached_at })
    }

    /// The Unix name that the ranks of this host race for.
    pub(super) fn host_name(&self, counter: u32) -> Vec<u8> {
        let label = self.meeting.as_ref().map_or("", |meeting| &meeting.label);
        unix_name(&self.key, &format!("host {counter} {label}"))
    }

    /// The Unix name at which two leaders of a job with no root find out that their keys differ.
    pub(super) fn public_name(&self) -> Option<&[u8]> {
        self.meeting.as_ref()?.public_name.as_deref()
    }

    /// Whether the job's key is one that its user can hand to another.
    pub(super) fn may_have_other_users(&self) -> bool {
        self.meeting.as_ref().is_none_or(|meeting| matches!(meeting.admission, Admission::Given(_)))
    }

    /// Adds where this rank's key is from, and how to give all ranks the same.
    pub(super) fn explain_key(&self, error: Error) -> Error {
        match &self.meeting {
            Some(meeting) => meeting.explain_key(error),
            None => error,
        }
    }

    fn is_keyless(&self) -> bool {
        self.meeting.as_ref().is_some_and(|meeting| meeting.keyless)
    }

    /// The Unix name that one rank listens on.
    pub(super) fn rank_name(&self, id: PeerId) -> Vec<u8> {
        unix_name(&self.key, &format!("rank {}", u64::from(id)))
    }

    /// What tells this job from others in `rankwire status`.
    pub(super) fn job_tag(&self) -> u32 {
        u128::from_le_bytes(self.key.tag(b"status")) as u32
    }

    /// The options of a listener for links and for any service's connections.
    pub(super) fn listen_options(&self, me: PeerId) -> ListenOptions {
        let options = self.settings.listen_options(self.credentials.clone(), SocketType::BOOTSTRAP);
        ListenOptions { types: Vec::new(), id: me.into(), same_user: self.is_keyless(), ..options }
    }

    /// The options of a dial to `wanted`, or to whoever is there.
    pub(super) fn dial_options(
        &self,
        kind: SocketType,
        me: PeerId,
        wanted: Option<PeerId>,
    ) -> DialOptions {
        DialOptions {
            caller: me.into(),
            wanted: wanted.map_or(ANY_ID, u64::from),
            same_user: self.is_keyless(),
            ..self.settings.dial_options(self.credentials.clone(), kind)
        }
    }

    /// Where a rank listens for other hosts, unless there can be none.
    pub(super) fn bind(&self) -> Option<Bind> {
        let port = self.port();
        match (&self.root, &self.addresses) {
            (RootPlace::Nowhere, _) => None,
            (RootPlace::Fixed(root), _) if root.target.ip().is_some_and(|ip| ip.is_loopback()) => {
                None
            }
            (_, Some(addresses)) => Some(addresses.bind(port)),
            (_, None) => Some(Bind::everywhere(port)),
        }
    }

    /// Where it also listens if an interface is named.
    pub(super) fn device_bind(&self) -> Option<Bind> {
        self.bind().and(self.addresses.as_ref())?.device_bind(self.port())
    }

    /// A rank on one of the root's ports would keep the root out, or be taken for it. On
    /// `MASTER_PORT`, it would keep out the store that PyTorch is about to start.
    fn port(&self) -> Port {
        let mut reserved = Vec::from_iter(self.settings.master_port());
        match (self.settings.port(), &self.root) {
            (Port::Range(range), RootPlace::Fixed(root)) => {
                reserved.extend(&root.ports);
                Port::RangeExcept(range, reserved)
            }
            (Port::Range(range), _) => Port::RangeExcept(range, reserved),
            (port, _) => port,
        }
    }

    /// Opens a listener for other hosts.
    pub(super) fn listen(&self, bind: &Bind, options: &ListenOptions) -> Result<Listener> {
        let listener = Listener::bind(bind, options)?;
        // The kernel may draw `MASTER_PORT`, and cannot draw it again while we hold it.
        if Some(listener.port()) == self.settings.master_port() {
            return Listener::bind(bind, options);
        }
        Ok(listener)
    }

    /// Whether traffic on `interface` obeys the setting, though that is not its first choice.
    pub(super) fn is_runner_up(&self, interface: &str) -> bool {
        self.addresses
            .iter()
            .flat_map(|own| own.named.iter().skip(1))
            .any(|nic| nic.name == interface)
    }

    /// What this rank advertises whether or not it leads its host.
    pub(super) fn own_addresses(&self) -> Vec<IpAddr> {
        self.addresses.as_ref().map_or_else(Vec::new, |addresses| addresses.advertised.clone())
    }

    /// What a leader advertises, now that it has reached the root.
    pub(super) fn leader_addresses(&self, to_root: &Connection) -> Result<Vec<IpAddr>> {
        let Some((local, root)) = to_root.local_addr().zip(to_root.peer_addr()) else {
            return Ok(self.own_addresses());
        };
        self.root_reached_at.get_or_init(|| root.ip());
        if let Some(mut addresses) = self.addresses.clone() {
            if self.root.is_name() {
                addresses.fall_back_on(local.ip());
            }
            return Ok(addresses.advertised);
        }
        self.settings.addresses_after_dial(local.ip(), root, &self.root.addresses())
    }

    /// What else a dial to the root can try, on the root's own host. A name that has no address is a
    /// fault to report, unless it is just this host's own.
    pub(super) fn root_targets_at_home(&self, own_name: &str, cause: Option<Cause>) -> Vec<Target> {
        let RootPlace::Fixed(root) = &self.root else { return Vec::new() };
        match &root.target.node {
            Node::Name(name) if cause == Some(Cause::NameUnresolved) && name != own_name => {
                Vec::new()
            }
            _ => root.targets_at_home(),
        }
    }

    /// Improves the diagnosis of a dial to `peer`, or to the root, that has only loopback addresses.
    pub(super) fn blame_loopback(&self, peer: Option<&Contact>, error: Error) -> Error {
        const ADVICE: &str =
            "`rankwire ifaces` on that host shows why; name another interface there, or none";
        let is_home = |root: &SocketAddr| root.ip().is_loopback() || root.ip().is_unspecified();
        let roots = self.root.addresses();
        match (peer, &self.root) {
            // That is what a dial with no target says.
            (Some(peer), _) if error.cause == Cause::InvalidArgument => {
                let summary = format!(
                    "{} has selected only loopback, which other hosts cannot dial",
                    peer.party()
                );
                Error::new(Cause::NoInterface, summary)
                    .with_phase(Phase::Dial)
                    .with_local(error.local.clone())
                    .with_peer(peer.party())
                    .with_advice(ADVICE)
            }
            (Some(_), _) => error,
            (None, RootPlace::Fixed(root)) if root.target.ip().is_none() => {
                // Debian gives a host's own name a loopback address.
                let is_resolved_home = error.peer.address.as_ref().is_some_and(is_home);
                if is_loopback(&root.target) || is_resolved_home {
                    error.with_note(MEANS_THIS_HOST)
                } else {
                    error
                }
            }
            _ if roots.is_empty() || !roots.iter().all(is_home) => error,
            (None, RootPlace::Fixed(_)) => error.with_note(MEANS_THIS_HOST),
            (None, _) => error
                .with_note(
                    "the id's maker had selected only loopback, so the id works on its host alone",
                )
                .with_advice(ADVICE),
        }
    }

    pub(super) fn root_targets(&self) -> Vec<Target> {
        match &self.root {
            RootPlace::Nowhere => Vec::new(),
            RootPlace::Running(addresses) => addresses.iter().copied().map(Target::tcp).collect(),
            RootPlace::Fixed(root) => root.targets(),
        }
    }

    /// What a dial to a rank on another host tries.
    pub(super) fn remote_targets(&self, contact: &Contact) -> Vec<Target> {
        let mut ips: Vec<IpAddr> =
            contact.addresses.iter().copied().filter(|ip| !ip.is_loopback()).collect();
        // The root's host cannot know at which of its addresses we reached it. That one works, so it
        // goes first, unless the user has named an interface.
        if self.addresses.as_ref().is_none_or(|own| own.named.is_empty()) {
            ips.sort_by_key(|ip| Some(ip) != self.root_reached_at.get());
        }
        match &self.addresses {
            Some(own) => {
                own.targets(&ips, contact.port, Some(contact.device_port).filter(|&port| port != 0))
            }
            None => ips.into_iter().map(|ip| Target::tcp((ip, contact.port).into())).collect(),
        }
    }
}

impl RootPlace {
    fn is_name(&self) -> bool {
        matches!(self, RootPlace::Fixed(root) if root.target.ip().is_none())
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        match self {
            RootPlace::Nowhere => Vec::new(),
            RootPlace::Running(addresses) => addresses.clone(),
            RootPlace::Fixed(root) => root.addresses(),
        }
    }
}
