//! Choosing a port, and opening the listening socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use rankwire_proto::judge::NODE_PORTS;
use rankwire_proto::{Cause, Error, Result};
use socket2::Domain;

use crate::failure::errno;
use crate::host::PortHolder;
use crate::stream::{Stream, canonical};
use crate::{Tuning, host, os_error, random_bytes, sparing_stdio};

/// The kernel cuts this down to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = i32::MAX;
/// How many ports to draw from the kernel in search of one outside the NodePort range.
const DRAWS: usize = 8;
/// Where to look when the kernel keeps drawing NodePorts.
const SPARE_PORTS: RangeInclusive<u16> = 32768..=65535;
/// A port may be held for a moment more by a process that was just killed.
const BUSY_WAITS_MS: [u64; 5] = [1, 4, 16, 64, 200];

/// Where a TCP listener listens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bind {
    /// Exactly this address, or with `None` every address of both families.
    pub ip: Option<IpAddr>,
    /// Which port.
    pub port: Port,
    /// Take connections only through this interface, and answer through it.
    pub device: Option<String>,
}

/// Which port a listener takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Port {
    /// Any that is free and in `RANKWIRE_PORT_RANGE`, outside Kubernetes' NodePort range if that
    /// can be done.
    #[default]
    Any,
    /// This one.
    Exact(u16),
    /// Any free one of these, outside the NodePort range if that can be done.
    Range(RangeInclusive<u16>),
    /// As [`Range`](Self::Range), but none of those listed.
    RangeExcept(RangeInclusive<u16>, Vec<u16>),
    /// The first of these that is free.
    FirstFree(Vec<u16>),
}

impl Bind {
    /// Exactly this address. Port 0 means any port. An IPv6 zone is not needed, and is ignored.
    pub fn at(address: SocketAddr) -> Self {
        let port = if address.port() == 0 { Port::Any } else { Port::Exact(address.port()) };
        Self { ip: Some(address.ip()), port, device: None }
    }

    /// Every address of both families.
    pub fn everywhere(port: Port) -> Self {
        Self { ip: None, port, device: None }
    }

    pub(super) fn listen(&self, tuning: &Tuning) -> Result<(Stream, SocketAddr)> {
        let opened = match &self.port {
            Port::Any | Port::Exact(0) => self.on_any_port(tuning),
            Port::Exact(port) => self.on_exact_port(*port, tuning),
            Port::Range(range) => self.on_first_free(shuffled(range), tuning),
            Port::RangeExcept(range, except) => {
                self.on_first_free(shuffled(range).filter(|port| !except.contains(port)), tuning)
            }
            Port::FirstFree(ports) => self.on_first_free(ports.iter().copied(), tuning),
        };
        opened.map_err(|error| self.diagnose(error))
    }

    fn on_any_port(&self, tuning: &Tuning) -> io::Result<(Stream, SocketAddr)> {
        let mut captured = Vec::new();
        while captured.len() < DRAWS {
            let opened = self.on_port(0, tuning)?;
            if !NODE_PORTS.contains(&opened.1.port()) {
                return Ok(opened);
            }
            captured.push(opened);
        }
        self.on_first_free(shuffled(&SPARE_PORTS), tuning).or_else(|_| Ok(captured.remove(0)))
    }

    fn on_exact_port(&self, port: u16, tuning: &Tuning) -> io::Result<(Stream, SocketAddr)> {
        let mut waits = BUSY_WAITS_MS.into_iter();
        loop {
            match (self.on_port(port, tuning), waits.next()) {
                (Err(error), Some(wait)) if errno(&error) == libc::EADDRINUSE => {
                    std::thread::sleep(Duration::from_millis(wait));
                }
                (result, _) => return result,
            }
        }
    }

    fn on_first_free(
        &self,
        ports: impl Iterator<Item = u16>,
        tuning: &Tuning,
    ) -> io::Result<(Stream, SocketAddr)> {
        let is_taken = |error: &io::Error| errno(error) == libc::EADDRINUSE;
        let mut tries = ports.map(|port| self.on_port(port, tuning));
        let opened = tries.find(|result| !result.as_ref().is_err_and(is_taken));
        opened.unwrap_or_else(|| Err(io::Error::from_raw_os_error(libc::EADDRINUSE)))
    }

