//! Where one join meets, and how its ranks listen and dial.

use std::net::{IpAddr, SocketAddr};

use rankwire_iface::is_link_local;
use rankwire_proto::group::{Contact, PeerId};
use rankwire_proto::{JobKey, Result, SocketType};
use rankwire_socket::{ANY_ID, Bind, Connection, Credentials, DialOptions, ListenOptions, Target};

use crate::config::{Addresses, RootAddress, Setting};
use crate::{Settings, UniqueId};

pub(super) struct Venue {
    pub settings: Settings,
    pub root: RootPlace,
    pub credentials: Credentials,
    /// What to tell the user if ranks are missing.
    pub advice: Option<String>,
    key: JobKey,
    /// Tells this join from others under the same key.
    label: String,
    same_user: bool,
    /// Worked out up front only where a setting can make it fail or differ between ranks.
    addresses: Option<Addresses>,
}

pub(super) enum RootPlace {
    /// Every rank is on this host, so the first needs no root.
    Nowhere,
    /// The root of a unique id, which is running already.
    Running(Vec<SocketAddr>),
    /// Rank 0 starts it there.
    Fixed(Box<RootAddress>),
}

impl Venue {
    pub(super) fn new(settings: Settings, id: Option<&UniqueId>, nranks: u32) -> Result<Self> {
        let (key, root, label, same_user, advice) = match id
            .map(UniqueId::endpoint)
            .transpose()?
            .flatten()
        {
            Some(endpoint) => {
                (endpoint.key, RootPlace::Running(endpoint.addresses), String::new(), false, None)
            }
            None => {
                let meeting = settings.meeting(nranks)?;
                let root =
                    meeting.root.map_or(RootPlace::Nowhere, |root| RootPlace::Fixed(root.into()));
                (meeting.key, root, meeting.label, meeting.keyless, meeting.advice)
            }
        };
        let credentials = match root {
            // Encryption is for TCP links, and there will be none.
            RootPlace::Nowhere => Credentials::keyed(key.clone()),
            _ => settings.credentials(key.clone())?,
        };
        let chosen = [Setting::Interfaces, Setting::Advertise, Setting::Family];
        let is_chosen = chosen.into_iter().any(|setting| settings.given(setting).is_some());
        let addresses = is_chosen.then(|| settings.addresses(&root.addresses())).transpose()?;
        Ok(Self { settings, root, credentials, advice, key, label, same_user, addresses })
    }

    /// The Unix name that the ranks of this host race for.
    pub(super) fn host_name(&self, counter: u32) -> Vec<u8> {
        self.unix_name(&format!("host {counter} {}", self.label))
    }

    /// The Unix name that one rank listens on.
    pub(super) fn rank_name(&self, id: PeerId) -> Vec<u8> {
        self.unix_name(&format!("rank {}", u64::from(id)))
    }

    fn unix_name(&self, label: &str) -> Vec<u8> {
        format!("rankwire/{:032x}", u128::from_le_bytes(self.key.tag(label.as_bytes()))).into()
    }

    /// The options of a listener for links and for any service's connections.
    pub(super) fn listen_options(&self, me: PeerId) -> ListenOptions {
        let options = self.settings.listen_options(self.credentials.clone(), SocketType::BOOTSTRAP);
        ListenOptions { types: Vec::new(), id: me.into(), same_user: self.same_user, ..options }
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
            same_user: self.same_user,
            ..self.settings.dial_options(self.credentials.clone(), kind)
        }
    }

    /// Where a rank listens for other hosts, unless there can be none.
    pub(super) fn bind(&self) -> Option<Bind> {
        let port = self.settings.port();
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
        self.bind().and(self.addresses.as_ref())?.device_bind(self.settings.port())
    }

    /// What this rank advertises whether or not it leads its host.
    pub(super) fn own_addresses(&self) -> Vec<IpAddr> {
        self.addresses.as_ref().map_or_else(Vec::new, |addresses| addresses.advertised.clone())
    }

    /// What a leader advertises, now that it has reached the root.
    pub(super) fn leader_addresses(&self, to_root: &Connection) -> Result<Vec<IpAddr>> {
        let (None, Some(local), Some(root)) =
            (&self.addresses, to_root.local_addr(), to_root.peer_addr())
        else {
            return Ok(self.own_addresses());
        };
        let mut roots = self.root.addresses();
        roots.dedup_by_key(|address| address.ip());
        // The address that reached another host is known to work.
        let source = Some(local.ip())
            .filter(|&ip| ip != root.ip() && !ip.is_loopback() && !is_link_local(ip));
        if let (Some(source), ..=1) = (source, roots.len()) {
            return Ok(vec![source]);
        }
        let mut advertised = self
            .settings
            .addresses(if roots.is_empty() { std::slice::from_ref(&root) } else { &roots })?
            .advertised;
        advertised.retain(|&ip| Some(ip) != source);
        Ok(source.into_iter().chain(advertised).collect())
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
        let ips: Vec<IpAddr> =
            contact.addresses.iter().copied().filter(|ip| !ip.is_loopback()).collect();
        match &self.addresses {
            Some(own) => {
                own.targets(&ips, contact.port, Some(contact.device_port).filter(|&port| port != 0))
            }
            None => ips.into_iter().map(|ip| Target::tcp((ip, contact.port).into())).collect(),
        }
    }
}

impl RootPlace {
    fn addresses(&self) -> Vec<SocketAddr> {
        match self {
            RootPlace::Nowhere => Vec::new(),
            RootPlace::Running(addresses) => addresses.clone(),
            RootPlace::Fixed(root) => root.addresses(),
        }
    }
}
