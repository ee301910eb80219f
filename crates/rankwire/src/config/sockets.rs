//! Settings in the terms of the socket core.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rankwire_iface::{Family, Node, is_link_local};
use rankwire_proto::{JobKey, Result, SocketType};
use rankwire_proxy::ClientOptions;
use rankwire_socket::{
    Bind, Credentials, Deadline, DialOptions, ListenOptions, Port, SocketSettings, Target, Tuning,
};

use super::{Addresses, RootAddress, Settings};

impl Settings {
    /// The settings that every listener and dial follows.
    pub fn sockets(&self) -> &SocketSettings {
        &self.values.sockets
    }

    /// The handshake under `key`, with the magic and the encryption that are set.
    pub fn credentials(&self, key: JobKey) -> Result<Credentials> {
        let mut credentials = Credentials::keyed(key);
        if let Some(magic) = self.magic() {
            credentials = credentials.with_magic(magic);
        }
        if self.encrypt() { credentials.encrypted() } else { Ok(credentials) }
    }

    /// As [`credentials`](Self::credentials). A job with no root has no TCP links, and so no encryption.
    pub(crate) fn meeting_credentials(&self, key: JobKey, has_root: bool) -> Result<Credentials> {
        if has_root { self.credentials(key) } else { Ok(Credentials::keyed(key)) }
    }

    /// The options of a listener, under these settings and no others.
    pub fn listen_options(&self, credentials: Credentials, kind: SocketType) -> ListenOptions {
        self.sockets().listen_options(credentials, kind)
    }

    /// The options of a dial, under these settings and no others.
    pub fn dial_options(&self, credentials: Credentials, kind: SocketType) -> DialOptions {
        self.sockets().dial_options(credentials, kind)
    }

    /// The options of a proxy client, with the timeout and the cancel flag.
    pub fn client_options(&self) -> ClientOptions {
        let (timeout, cancel) = (self.timeout().unwrap_or(Duration::MAX), self.cancel().cloned());
        ClientOptions { timeout, cancel, ..ClientOptions::default() }
    }

    /// The end of a wait that starts now, under the timeout and the cancel flag.
    pub fn deadline(&self) -> Deadline {
        let deadline = self.timeout().map_or_else(Deadline::never, Deadline::after);
        match self.cancel() {
            Some(cancel) => deadline.or_cancel(cancel),
            None => deadline,
        }
    }

    /// The ports that a listener may take.
    pub fn port(&self) -> Port {
        self.sockets().narrow(Port::Any)
    }

    /// The buffer sizes and the link timeout that are set.
    pub fn tuning(&self) -> Tuning {
        self.sockets().tuning
    }
}

impl RootAddress {
    /// Where the root listens: exactly at a literal address of this host, and otherwise everywhere.
    /// A name may resolve differently elsewhere, and an address that is not ours may be translated
    /// to one that is.
    pub fn bind(&self) -> Bind {
        let port = match self.target.port {
            Some(port) => Port::Exact(port),
            None => Port::FirstFree(self.ports.clone()),
        };
        Bind { ip: self.own_ip(), port, device: None }
    }

    /// What a dial to the root tries.
    pub fn targets(&self) -> Vec<Target> {
        let Node::Name(name) = &self.target.node else {
            return self.addresses().into_iter().map(Target::tcp).collect();
        };
        let named = self.ports.iter().map(|&port| Target::name(name, port));
        match self.family {
            Some(family) => named.map(|target| target.with_family(family == Family::V6)).collect(),
            None => named.collect(),
        }
    }

    /// What a dial from the root's own host can try instead, if the root listens on all addresses.
    /// Its address may be a NAT's or a Kubernetes service's, which need not work from behind it.
    pub fn targets_at_home(&self) -> Vec<Target> {
        let home = self.ports.iter().map(|&port| Target::tcp((Ipv4Addr::LOCALHOST, port).into()));
        if self.own_ip().is_some() { Vec::new() } else { home.collect() }
    }

    /// The address with each port, if it is a literal. A name gives none.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let literal = self.target.ip().and_then(|_| self.target.resolve().ok()?.pop());
        let with_port = |&port| {
            let mut address = literal?;
            address.set_port(port);
            Some(address)
        };
        self.ports.iter().filter_map(with_port).collect()
    }
}

impl Addresses {
    /// The listener that any route can reach.
    pub fn bind(&self, port: Port) -> Bind {
        Bind { ip: self.only, port, device: None }
    }

    /// The second listener, if an interface is named: it answers through that interface whatever
    /// the routing table says. The kernel does not always allow that, hence the two.
    pub fn device_bind(&self, port: Port) -> Option<Bind> {
        Some(Bind { device: Some(self.named.first()?.name.clone()), ..self.bind(port) })
    }

    /// What a dial from this host to another host's listeners tries, best first.
    pub fn targets(&self, ips: &[IpAddr], port: u16, device_port: Option<u16>) -> Vec<Target> {
        let to = |ip, port| Target::tcp(SocketAddr::new(ip, port));
        let plain = ips.iter().map(|&ip| to(ip, port));
        let Some(nic) = self.named.first() else { return plain.collect() };
        // The peer lists its named interface's addresses first, and either of us may lack a family.
        let shared = [Some(nic.address), nic.alternate].into_iter().flatten().filter_map(|own| {
            Some((ips.iter().position(|ip| ip.is_ipv6() == own.is_ipv6())?, own))
        });
        let bound = shared.min().map(|(at, own)| {
            let target = to(ips[at], device_port.unwrap_or(port)).via(&nic.name);
            if is_link_local(ips[at]) == is_link_local(own) {
                target.with_source(own)
            } else {
                target
            }
        });
        bound.into_iter().chain(plain).collect()
    }
}