    fn on_port(&self, port: u16, tuning: &Tuning) -> io::Result<(Stream, SocketAddr)> {
        let wanted = self.ip.map_or(Ipv6Addr::UNSPECIFIED.into(), |ip| ip.to_canonical());
        let mut address = SocketAddr::new(wanted, port);
        let stream = match Stream::open(Domain::for_address(address)) {
            Err(error) if errno(&error) == libc::EAFNOSUPPORT && wanted.is_unspecified() => {
                address.set_ip(Ipv4Addr::UNSPECIFIED.into());
                Stream::open(Domain::IPV4)
            }
            result => result,
        }?;
        let socket = stream.socket();
        match (&mut address, &self.device) {
            (SocketAddr::V6(v6), _) if v6.ip().is_unspecified() => socket.set_only_v6(false)?,
            (SocketAddr::V6(v6), None) if v6.ip().is_unicast_link_local() => {
                let link = host::link_of(*v6.ip());
                v6.set_scope_id(link.ok_or(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))?);
            }
            _ => {}
        }
        if let Some(device) = &self.device {
            socket.bind_device(Some(device.as_bytes()))?;
        }
        if port == 0 {
            // With SO_REUSEADDR set first, two sockets could draw the same port.
            socket.bind(&address.into())?;
            socket.set_reuse_address(true)?;
            address = canonical(&socket.local_addr()?).unwrap_or(address);
        } else {
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
        }
        super::start_listening(&socket, tuning)?;
        Ok((stream, address))
    }

    fn diagnose(&self, error: io::Error) -> Error {
        let place = self.ip.map_or("this host".into(), |ip| ip.to_string());
        let mut diagnosed = match (errno(&error), &self.port) {
            (libc::EADDRINUSE, Port::Exact(port @ 1..)) => port_in_use(&place, &[*port]),
            (libc::EADDRINUSE, Port::FirstFree(ports)) => port_in_use(&place, ports),
            (libc::EADDRINUSE, Port::Range(range) | Port::RangeExcept(range, _)) => {
                no_port_free(&place, &format!("{}-{}", range.start(), range.end()))
                    .with_advice("widen RANKWIRE_PORT_RANGE: every listener on a host needs a port")
            }
            (libc::EADDRINUSE, _) => no_port_free(&place, &host::ephemeral_ports())
                .with_advice("widen net.ipv4.ip_local_port_range, or set RANKWIRE_PORT_RANGE"),
            (libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT, _) => {
                Error::new(Cause::NoInterface, format!("cannot listen on {place}"))
                    .with_note("no interface of this host has that address ready for use")
                    .with_advice("`rankwire ifaces` shows what this host has")
            }
            (libc::ENODEV, _) => {
                let device = self.device.as_deref().unwrap_or_default();
                Error::new(Cause::NoInterface, format!("cannot listen on the interface {device}"))
                    .with_note("this host has no interface of that name")
                    .with_advice("`rankwire ifaces` shows what this host has")
            }
            (libc::EACCES, _) => Error::new(Cause::BadSetting, format!("cannot listen on {place}"))
                .with_note("this user may not take that port (EACCES)")
                .with_advice("use a port from 1024 up"),
            _ => return os_error(format_args!("listen on {place}"), error),
        };
        diagnosed.evidence.errno = error.raw_os_error();
        diagnosed
    }
}

/// Every port of `range`, from a random start so that ranks do not all collide, NodePorts last.
fn shuffled(range: &RangeInclusive<u16>) -> impl Iterator<Item = u16> {
    let start = usize::from(u16::from_ne_bytes(random_bytes())) % range.len().max(1);
    let ports =
        range.clone().skip(start).chain(range.clone().take(start)).filter(|port| *port != 0);
    let safe = ports.clone().filter(|port| !NODE_PORTS.contains(port));
    safe.chain(ports.filter(|port| NODE_PORTS.contains(port)))
}

fn port_in_use(place: &str, ports: &[u16]) -> Error {
    let describe = |port: &u16| match PortHolder::find(*port) {
        Some(holder) if holder.listens => format!("{} listens on port {port}", holder.owner()),
        Some(holder) => format!("port {port} is one end of a connection of {}", holder.owner()),
        None => format!("port {port} is bound by a socket that cannot be seen (EADDRINUSE)"),
    };
    let listed = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(" or ");
    let mut error =
        Error::new(Cause::PortInUse, format!("cannot listen on port {listed} of {place}"))
            .with_likely("another program, or an earlier run of this job, is still there")
            .with_advice("stop the holder, or choose another port");
    error.evidence.notes = sparing_stdio(|| ports.iter().take(8).map(describe).collect());
    error
}

fn no_port_free(place: &str, range: &str) -> Error {
    Error::new(Cause::PortsExhausted, format!("cannot find a free port to listen on at {place}"))
        .with_note(format!("1 port is needed, and all of {range} are taken (EADDRINUSE)"))
}
