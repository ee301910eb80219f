//! Sockets that belong to no group, under the settings.

use std::fmt::Display;
use std::net::SocketAddr;

use rankwire_iface::{Family, Node};
use rankwire_proto::{Cause, Endpoint, Error, Result, SocketType};
use rankwire_socket::{
    Acceptor, Bind, Connection, Credentials, DEFAULT_MAGIC, Dial, DialOptions, Listener,
    NCCL_MAGIC, Port, Target, random_key,
};

use super::{Setting, Settings};

impl Settings {
    /// Listens on the interfaces and ports that the settings select, under `RANKWIRE_JOB_KEY` or
    /// else a random key. Give its [`endpoint`](Acceptor::endpoint) to whoever is to
    /// [`dial`](Self::dial).
    ///
    /// ```
    /// use rankwire::{Config, SocketType};
    ///
    /// let settings = Config::new().interfaces("lo").load()?;
    /// let acceptor = settings.listen(SocketType::NET_SOCKET)?;
    /// let mut dialled = settings.dial(&acceptor.endpoint()?, SocketType::NET_SOCKET)?;
    /// let mut accepted = acceptor.accept(&settings.deadline())?;
    ///
    /// let mut word = [0; 4];
    /// dialled.send(b"ping", &settings.deadline())?;
    /// accepted.recv(&mut word, &settings.deadline())?;
    /// assert_eq!(&word, b"ping");
    /// # Ok::<(), rankwire::Error>(())
    /// ```
    pub fn listen(&self, socket_type: SocketType) -> Result<Acceptor> {
        let credentials = self.credentials(self.given_key().unwrap_or_else(random_key))?;
        let options = self.listen_options(credentials, socket_type);
        let addresses = self.addresses(&[])?;
        let listener = Listener::bind(&addresses.bind(self.port()), &options)?;
        Acceptor::new(listener, addresses.advertised)
    }

    /// Connects to the listener that made `endpoint`, under the timeout and the cancel flag.
    pub fn dial(&self, endpoint: &Endpoint, socket_type: SocketType) -> Result<Connection> {
        let options = self.dial_options(self.credentials(endpoint.key.clone())?, socket_type);
        let options = DialOptions { wanted: endpoint.id, ..options };
        let mut dial = Dial::new(self.targets_among(&endpoint.addresses)?, &options);
        let connection = dial.connect(&self.deadline())?;
        if let Some(finding) = dial.take_finding() {
            rankwire_proto::log::warn!(target: "rankwire", "{finding}");
        }
        Ok(connection)
    }

    /// Our handshake with the magic that is set, and no key.
    pub fn magic_credentials(&self) -> Result<Credentials> {
        let credentials = Credentials::magic_only(self.magic().unwrap_or(DEFAULT_MAGIC));
        if self.encrypt() { credentials.encrypted() } else { Ok(credentials) }
    }

    /// NCCL's bare handshake, with the magic that is set.
    pub fn nccl_credentials(&self) -> Result<Credentials> {
        if self.encrypt() {
            let summary = "NCCL's dialect cannot be encrypted, and RANKWIRE_ENCRYPT is set";
            return Err(Error::new(Cause::BadSetting, summary));
        }
        Ok(Credentials::nccl(self.magic().unwrap_or(NCCL_MAGIC)))
    }

    /// Where to listen for `HOST:PORT`. Port 0 is any that the settings allow. A name means every
    /// address, since it may resolve differently elsewhere.
    pub fn bind_at(&self, address: &str) -> Result<Bind> {
        let written =
            rankwire_iface::Target::parse_listen(address).map_err(|why| bad(address, why))?;
        let port = match written.port.ok_or_else(|| bad(address, "it has no port; 0 means any"))? {
            0 => self.port(),
            port => Port::Exact(port),
        };
        Ok(Bind { ip: written.ip().filter(|ip| !ip.is_unspecified()), port, device: None })
    }

    /// What a dial to `HOST:PORT` tries.
    pub fn targets_at(&self, address: &str) -> Result<Vec<Target>> {
        let written: rankwire_iface::Target = address.parse().map_err(|why| bad(address, why))?;
        let port = written.port.ok_or_else(|| bad(address, "it has no port"))?;
        let Node::Name(name) = &written.node else {
            return self.targets_among(&written.resolve().map_err(|why| bad(address, why))?);
        };
        let target = match self.family() {
            Some(family) => Target::name(name, port).with_family(family == Family::V6),
            None => Target::name(name, port),
        };
        self.named_interface_first(vec![target], &[])
    }

    /// What a dial to a listener with these addresses tries.
    pub fn targets_among(&self, addresses: &[SocketAddr]) -> Result<Vec<Target>> {
        self.named_interface_first(addresses.iter().copied().map(Target::tcp).collect(), addresses)
    }

    /// The best target through the interface that is named, if one is, and then all by the routes.
    fn named_interface_first(
        &self,
        mut targets: Vec<Target>,
        literals: &[SocketAddr],
    ) -> Result<Vec<Target>> {
        if self.given(Setting::Interfaces).is_some()
            && let (Some(nic), Some(best)) =
                (self.addresses(literals)?.named.first(), targets.first())
        {
            targets.insert(0, best.clone().via(&nic.name).with_source(nic.address));
        }
        Ok(targets)
    }
}

fn bad(address: &str, why: impl Display) -> Error {
    Error::new(Cause::BadSetting, format!("cannot use the address \"{address}\": {why}"))
}
