//! The settings, their variables, and what to say about a name that is none of them.

use rankwire_proto::{Cause, Error, error::Phase};

use super::Source;

pub(super) const OUR_PREFIX: &str = "RANKWIRE_";
/// The Python package's switch for PyTorch, which is read only from the environment.
const TORCH: &str = "RANKWIRE_TORCH";
/// What torchrun's agents tell their workers.
const TORCH_AGENTS: &str = "RANKWIRE_TORCH_AGENTS";

macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $variant:ident = $($name:literal),+;)+) => {
        /// One setting. It may have several variables.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Setting {
            $($(#[doc = $doc])+ $variant,)+
        }

        impl Setting {
            /// Every setting.
            pub const ALL: &[Setting] = &[$(Setting::$variant),+];

            /// Its variables. Within one source, the first that is set wins.
            pub const fn names(self) -> &'static [&'static str] {
                match self {
                    $(Setting::$variant => &[$($name),+],)+
                }
            }
        }
    };
}

settings! {
    /// Which interfaces to use.
    Interfaces = "RANKWIRE_IFNAME", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME";
    /// `AF_INET` or `AF_INET6`.
    Family = "NCCL_SOCKET_FAMILY";
    /// The number that every handshake starts with.
    Magic = "NCCL_SOCKET_MAGIC";
    /// Bytes of each socket's receive buffer.
    ReceiveBuffer = "NCCL_SOCKET_RCVBUF";
    /// Bytes of each socket's send buffer.
    SendBuffer = "NCCL_SOCKET_SNDBUF";
    /// How often a failed dial is tried again.
    RetryCount = "NCCL_SOCKET_RETRY_CNT";
    /// Milliseconds to sleep before a retry, times its number.
    RetrySleep = "NCCL_SOCKET_RETRY_SLEEP_MSEC";
    /// Where to meet.
    Root = "RANKWIRE_ROOT", "NCCL_COMM_ID";
    /// The job's secret.
    JobKey = "RANKWIRE_JOB_KEY";
    /// Seconds that a join or a call may wait.
    Timeout = "RANKWIRE_TIMEOUT";
    /// Seconds that a peer's kernel may be silent.
    LinkTimeout = "RANKWIRE_LINK_TIMEOUT";
    /// The ports that listeners may take.
    PortRange = "RANKWIRE_PORT_RANGE";
    /// The address that peers should dial.
    Advertise = "RANKWIRE_ADVERTISE";
    /// Whether TCP links use TLS.
    Encrypt = "RANKWIRE_ENCRYPT";
    /// The tracing filter of the command and the bindings.
    Log = "RANKWIRE_LOG";
}

impl Setting {
    /// Its main variable.
    pub const fn name(self) -> &'static str {
        self.names()[0]
    }

    /// The setting that the variable `name` sets.
    pub fn from_name(name: &str) -> Option<Setting> {
        Self::ALL.iter().copied().find(|setting| setting.names().contains(&name))
    }
}

/// Whether `name` claims to be a setting of ours, and is not.
pub(super) fn is_unknown(name: &str, source: &Source) -> bool {
    if *source == Source::Environment && [TORCH, TORCH_AGENTS].contains(&name) {
        return false;
    }
    let prefix = name.get(..OUR_PREFIX.len());
    prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(OUR_PREFIX))
        && Setting::from_name(name).is_none()
}

/// How an unknown name relates to the nearest right one. Closest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    /// A slip of the fingers.
    Typo,
    /// One holds the other, as with `RANKWIRE_KEY`.
    Related,
    Unrelated,
}

pub(super) fn nearest(name: &str) -> (Likeness, &'static str) {
    fn stem(name: &str) -> &str {
        name.split_once('_').map_or(name, |(_, stem)| stem)
    }
    let name: String = name.chars().take(64).map(|c| c.to_ascii_uppercase()).collect();
    let typed = stem(&name);
    let judge = |main: &'static str, known: &str| {
        let known = stem(known);
        let distance = strsim::osa_distance(typed, known);
        let likeness = if distance <= (known.len() / 3).clamp(1, 2) {
            Likeness::Typo
        } else if typed.contains(known) || known.contains(typed) {
            Likeness::Related
        } else {
            Likeness::Unrelated
        };
        (likeness, distance, main)
    };
    let settings =
        Setting::ALL.iter().flat_map(|s| s.names().iter().map(|known| judge(s.name(), known)));
    let all = settings.chain([judge(TORCH, TORCH)]);
    all.min().map_or((Likeness::Unrelated, ""), |(likeness, _, name)| (likeness, name))
}

/// The error for a name that is no setting. The value is left out, since it may be the key.
pub fn unknown(name: &str, source: &Source) -> Error {
    let advice = match nearest(name).1 {
        TORCH => format!("the nearest one is {TORCH}, which counts only in the environment"),
        nearest => format!("the nearest one is {nearest}"),
    };
    Error::new(Cause::BadSetting, format!("{name} (from {source}) is not a setting"))
        .with_phase(Phase::Setup)
        .with_advice(advice)
}
