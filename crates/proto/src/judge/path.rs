//! What the attempts on one address showed, and the cause that this points to.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::errno::*;
use super::{counted, errno_name};
use crate::Cause;
use crate::error::Icmp;
use crate::handshake::{Refusal, describe_bytes};

/// After this many silent attempts, an earlier reset no longer describes the path.
const STALE_AFTER: u32 = 3;
/// ARP and NDP answer in far less, so a neighbour that is still unresolved is absent.
const NEIGHBOUR_PATIENCE: Duration = Duration::from_millis(900);

/// How one attempt to connect ended, or where it stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The name has no address, for this reason.
    Unresolved(String),
    /// This host would not start the connection, and gave this errno.
    Local(i32),
    /// It was not tried, since this host would drop the replies.
    ReversePath,
    /// No descriptor was free under this limit.
    NoDescriptor(u64),
    /// No source port was free in this range.
    NoPort(String),
    /// The connection failed on its way.
    Failed {
        /// The socket's error.
        errno: i32,
        /// What the error queue held.
        icmp: Option<Icmp>,
    },
    /// The socket connected to itself, so nothing listens on that port.
    SelfConnect,
    /// It connected, and no reply has come.
    Mute {
        /// Whether the other kernel acknowledged the hello.
        acknowledged: bool,
    },
    /// It connected, and was closed before a reply.
    Closed,
    /// These bytes came in place of a reply.
    Foreign(Vec<u8>),
    /// Our hello came back.
    Echo,
    /// A reply came that does not prove the key.
    Unproven,
    /// The listener proved the key, and then TLS failed for this reason.
    Insecure(String),
    /// The listener refused.
    Refused(Refusal),
}

/// What ARP or NDP says about the next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    /// It has a link address.
    Known,
    /// It has been asked, and has not answered yet.
    Incomplete,
    /// It did not answer.
    Failed,
}

/// What the attempts on one address showed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PathEvidence {
    /// The address, name or Unix socket, as messages show it.
    pub target: String,
    /// The TCP address, if it has one.
    pub address: Option<SocketAddr>,
    /// The source address.
    pub source: Option<IpAddr>,
    /// The interface that the packets leave by.
    pub interface: Option<String>,
    /// The router that they go to, unless the address is on the link.
    pub gateway: Option<IpAddr>,
    /// The state of the next hop.
    pub neighbour: Option<Neighbour>,
    /// Sockets opened.
    pub attempts: u32,
    /// SYNs that got no answer.
    pub unanswered_syns: u32,
    /// The most telling outcome. `None` is silence.
    pub outcome: Option<Outcome>,
    /// The `poll(2)` events that came with it.
    pub poll_events: Option<u16>,
    /// Attempts that met silence since then.
    pub silent_since: u32,
}

impl PathEvidence {
    /// Takes in how an attempt ended.
    pub fn record(&mut self, outcome: Outcome) {
        // A listener that refused us and then went away has still said what was wrong.
        let keeps_refusal = matches!(self.outcome, Some(Outcome::Refused(_)))
            && matches!(outcome, Outcome::Failed { icmp: None, .. } | Outcome::Closed);
        if !keeps_refusal {
            self.outcome = Some(outcome);
        }
        self.silent_since = 0;
    }

    /// Whether its last attempt found nobody listening.
    pub fn is_refused(&self) -> bool {
        self.silent_since == 0 && self.cause(Duration::ZERO) == Cause::Refused
    }

    /// The outcome, unless silence has outdated it. ICMP is rate limited, so it never goes stale.
    pub(super) fn current(&self) -> Option<&Outcome> {
        self.outcome.as_ref().filter(|outcome| {
            self.silent_since < STALE_AFTER
                || matches!(outcome, Outcome::Failed { icmp: Some(_), .. })
        })
    }

    /// The cause that this path alone points to, after trying for `elapsed`.
    pub fn cause(&self, elapsed: Duration) -> Cause {
        let absent = self.neighbour == Some(Neighbour::Failed)
            || self.neighbour == Some(Neighbour::Incomplete) && elapsed >= NEIGHBOUR_PATIENCE;
        match self.current() {
            None if absent => Cause::HostAbsent,
            None | Some(Outcome::Mute { acknowledged: false }) => Cause::NoAnswer,
            Some(Outcome::Unresolved(_)) => Cause::NameUnresolved,
            Some(Outcome::NoDescriptor(_)) => Cause::FdsExhausted,
            Some(Outcome::NoPort(_)) => Cause::PortsExhausted,
            Some(Outcome::ReversePath) => Cause::NoRoute,
            Some(Outcome::Local(errno)) => match *errno {
                ECONNREFUSED | ENOENT => Cause::Refused,
                EAGAIN => Cause::NoAnswer,
                EPERM => Cause::Rejected,
                ENODEV => Cause::NoInterface,
                ENETUNREACH | EHOSTUNREACH | ENETDOWN | EACCES | EINVAL => Cause::NoRoute,
                EAFNOSUPPORT | EADDRNOTAVAIL => Cause::NoRoute,
                _ => Cause::System,
            },
            Some(Outcome::Failed { icmp: Some(icmp), .. }) => self.icmp_cause(icmp),
            Some(Outcome::Failed { errno, icmp: None }) => match *errno {
                ECONNREFUSED | ECONNRESET => Cause::Refused,
                ETIMEDOUT => Cause::NoAnswer,
                ENETUNREACH => Cause::NoRoute,
                EHOSTUNREACH | EHOSTDOWN if absent => Cause::HostAbsent,
                EHOSTUNREACH | EHOSTDOWN | EACCES => Cause::Rejected,
                _ => Cause::System,
            },
            Some(Outcome::SelfConnect) => Cause::Refused,
            Some(Outcome::Mute { .. } | Outcome::Closed | Outcome::Foreign(_) | Outcome::Echo) => {
                Cause::NotAPeer
            }
            Some(Outcome::Insecure(_)) => Cause::NotAPeer,
            Some(Outcome::Unproven) => Cause::WrongJob,
            Some(Outcome::Refused(refusal)) => refusal.cause(),
        }
    }

