//! Where one join meets, and how its ranks listen and dial.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

use rankwire_iface::Node;
use rankwire_proto::error::Phase;
use rankwire_proto::group::{self, Contact, PeerId, RootFacts};
use rankwire_proto::judge::{DialEvidence, NODE_PORTS};
use rankwire_proto::{Cause, Error, JobKey, Result, SocketType};
use rankwire_socket::{
    ANY_ID, Bind, Connection, Credentials, DialOptions, ListenOptions, Listener, Port, Retry,
    Target,
};

use crate::config::{Addresses, Admission, Meeting, RootAddress, Setting, is_loopback, unix_name};
use crate::{Settings, UniqueId};

const MEANS_THIS_HOST: &str =
    "the root's address means this host, so ranks on other hosts need its real one";

const REFUSALS_SHOWN: usize = 3;

pub(super) struct Rendezvous {
    pub settings: Settings,
    pub root: RootPlace,
    pub credentials: Credentials,
    pub rank: u32,
    /// This host's name.
    pub host: String,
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

impl Rendezvous {
    pub(super) fn new(
        settings: Settings,
        id: Option<&UniqueId>,
        rank: u32,
        nranks: u32,
    ) -> Result<Self> {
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
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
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
        Ok(Self {
            settings,
            root,
            credentials,
            rank,
            host,
            key,
            meeting,
            addresses,
            root_reached_at,
        })
    }

    /// The Unix name that the ranks of this host race for.
    pub(super) fn host_name(&self, number: u32) -> Vec<u8> {
        let label = self.meeting.as_ref().map_or("", |meeting| &meeting.label);
        unix_name(&self.key, &format!("host {number} {label}"))
    }

    /// The Unix name at which two leaders of a job with no root find out that their keys differ.
    pub(super) fn public_name(&self) -> Option<&[u8]> {
        self.meeting.as_ref()?.public_name.as_deref()
    }

    /// Whether the job's key is one that its user can hand to another.
    fn may_have_other_users(&self) -> bool {
        self.meeting.as_ref().is_none_or(|meeting| matches!(meeting.admission, Admission::Given(_)))
    }

    pub(super) fn key(&self) -> &JobKey {
        &self.key
    }

