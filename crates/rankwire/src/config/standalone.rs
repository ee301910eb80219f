//! Settings for a socket that belongs to no group, at an address that someone has typed.

use std::fmt::Display;
use std::net::SocketAddr;

use rankwire_iface::{Family, Node};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::{Bind, Credentials, DEFAULT_MAGIC, NCCL_MAGIC, Port, Target};

use super::{Setting, Settings};

impl Settings {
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
