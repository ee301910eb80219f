//! When a dial opens its next socket. The delay grows with the wait so far, so a listener that comes
//! late is found soon after. The socket layer adds jitter.

use std::time::Duration;

use crate::judge::{ECONNREFUSED, Outcome};

/// A SYN that is unanswered for this long is raced by a fresh socket. The kernel would wait 1 s.
const FIRST_RACE: Duration = Duration::from_millis(50);
const MIN_BACKOFF: Duration = Duration::from_millis(1);
/// After a handshake that failed, since that costs someone else's listener work and log lines.
const MIN_HANDSHAKE_BACKOFF: Duration = Duration::from_millis(10);
const MIN_LOOKUP_BACKOFF: Duration = Duration::from_millis(200);
/// A name that has resolved seldom changes, and a whole cluster shares its DNS server.
const MAX_REFRESH: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A reset costs next to nothing, and a root whose join fails at once stays for only half a second.
const MAX_REFUSED_BACKOFF: Duration = Duration::from_millis(250);

/// How long a socket that has no answer is left alone, in a dial of this age.
pub fn after_silence(age: Duration) -> Duration {
    (age / 2).clamp(FIRST_RACE, MAX_BACKOFF)
}

/// The wait after an attempt that has ended with `outcome`.
pub fn after_failure(age: Duration, outcome: Option<&Outcome>) -> Duration {
    let (least, most) = match outcome {
        Some(Outcome::Failed { errno: ECONNREFUSED, icmp: None }) => {
            (MIN_BACKOFF, MAX_REFUSED_BACKOFF)
        }
        Some(Outcome::Local(_) | Outcome::Failed { .. } | Outcome::SelfConnect) => {
            (MIN_BACKOFF, MAX_BACKOFF)
        }
        _ => (MIN_HANDSHAKE_BACKOFF, MAX_BACKOFF),
    };
    (age / 4).clamp(least, most)
}

/// The wait before a name is looked up again.
pub fn after_lookup(age: Duration, has_resolved: bool) -> Duration {
    (age / 4).clamp(MIN_LOOKUP_BACKOFF, if has_resolved { MAX_REFRESH } else { MAX_BACKOFF })
}
