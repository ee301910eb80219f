//! From evidence to a cause.
//!
//! The socket layer collects what the kernel shows, and these pure functions say what it means.
//! They never claim more than the evidence shows: where causes look alike, they name each.

mod dial;
mod errno;
mod link;
mod listener;
mod path;
mod refusal;
#[cfg(test)]
mod tests;

pub use self::dial::DialEvidence;
pub(crate) use self::errno::ECONNREFUSED;
pub use self::errno::errno_name;
pub use self::link::{
    LinkHealth, LinkSample, LinkWatch, SMALL_SEGMENT, judge_broken_link, judge_tampering,
};
pub use self::listener::ListenerReport;
pub use self::path::{Neighbour, Outcome, PathEvidence};
pub use self::refusal::judge_refused_caller;

/// The ports that Kubernetes gives to NodePort services, whose rules capture connections.
pub const NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;

/// A duration as messages show it, such as `250 ms` or `10.0 s`.
pub fn seconds(duration: std::time::Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{:.1} s", duration.as_secs_f64()),
    }
}

/// A count with its noun, such as `1 attempt` or `6 attempts`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
