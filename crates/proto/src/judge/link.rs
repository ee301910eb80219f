//! The health of an established link.

use std::time::Duration;

use super::errno::{
    ECONNABORTED, ECONNRESET, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENOTCONN, EPIPE,
    ETIMEDOUT,
};
use super::{counted, errno_name, seconds};
use crate::error::Party;
use crate::{Cause, Error};

/// Any path carries segments of this size, so their loss says nothing about the MTU.
pub const SMALL_SEGMENT: u16 = 536;
/// Longer than any round trip: a probe that is this old has not been answered.
const ANSWER_TIME: Duration = Duration::from_millis(500);
/// The longest that Linux holds an acknowledgement back.
const DELAYED_ACK: Duration = Duration::from_millis(200);
/// A peer that waits for us is heard from more often than this.
const SILENCE: Duration = Duration::from_secs(2);

/// Our end of a link, and the peer's.
type Ends = (Party, Party);

/// What `TCP_INFO` shows of a link at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkSample {
    /// Segments received, keepalives included.
    pub segments_in: u32,
    /// How long ago data or an acknowledgement last came.
    pub heard_ago: Duration,
    /// Bytes that the peer has acknowledged.
    pub bytes_acked: u64,
    /// Bytes sent and not acknowledged.
    pub bytes_in_flight: u64,
    /// Retransmissions of the oldest segment in flight.
    pub retransmits: u8,
    /// How long ago data was last sent, or sent again.
    pub sent_ago: Duration,
    /// The kernel's estimate of the round trip.
    pub round_trip: Duration,
    /// Keepalives or window probes that have no answer yet.
    pub probes: u8,
    /// Whether data is waiting because the peer's receive window is shut.
    pub window_shut: bool,
    /// The path MTU in use.
    pub mtu: u32,
}

/// The state of a link that has not failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkHealth {
    /// How long the peer's kernel has been silent. An idle link is heard from at each keepalive.
    pub silent_for: Duration,
    /// Whether something that we sent has gone unanswered.
    pub unanswered: bool,
    /// The peer's kernel answers but its process does not read: it is stopped or busy.
    pub peer_not_reading: bool,
    /// It is unanswered, or the same bytes have been lost again and again.
    pub in_doubt: bool,
}

/// Follows samples of one link, and tells a stopped peer from a lost link from an MTU black hole.
///
/// Times are durations since any fixed moment.
#[derive(Clone, Debug, Default)]
pub struct LinkWatch {
    last: Option<(LinkSample, Duration)>,
    /// At most this long. The kernel does not say when a keepalive came.
    silent_for: Duration,
    /// The samples show that nothing has come since this time.
    silent_since: Duration,
    unanswered_since: Option<Duration>,
    stall: Option<Stall>,
}

/// A stretch of retransmissions in which nothing was acknowledged.
#[derive(Clone, Copy, Debug)]
struct Stall {
    since: Duration,
    /// The retransmission count when the peer was first heard from during the stall.
    heard_at: Option<u8>,
    /// It was heard from both before and after a retransmission that failed, so this is no outage.
    selective: bool,
}

impl LinkSample {
    /// The last retransmission has not failed while its answer may be on the way.
    fn failed_retransmits(&self) -> u8 {
        self.retransmits.saturating_sub((self.sent_ago < self.round_trip + DELAYED_ACK).into())
    }
}

impl LinkWatch {
    /// What the last sample shows to be wrong, though it may yet heal.
    pub fn trouble(&self, now: Duration, ends: impl FnOnce() -> Ends) -> Option<Error> {
        let (sample, at) = self.last.as_ref()?;
        match self.stall.filter(|stall| stall.selective && self.silent_for <= SILENCE) {
            Some(stall) => Some(selective_loss(sample, now.saturating_sub(stall.since), ends())),
            None => self.is_unanswered(*at).then(|| self.lost(sample, ends())),
        }
    }

    /// Takes a sample. Fails once a call that has `waited` has seen `timeout` of trouble.
    pub fn observe(
        &mut self,
        sample: LinkSample,
        now: Duration,
        waited: Duration,
        timeout: Duration,
        ends: impl FnOnce() -> Ends,
    ) -> Result<LinkHealth, Error> {
        let last = self.last.replace((sample, now));
        let heard = last.is_some_and(|(last, _)| last.segments_in != sample.segments_in);
        let gap = last.map_or(Duration::MAX, |(_, at)| now.saturating_sub(at));
        let at_most = if heard { gap } else { self.silent_for.saturating_add(gap) };
        self.silent_for = sample.heard_ago.min(at_most);
        if heard || last.is_none() {
            self.silent_since = now;
        }

        let asking = sample.retransmits > 0 || sample.probes > 0;
        let since = self.unanswered_since.filter(|_| !heard).unwrap_or(now);
        self.unanswered_since = asking.then_some(since);
        let unanswered = self.is_unanswered(now);

        let acked = last.is_none_or(|(last, _)| last.bytes_acked != sample.bytes_acked);
        self.follow_stall(&sample, now, heard, acked);

        if unanswered && waited.min(now.saturating_sub(self.silent_since)) >= timeout {
            return Err(self.lost(&sample, ends()));
        }
        if let Some(stall) = self.stall.filter(|stall| stall.selective)
            && waited.min(now.saturating_sub(stall.since)) >= timeout
            && self.silent_for < timeout
        {
            return Err(selective_loss(&sample, now.saturating_sub(stall.since), ends()));
        }
        let peer_not_reading = sample.window_shut && !unanswered;
        let in_doubt = unanswered || sample.retransmits > 1 && !sample.window_shut;
        Ok(LinkHealth { silent_for: self.silent_for, unanswered, peer_not_reading, in_doubt })
    }

