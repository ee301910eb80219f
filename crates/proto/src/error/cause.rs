//! The closed list of reasons that anything fails.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! causes {
    ($($(#[doc = $doc:literal])+ $variant:ident = $code:literal, $name:literal;)+) => {
        /// Why something failed. The names and numbers are stable.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[doc = $doc])+ #[serde(rename = $name)] $variant = $code,)+
        }

        impl Cause {
            /// Every cause, in the order of their numbers.
            pub const ALL: &[Cause] = &[$(Cause::$variant),+];

            /// The name in messages and JSON, such as `no-answer`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Cause::$variant => $name,)+
                }
            }
        }
    };
}

causes! {
    /// A setting cannot be understood.
    BadSetting = 1, "bad-setting";
    /// The interface setting selects nothing usable.
    NoInterface = 2, "no-interface";
    /// A host name has no address.
    NameUnresolved = 3, "name-unresolved";
    /// Another socket holds the port.
    PortInUse = 4, "port-in-use";
    /// Connections to our port end up somewhere else.
    PortHijacked = 5, "port-hijacked";
    /// No local port is free.
    PortsExhausted = 6, "ports-exhausted";
    /// No file descriptor is free.
    FdsExhausted = 7, "fds-exhausted";
    /// There is no route to the peer.
    NoRoute = 8, "no-route";
    /// Nobody answers ARP or NDP for the peer's address.
    HostAbsent = 9, "host-absent";
    /// The peer's address answered with a reset.
    Refused = 10, "refused";
    /// A firewall or router answered with an ICMP error.
    Rejected = 11, "rejected";
    /// Nothing came back.
    NoAnswer = 12, "no-answer";
    /// Small packets pass and large ones vanish.
    MtuBlackHole = 13, "mtu-black-hole";
    /// The peer's kernel went silent on an established link.
    LinkLost = 14, "link-lost";
    /// The other end does not speak this protocol.
    NotAPeer = 15, "not-a-peer";
    /// The other end has another magic or key.
    WrongJob = 16, "wrong-job";
    /// The two ends want different socket types.
    WrongType = 17, "wrong-type";
    /// The two ends speak different wire versions.
    WrongVersion = 18, "wrong-version";
    /// Some ranks never joined.
    MissingRanks = 19, "missing-ranks";
    /// Two processes claim one rank.
    DuplicateRank = 20, "duplicate-rank";
    /// Ranks disagree on the size of the job.
    SizeMismatch = 21, "size-mismatch";
    /// Ranks disagree on a setting that must agree.
    SettingsMismatch = 22, "settings-mismatch";
    /// Ranks made different collective calls.
    CallMismatch = 23, "call-mismatch";
    /// A rank died, or left while it was still needed.
    PeerExited = 24, "peer-exited";
    /// A rank is alive and did not make the call in time.
    PeerStalled = 25, "peer-stalled";
    /// A rank aborted the group.
    Aborted = 26, "aborted";
    /// The caller passed something that cannot be used.
    InvalidArgument = 27, "invalid-argument";
    /// A stated limit was passed.
    LimitExceeded = 28, "limit-exceeded";
    /// A proxy handler failed.
    RemoteError = 29, "remote-error";
    /// Any other error from the operating system.
    System = 30, "system";
    /// Traffic does not use the interface that was named.
    RouteMismatch = 31, "route-mismatch";
    /// A listener's accept queue overflowed.
    BacklogOverflow = 32, "backlog-overflow";
    /// Something that is no part of the job connected.
    Stranger = 33, "stranger";
    /// This process's cancel flag ended the wait.
    Cancelled = 34, "cancelled";
}

impl Cause {
    /// The number that the C functions return. Never 0.
    pub const fn code(self) -> i32 {
        self as i32
    }

    /// The cause with this number.
    pub fn from_code(code: i32) -> Option<Cause> {
        Self::ALL.iter().copied().find(|cause| cause.code() == code)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
