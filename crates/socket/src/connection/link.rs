//! Watching a link while a call waits on it.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rankwire_proto::error::Party;
use rankwire_proto::judge::{LinkHealth, LinkSample, LinkWatch};
use rankwire_proto::{Error, Result};

use super::Connection;

use crate::sys::info::{tcp_info, unacknowledged_bytes};

#[derive(Debug)]
pub(super) struct Watch {
    epoch: Instant,
    state: LinkWatch,
}

impl Connection {
    /// Asks the kernel how the link is. Call it about once a second while something waits on this
    /// connection, as it has since `waiting_since`.
    ///
    /// It fails with `link-lost` or `mtu-black-hole` once both the wait and the trouble have lasted
    /// for the link timeout. A peer that is only stopped or slow never fails it, and nor does a Unix
    /// socket. The connection stays usable.
    pub fn check_link(&mut self, now: Instant, waiting_since: Instant) -> Result<LinkHealth> {
        let Some(sample) = self.sample() else { return Ok(LinkHealth::default()) };
        let fresh = || Box::new(Watch { epoch: now, state: LinkWatch::default() });
        let mut watch = self.watch.take().unwrap_or_else(fresh);
        let (now, waited) = (now - watch.epoch, now - waiting_since);
        let health = watch.state.observe(sample, now, waited, self.link_timeout, || self.ends());
        self.watch = Some(watch);
        health
    }

    /// What the last [`check_link`](Self::check_link) found wrong, though it may yet heal.
    pub fn link_trouble(&self, now: Instant) -> Option<Error> {
        let watch = self.watch.as_ref()?;
        watch.state.trouble(now - watch.epoch, || self.ends())
    }

    /// Roughly how many written bytes the peer has not got: over TCP those that its kernel has not
    /// acknowledged, and over a Unix socket those that it has not read. It is 0 only when there are
    /// none. It costs a system call, and no event says that it has changed.
    pub fn unsent(&self) -> u64 {
        unacknowledged_bytes(self.as_fd()) + u64::from(self.has_unsent())
    }

    /// Our end and the peer's, for an error.
    #[doc(hidden)]
    pub fn ends(&self) -> (Party, Party) {
        (self.local_party(), self.peer_party())
    }

    /// What `TCP_INFO` shows, for a caller that follows the link itself.
    #[doc(hidden)]
    pub fn sample(&self) -> Option<LinkSample> {
        let info = self.peer_addr.and_then(|_| tcp_info(self.as_fd()))?;
        let queued = if info.unacked > 0 { unacknowledged_bytes(self.as_fd()) } else { 0 };
        let heard_ms = info.last_ack_recv_ms.min(info.last_data_recv_ms);
        Some(LinkSample {
            segments_in: info.segs_in,
            heard_ago: Duration::from_millis(heard_ms.into()),
            bytes_acked: info.bytes_acked,
            bytes_in_flight: queued.saturating_sub(info.notsent_bytes.into()),
            retransmits: info.retransmits,
            sent_ago: Duration::from_millis(info.last_data_sent_ms.into()),
            round_trip: Duration::from_micros(info.rtt_us.into()),
            probes: info.probes,
            window_shut: info.unacked == 0 && info.notsent_bytes > 0,
            mtu: info.pmtu,
        })
    }
}