    pub(super) fn has_root(&self) -> bool {
        !matches!(self.root, RootPlace::Nowhere)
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

    /// How `me` dials a target.
    pub(super) fn dial_options(&self, target: &group::Target, me: PeerId) -> DialOptions {
        let (socket_type, wanted) = match *target {
            group::Target::Rank { ref contact, socket_type, .. } => (socket_type, Some(contact.id)),
            group::Target::Root(wanted, _) => (SocketType::BOOTSTRAP, wanted),
            _ => (SocketType::BOOTSTRAP, None),
        };
        let options = DialOptions {
            caller: me.into(),
            wanted: wanted.map_or(ANY_ID, u64::from),
            same_user: self.is_keyless(),
            ..self.settings.dial_options(self.credentials.clone(), socket_type)
        };
        match (target, &self.root) {
            (group::Target::HostName(_), _) => DialOptions {
                retry: Retry::Never,
                same_user: !self.may_have_other_users(),
                ..options
            },
            // NCCL's retry count is for a listener that exists. This one's rank may start much later.
            (group::Target::Root(..), RootPlace::Fixed(_)) => {
                DialOptions { retry: Retry::UntilDeadline, ..options }
            }
            _ => options,
        }
    }

    /// The addresses at which to dial a target.
    pub(super) fn targets(&self, target: &group::Target) -> Vec<Target> {
        let (targets, segments) = match (target, &self.root) {
            (group::Target::HostName(number), _) => {
                (vec![Target::unix(&self.host_name(*number))], None)
            }
            (group::Target::Rank { contact, is_local: true, .. }, _) => {
                (vec![Target::unix(&self.rank_name(contact.id))], None)
            }
            (group::Target::Rank { contact, segments, .. }, _) => {
                (self.remote_targets(contact), *segments)
            }
            (group::Target::Root(_, segments), RootPlace::Fixed(root)) => {
                (root.targets(), *segments)
            }
            (group::Target::Root(_, segments), root) => {
                (root.addresses().into_iter().map(Target::tcp).collect(), *segments)
            }
            // A name that has no address is a fault to report, unless it is just this host's own.
            (group::Target::RootAtHome { is_unresolved }, RootPlace::Fixed(root))
                if !is_unresolved
                    || !matches!(&root.target.node, Node::Name(name) if *name != self.host) =>
            {
                (root.targets_at_home(), None)
            }
            (group::Target::RootAtHome { .. }, _) => (Vec::new(), None),
        };
        targets.into_iter().map(|target| target.with_segments(segments)).collect()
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

    /// What the settings say that may explain a dial of the root, which has shown `evidence`.
    pub(super) fn root_facts(&self, evidence: &DialEvidence) -> RootFacts {
        let tried: Vec<IpAddr> =
            evidence.paths.iter().filter_map(|path| Some(path.address?.ip())).collect();
        let is_home = |ip: &IpAddr| ip.is_loopback() || ip.is_unspecified();
        let RootPlace::Fixed(root) = &self.root else {
            let mut facts = RootFacts {
                notes: vec!["its address is from the unique id".into()],
                ..RootFacts::default()
            };
            if tried.iter().all(is_home) {
                facts.notes.push(
                    "the id's maker had selected only loopback, so the id works on its host alone"
                        .into(),
                );
                facts.advice = Some("`rankwire ifaces` on that host shows why; name another interface there, or none".into());
            }
            return facts;
        };
        // Debian gives a host's own name a loopback address.
        let means_this_host = is_loopback(&root.target) || tried.first().is_some_and(is_home);
        let mut notes = self.root_notes(root, tried.first().copied(), means_this_host);
        let key = self.meeting.as_ref().filter(|_| evidence.cause() == Some(Cause::WrongJob));
        notes.extend(key.map(|meeting| meeting.admission.to_string()));
        let advice = key.map(|meeting| meeting.key_advice.clone());
        RootFacts { starter: Some(root.starter().into()), is_here: root.is_here(), notes, advice }
    }

    /// Adds to the error of a join what this rank's settings and `findings` say about it.
    pub(super) fn advise(&self, mut error: Error, findings: &[Error]) -> Error {
        let (Cause::MissingRanks | Cause::WrongJob, Some(Phase::Join)) = (error.cause, error.phase)
        else {
            let advice = (error.cause == Cause::SettingsMismatch)
                .then(|| self.settings.mismatch_advice(&error));
            return advice.flatten().into_iter().fold(error, Error::with_advice);
        };
        if let RootPlace::Fixed(root) = &self.root {
            error.evidence.notes.extend(self.root_notes(root, None, is_loopback(&root.target)));
            if root.target.port.is_some_and(|port| NODE_PORTS.contains(&port)) {
                error = error.with_note("that port may be a Kubernetes NodePort (30000-32767), which other hosts cannot reach");
            }
        }
        if let Some(meeting) = &self.meeting {
            if [&error].into_iter().chain(findings).any(|it| it.cause == Cause::WrongJob) {
                error = meeting.explain_key(error);
            }
            if let (Cause::MissingRanks, Some(advice)) = (error.cause, &meeting.advice) {
                error = error.with_advice(advice);
            }
        }
        let is_refusal = |it: &&Error| {
            matches!(it.cause, Cause::WrongJob | Cause::WrongVersion | Cause::SettingsMismatch)
        };
        let refusals = findings.iter().filter(is_refusal).take(REFUSALS_SHOWN);
        refusals.fold(error, |error, it| error.with_note(format!("{} [{}]", it.summary, it.cause)))
    }

    /// Where the root's address is from, and what is odd about it. A name has `resolved` to this.
    fn root_notes(
        &self,
        root: &RootAddress,
        resolved: Option<IpAddr>,
        means_this_host: bool,
    ) -> Vec<String> {
        let mut notes = vec![root.note()];
        if let Some(ip) = root.target.ip().or(resolved)
            && root.is_started_by(self.rank)
            && rankwire_iface::route(ip).is_ok_and(|route| !route.local)
        {
            notes.push(format!(
                "{ip} is not an address of {}'s host, so it works only if NAT leads it here",
                root.starter()
            ));
        }
        notes.extend(means_this_host.then(|| MEANS_THIS_HOST.into()));
        notes
    }

    /// What a dial to a rank on another host tries.
    fn remote_targets(&self, contact: &Contact) -> Vec<Target> {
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
