//! Finding out whether a rule on this host captures the listener's port.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rankwire_proto::error::Phase;
use rankwire_proto::judge::NODE_PORTS;
use rankwire_proto::{Cause, Error, Result, log};
use socket2::Domain;

use super::Listener;
use crate::failure::errno;
use crate::stream::{Stream, canonical};
use crate::{host, os_error};

/// A connection within one host is made inside `connect`, so this is generous.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Probe {
    _stream: Stream,
    from: SocketAddr,
    to: SocketAddr,
    started: Instant,
    overflows: u32,
}

impl Probe {
    pub(super) fn deadline(&self) -> Instant {
        self.started + PATIENCE
    }
}

impl Listener {
    /// Starts to dial this listener at `ip`, which must be an address of this host.
    ///
    /// Within 100 ms of advancing, [`report`](Self::report) has the result in `reaches_itself`, and
    /// if the connection went elsewhere there is a `port-hijacked` finding. This catches rules in
    /// the output and input hooks, but none that is in prerouting alone.
    pub fn probe(&mut self, ip: std::net::IpAddr, now: Instant) -> Result<()> {
        let to = host::own_address(ip, self.port());
        let overflows = self.report().overflows;
        let connect = || {
            let stream = Stream::open(Domain::for_address(to))?;
            if let Some(device) = self.stream.socket().device()? {
                stream.socket().bind_device(Some(&device))?;
            }
            match stream.socket().connect(&to.into()) {
                Err(error) if errno(&error) != libc::EINPROGRESS => Err(error),
                _ => Ok((canonical(&stream.socket().local_addr()?).unwrap_or(to), stream)),
            }
        };
        let (from, _stream) =
            connect().map_err(|error| os_error(format_args!("probe {to}"), error))?;
        self.counts.reaches_itself = None;
        self.probe = Some(Probe { _stream, from, to, started: now, overflows });
        self.accept_queued(now);
        Ok(())
    }

    /// Whether a [`probe`](Self::probe) has yet to give its result.
    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    pub(super) fn is_own_probe(&mut self, peer: Option<SocketAddr>) -> bool {
        // Masquerading may change the address, but keeps the port where it can.
        let is_ours = |probe: &mut Probe| peer.is_some_and(|peer| peer.port() == probe.from.port());
        let arrived = self.probe.take_if(is_ours).is_some();
        if arrived {
            log::debug!("{}: this host can reach {}", self.stream, self.address);
            self.counts.reaches_itself = Some(true);
        }
        arrived
    }

    pub(super) fn conclude_probe(&mut self, now: Instant) {
        if self.probe.as_ref().is_none_or(|probe| now < probe.deadline()) {
            return;
        }
        self.accept_queued(now);
        let Some(probe) = self.probe.take() else { return };
        // A queue that is full or not drained proves nothing about the port.
        if self.resume_at.is_none() && self.report().overflows == probe.overflows {
            self.counts.reaches_itself = Some(false);
            self.findings.report(Cause::PortHijacked, now, || hijacked(probe.to));
        }
    }
}

fn hijacked(address: SocketAddr) -> Error {
    let such_as = if NODE_PORTS.contains(&address.port()) {
        ", such as a Kubernetes NodePort (30000-32767)"
    } else {
        ""
    };
    Error::new(Cause::PortHijacked, format!("connections to {address} do not reach its listener"))
        .with_phase(Phase::Listen)
        .with_note("bind and listen succeeded, but a connection from this very host never arrived")
        .with_likely(format!("a firewall or NAT rule on this host takes that port{such_as}"))
        .with_advice("choose another port; `nft list ruleset` or `iptables-save` shows the rule")
}