    fn is_unanswered(&self, now: Duration) -> bool {
        self.unanswered_since.is_some_and(|since| now.saturating_sub(since) >= ANSWER_TIME)
    }

    fn follow_stall(&mut self, sample: &LinkSample, now: Duration, heard: bool, acked: bool) {
        let stalled = sample.retransmits > 0 && !sample.window_shut;
        match &mut self.stall {
            Some(stall) if stalled && !acked => {
                if heard {
                    let first = *stall.heard_at.get_or_insert(sample.retransmits);
                    stall.selective |= sample.failed_retransmits() > first;
                }
            }
            stall => {
                *stall = stalled.then_some(Stall { since: now, heard_at: None, selective: false });
            }
        }
    }

    fn lost(&self, sample: &LinkSample, ends: Ends) -> Error {
        let asked = match sample.retransmits {
            0 => counted(sample.probes, "probe"),
            retransmits => counted(retransmits, "retransmission"),
        };
        let mut error = link_lost(ends).with_note(format!(
            "its kernel has sent nothing for {}, and {asked} got no answer",
            seconds(self.silent_for)
        ));
        error.evidence.elapsed = Some(self.silent_for);
        error
    }
}

/// What it means that a read or a write failed with `errno`.
pub fn judge_broken_link(errno: i32, peer: Party) -> Error {
    let name = errno_name(errno);
    let mut error = match errno {
        ECONNRESET | EPIPE | ECONNABORTED | ENOTCONN => {
            Error::new(Cause::PeerExited, format!("the connection to {peer} was reset"))
                .with_peer(peer)
                .with_likely("that process exited, was killed, or closed the connection")
                .with_advice("look at its log, and at `dmesg` on its host for the OOM killer")
        }
        ETIMEDOUT | EHOSTUNREACH | EHOSTDOWN | ENETUNREACH | ENETDOWN => {
            link_lost((Party::default(), peer))
        }
        _ => Error::new(Cause::System, format!("the connection to {peer} failed")).with_peer(peer),
    };
    error.evidence.errno = Some(errno);
    error.with_note(format!("the socket reported {name}"))
}

/// What it means that TLS failed on an established link, for `reason`.
pub fn judge_tampering(reason: &str, peer: Party) -> Error {
    Error::new(
        Cause::NotAPeer,
        format!("bytes on the encrypted link to {peer} were altered on their way"),
    )
    .with_peer(peer)
    .with_note(format!("TLS said: {reason}"))
    .with_likely(
        "a faulty NIC, cable or switch corrupts packets, or someone on the path changes them",
    )
    .with_advice(
        "look at the error counters (`ethtool -S`) on both hosts; none of those bytes was used",
    )
}

/// An error about a link, whose summary names our end too if that is a rank.
fn between(cause: Cause, (local, peer): Ends, what: impl Fn(&str, &Party) -> String) -> Error {
    let from = local.rank.map_or(String::new(), |_| format!(" from {local}"));
    Error::new(cause, what(&from, &peer)).with_local(local).with_peer(peer)
}

fn link_lost(ends: Ends) -> Error {
    between(Cause::LinkLost, ends, |from, peer| format!("the link{from} to {peer} is lost"))
        .with_likely("that host lost power or hung, or the network between the two is down; a process that is only stopped or dead would still be answered for by its kernel")
        .with_advice("check that host, its NIC and its switch port; RANKWIRE_LINK_TIMEOUT sets how long an outage may last")
}

fn selective_loss(sample: &LinkSample, stalled_for: Duration, ends: Ends) -> Error {
    let judge = if sample.bytes_in_flight > SMALL_SEGMENT.into() { black_hole } else { one_way };
    judge(sample, stalled_for, ends)
}

fn one_way(sample: &LinkSample, stalled_for: Duration, ends: Ends) -> Error {
    let mut error = link_lost(ends).with_note(stall_note(sample, stalled_for)).with_likely(
        "the path drops our packets and passes the peer's: a firewall rule or a route has changed",
    );
    error.evidence.elapsed = Some(stalled_for);
    error
}

fn stall_note(sample: &LinkSample, stalled_for: Duration) -> String {
    format!(
        "{} went unacknowledged for {} and {}, while its kernel kept talking",
        counted(sample.bytes_in_flight, "byte"),
        seconds(stalled_for),
        counted(sample.retransmits, "retransmission"),
    )
}

fn black_hole(sample: &LinkSample, stalled_for: Duration, ends: Ends) -> Error {
    let summary = |from: &str, peer: &Party| {
        format!("large packets{from} to {peer} vanish, while its small ones reach us")
    };
    let mut error = between(Cause::MtuBlackHole, ends, summary)
        .with_note(format!("the MTU in use is {}; {}", sample.mtu, stall_note(sample, stalled_for)))
        .with_likely("a switch, tunnel or host on the path has a smaller MTU, and no ICMP says so; or the path has failed in our direction only")
        .with_advice("give the whole path one MTU (`ping -M do -s SIZE` finds it), or set net.ipv4.tcp_mtu_probing=1");
    error.evidence.elapsed = Some(stalled_for);
    error
}
