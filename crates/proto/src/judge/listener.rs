//! What a listener sees of itself.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::counted;

/// What a listener sees of itself. Sent to a dialler that cannot reach it, it tells apart causes
/// that look alike from outside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListenerReport {
    /// The port that it listens on.
    pub port: u16,
    /// Connections waiting in its accept queue.
    pub queued: u32,
    /// How many that queue holds.
    pub queue_limit: u32,
    /// Packets that the kernel dropped at this listener, as it does when the queue is full.
    pub overflows: u32,
    /// Connections that it has taken from the queue.
    pub seen: u64,
    /// Those of them that passed the handshake.
    pub admitted: u64,
    /// Whether its host can reach it at its own address, if it has tried.
    pub reaches_itself: Option<bool>,
    /// Its process's descriptor limit, while that keeps it from accepting.
    pub starved_at: Option<u64>,
}

impl fmt::Display for ListenerReport {
    /// Reads as the rest of a sentence about the listener.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "is alive, listens on port {}, and its accept queue ", self.port)?;
        match self.queued {
            0 => f.write_str("is empty")?,
            queued => write!(f, "holds {queued} of {}", self.queue_limit)?,
        }
        write!(f, "; it has seen {}", counted(self.seen, "connection"))?;
        if self.overflows > 0 {
            write!(f, ", and its kernel dropped {}", counted(self.overflows, "packet"))?;
        }
        if let Some(limit) = self.starved_at {
            write!(f, "; it needs 1 more descriptor, and its limit of {limit} is used up")?;
        }
        match self.reaches_itself {
            Some(true) => f.write_str("; its own host can reach that port"),
            Some(false) => f.write_str("; not even its own host can reach that port"),
            None => Ok(()),
        }
    }
}