    fn is_ipv6(&self) -> bool {
        self.address.is_some_and(|address| address.is_ipv6())
    }

    fn icmp_cause(&self, icmp: &Icmp) -> Cause {
        // A host that says of itself that it is unreachable is plainly there.
        let from_target = icmp.sender == self.address.map(|address| address.ip());
        match (self.is_ipv6(), icmp.kind, icmp.code) {
            _ if from_target => Cause::Rejected,
            (false, 3, 0 | 6) | (false, 11, _) | (true, 1, 0 | 2) | (true, 3, _) => Cause::NoRoute,
            (false, 3, 1 | 7) | (true, 1, 3) => Cause::HostAbsent,
            _ => Cause::Rejected,
        }
    }

    fn icmp_meaning(&self, icmp: &Icmp) -> &'static str {
        match (self.is_ipv6(), icmp.kind, icmp.code) {
            (false, 3, 0 | 6) | (true, 1, 0 | 2) => "no route to the network",
            (false, 3, 1 | 7) | (true, 1, 3) => "host unreachable",
            (false, 3, 3) | (true, 1, 4) => "port unreachable",
            (false, 3, 9 | 10 | 13) | (true, 1, 1 | 5 | 6) => "administratively prohibited",
            (false, 11, _) | (true, 3, _) => "hop limit exceeded",
            _ => "an error",
        }
    }

    /// What was seen, in words.
    pub(super) fn observation(&self) -> String {
        let silence = format!("{} sent, nothing received", counted(self.unanswered_syns, "SYN"));
        let mut seen = match (&self.outcome, self.current()) {
            (_, Some(outcome)) => self.describe(outcome),
            (Some(earlier), None) => format!("{silence}; before that, {}", self.describe(earlier)),
            (None, None) => silence,
        };
        if matches!(self.neighbour, Some(Neighbour::Incomplete | Neighbour::Failed)) {
            let protocol = if self.is_ipv6() { "NDP" } else { "ARP" };
            let whom = self.gateway.map_or("it".into(), |gateway| format!("the router {gateway}"));
            seen += &format!("; {protocol} for {whom} got no answer");
        }
        seen
    }

    fn describe(&self, outcome: &Outcome) -> String {
        match outcome {
            Outcome::Unresolved(reason) => format!("the resolver said: {reason}"),
            Outcome::ReversePath => "nothing was sent: rp_filter is 1 there and the route uses another interface, so replies would be dropped".into(),
            Outcome::Local(EAGAIN) => "its accept queue is full (EAGAIN)".into(),
            Outcome::Local(ECONNREFUSED) => "nothing listens there (ECONNREFUSED)".into(),
            Outcome::Local(errno) => {
                format!("this host would not start the connection ({})", errno_name(*errno))
            }
            Outcome::NoDescriptor(limit) => format!(
                "this process needs 1 more descriptor, and its limit of {limit} is used up (EMFILE)"
            ),
            Outcome::NoPort(range) => {
                format!("1 source port is needed, and none of {range} is free (EADDRNOTAVAIL)")
            }
            Outcome::Failed { errno, icmp: Some(icmp) } => {
                let sender = match icmp.sender {
                    Some(sender) if icmp.sender == self.source => format!("this host ({sender})"),
                    Some(sender) => sender.to_string(),
                    None => "someone".into(),
                };
                let (meaning, errno) = (self.icmp_meaning(icmp), errno_name(*errno));
                format!("{sender} sent ICMP {}/{}, {meaning} ({errno})", icmp.kind, icmp.code)
            }
            Outcome::Failed { errno: ECONNREFUSED, .. } => {
                "the SYN was answered with a reset (ECONNREFUSED)".into()
            }
            Outcome::Failed { errno, .. } => format!("connect failed ({})", errno_name(*errno)),
            Outcome::SelfConnect => "the port is free: the socket connected to itself".into(),
            Outcome::Mute { acknowledged: true } => {
                "it connected and the hello was delivered, but no reply came".into()
            }
            Outcome::Mute { acknowledged: false } => {
                "it connected, but the hello was never acknowledged".into()
            }
            Outcome::Closed => "it connected, and was closed with no reply to the hello".into(),
            Outcome::Foreign(bytes) => format!("it answered with {}", describe_bytes(bytes)),
            Outcome::Insecure(reason) => {
                format!("it proved the key, and then TLS failed: {reason}")
            }
            Outcome::Echo => "it sent our own hello back".into(),
            Outcome::Unproven => "its reply does not prove the job key".into(),
            Outcome::Refused(refusal) => super::refusal::observation(*refusal, "the listener"),
        }
    }
}
