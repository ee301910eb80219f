//! A rank's listeners.

use std::net::IpAddr;
use std::time::Instant;

use rankwire_proto::group::{Claim, PeerId};
use rankwire_proto::{Result, SocketType};
use rankwire_socket::{Listener, ListenerReport};

use super::rendezvous::Rendezvous;
use crate::config::Setting;
use crate::driver::Driver;

/// Which of the driver's listeners is which.
pub(super) struct Listeners {
    me: PeerId,
    unix: usize,
    tcp: Option<usize>,
    /// The one that is bound to the named interface.
    device: Option<usize>,
    /// The node waits for the report of the TCP listener.
    owes_report: bool,
}

impl Listeners {
    pub(super) fn open(rendezvous: &Rendezvous, me: PeerId, driver: &mut Driver) -> Result<Self> {
        let options = rendezvous.listen_options(me);
        let unix = driver.listen(Listener::bind_unix(&rendezvous.rank_name(me), &options)?)?;
        let tcp = rendezvous
            .bind()
            .map(|bind| driver.listen(rendezvous.listen(&bind, &options)?))
            .transpose()?;
        // Callers fall back on the plain listener, so this one may be missing.
        let device =
            rendezvous.device_bind().and_then(|bind| rendezvous.listen(&bind, &options).ok());
        let device = device.map(|listener| driver.listen(listener)).transpose()?;
        Ok(Self { me, unix, tcp, device, owes_report: false })
    }

    /// The plain listener's port and the device-bound one's, or 0 for one that is missing.
    pub(super) fn ports(&self, driver: &mut Driver) -> [u16; 2] {
        [self.tcp, self.device]
            .map(|index| index.and_then(|index| driver.listener(index)).map_or(0, |it| it.port()))
    }

    pub(super) fn bind_host_name(
        &self,
        number: u32,
        rendezvous: &Rendezvous,
        driver: &mut Driver,
    ) -> Result<Claim> {
        let options = rendezvous.listen_options(self.me);
        let Some(listener) = Listener::try_bind_unix(&rendezvous.host_name(number), &options)?
        else {
            return Ok(Claim::Taken);
        };
        driver.listen_for_join(listener)?;
        // Ranks whose keys differ race for different host names, so each key has its leader. With no
        // root to refuse one of them, it is this name that shows them to each other.
        let Some(name) = rendezvous.public_name() else {
            return Ok(Claim::Won { has_rival: false });
        };
        let listener = Listener::try_bind_unix(name, &options)?;
        let has_rival = listener.is_none();
        listener.map(|listener| driver.listen_for_join(listener)).transpose()?;
        Ok(Claim::Won { has_rival })
    }

    pub(super) fn open_port(&self, rendezvous: &Rendezvous, driver: &mut Driver) -> Option<u16> {
        let listener =
            rendezvous.listen(&rendezvous.bind()?, &rendezvous.listen_options(self.me)).ok()?;
        let port = listener.port();
        driver.listen(listener).ok().map(|_| port)
    }

    /// Takes in the callers that wait where `peer` would call. Returns that listener, and whether
    /// `peer` is part-way through its handshake.
    pub(super) fn look_for(
        &self,
        peer: PeerId,
        is_local: bool,
        now: Instant,
        driver: &mut Driver,
    ) -> Option<(usize, bool)> {
        let index = if is_local { self.unix } else { self.device.or(self.tcp)? };
        let listener = driver.listener(index)?;
        listener.accept_now(now);
        Some((index, listener.expects(peer.into(), SocketType::BOOTSTRAP)))
    }

    /// Has this host dial its own listener at `ip`, unless it has. Behind NAT that proves nothing.
    pub(super) fn probe(
        &mut self,
        ip: Option<IpAddr>,
        now: Instant,
        rendezvous: &Rendezvous,
        driver: &mut Driver,
    ) {
        self.owes_report = true;
        if let (Some(ip), Some(listener)) = (ip, self.tcp.and_then(|index| driver.listener(index)))
            && rendezvous.settings.given(Setting::Advertise).is_none()
            && !listener.is_probing()
            && listener.report().reaches_itself.is_none()
        {
            // The report then lacks only the probe's result.
            let _ = listener.probe(ip, now);
        }
    }

    /// The report that the node waits for, once any probe has ended.
    pub(super) fn take_report(&mut self, driver: &mut Driver) -> Option<ListenerReport> {
        if !self.owes_report {
            return None;
        }
        let listener = self.tcp.and_then(|index| driver.listener(index));
        self.owes_report = listener.as_ref().is_some_and(|listener| listener.is_probing());
        (!self.owes_report).then(|| listener.map(|listener| listener.report()).unwrap_or_default())
    }
}
