//! How many flows a sender uses, and how long their chunks are.
//!
//! Clouds cap each flow below the speed of the link, and one path of a fabric can be slower than
//! the others. More flows help there, and only cost where one fills the link. Nothing tells the
//! two apart but trying: a sender that the network holds up opens more flows, and keeps them only
//! if its bytes then leave faster.

use std::time::Duration;

/// The most flows of one connection, as in NCCL.
pub const MAX_FLOWS: usize = 64;
/// How many bytes the kernel may hold unsent for one flow. With no limit a slow flow would look
/// ready, and swallow megabytes that the others could have carried.
pub const UNSENT_LIMIT: usize = 256 << 10;

/// Trials go from 1 flow to 4, 16 and 32.
const GROWTH: usize = 4;
const MOST_TRIED: usize = 32;
/// More flows are kept if they are this much faster.
const GAIN: f64 = 1.25;
/// The best of this many epochs counts, before a trial and in it. One alone may be slow by chance,
/// or because TCP has only just started.
const SAMPLES: u32 = 3;
/// An epoch lasts at least this long, and until each flow could have emptied its buffer four times.
const EPOCH_TIME: Duration = Duration::from_millis(10);
const EPOCH_BYTES_A_FLOW: usize = 4 * UNSENT_LIMIT;
/// After a longer gap between two calls the flows may have run dry, which says nothing of their speed.
const LONGEST_GAP: Duration = Duration::from_millis(2);
/// The epochs between a trial that failed and the next. Each failure makes it four times longer.
const FIRST_REST: u32 = 8;
const LONGEST_REST: u32 = 8192;

/// The longest chunk of a message of `message_len` bytes, with this many flows.
pub fn chunk_limit(message_len: usize, flows: usize) -> usize {
    match flows {
        // A chunk that is cut now may still go to a flow that opens later, and is slow.
        ..=1 => 2 * UNSENT_LIMIT,
        // A flow that is writable takes half the limit at once.
        _ => (message_len / flows).clamp(UNSENT_LIMIT / 4, UNSENT_LIMIT / 2),
    }
}

/// The length at which a write of several messages is long enough. The kernel's work goes by the
/// packet of up to 64 KiB, and each write ends in a short one, so longer writes are cheaper.
pub fn batch_limit(flows: usize) -> usize {
    // What one of several flows takes and cannot write holds up the others.
    if flows > 1 { UNSENT_LIMIT / 2 } else { UNSENT_LIMIT }
}

/// Decides the number of flows, from how fast bytes leave.
///
/// [`record`](Self::record) each attempt to write. When that ends an epoch, call
/// [`judge`](Self::judge), and open or close flows until there are as many as it says.
#[derive(Debug)]
pub struct Width {
    /// The number that the user has set.
    fixed: Option<usize>,
    phase: Phase,
    epoch: Epoch,
    next_rest: u32,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// No trial starts for this many epochs.
    Resting(u32),
    /// The network has held the sender up for this many epochs in a row, at best at this speed.
    Watching(Baseline, u32),
    /// Flows were just added. Their buffers fill at once, which looks like speed.
    Settling(Baseline),
    /// The added flows have this many epochs left.
    Trying(Baseline, u32),
}

/// How things stood before a trial.
#[derive(Clone, Copy, Debug)]
struct Baseline {
    flows: usize,
    bytes_a_second: f64,
}

/// Counts only time in which the sender was at work, so pauses between collectives do not matter.
#[derive(Debug, Default)]
struct Epoch {
    bytes: usize,
    busy: Duration,
    /// The part of `busy` in which no flow took a byte.
    blocked: Duration,
}

impl Width {
    /// Starts from one flow. With a `fixed` number, it goes to that at its first attempt.
    pub fn new(fixed: Option<usize>) -> Self {
        Self { fixed, phase: Phase::Resting(0), epoch: Epoch::default(), next_rest: FIRST_REST }
    }

    /// The most flows that it will ask for.
    pub fn most(&self) -> usize {
        self.fixed.unwrap_or(MOST_TRIED)
    }

    /// Notes that `flows` took `bytes`, `gap` after the attempt before. Says whether
    /// that ends an epoch.
    pub fn record(&mut self, flows: usize, bytes: usize, gap: Duration) -> bool {
        if gap <= LONGEST_GAP {
            self.epoch.bytes += bytes;
            self.epoch.busy += gap;
            if bytes == 0 {
                self.epoch.blocked += gap;
            }
        }
        match (self.fixed, self.phase) {
            (Some(fixed), Phase::Resting(0)) => flows < fixed,
            (Some(fixed), _) => flows < fixed && self.epoch.busy >= EPOCH_TIME,
            (None, _) => {
                self.epoch.busy >= EPOCH_TIME && self.epoch.bytes >= flows * EPOCH_BYTES_A_FLOW
            }
        }
    }

    /// Ends an epoch, in which the peer held every flow up for `held_by_peer` by not reading. Gives
    /// the number of flows to have from now on.
    pub fn judge(&mut self, flows: usize, held_by_peer: Duration) -> usize {
        let Epoch { bytes, busy, blocked } = std::mem::take(&mut self.epoch);
        if let Phase::Resting(epochs @ 1..) = self.phase {
            self.phase = Phase::Resting(epochs - 1);
            return flows;
        }
        if let Some(fixed) = self.fixed {
            // If some of them cannot be opened, the next try comes later.
            self.rest();
            return fixed;
        }
        if held_by_peer > busy / 4 {
            return flows;
        }
        let now = Baseline { flows, bytes_a_second: bytes as f64 / busy.as_secs_f64() };
        // Once more flows have helped, less of a sign will do.
        let least_blocked = if flows > 1 { busy / 16 } else { busy / 4 };
        let could_gain = blocked > least_blocked && flows < MOST_TRIED;
        self.phase = match self.phase {
            Phase::Settling(before) => Phase::Trying(before, SAMPLES),
            Phase::Trying(before, 1) if !now.beats(before) => {
                self.rest();
                return before.flows;
            }
            Phase::Trying(before, left) if !now.beats(before) => Phase::Trying(before, left - 1),
            _ if !could_gain => Phase::Resting(0),
            Phase::Resting(_) => Phase::Watching(now, 1),
            Phase::Watching(best, seen) if seen + 1 < SAMPLES => {
                Phase::Watching(now.or_faster(best), seen + 1)
            }
            Phase::Watching(best, _) => Phase::Settling(now.or_faster(best)),
            Phase::Trying(..) => Phase::Settling(now),
        };
        match self.phase {
            Phase::Settling(_) => (flows * GROWTH).min(MOST_TRIED),
            _ => flows,
        }
    }

    fn rest(&mut self) {
        self.phase = Phase::Resting(self.next_rest);
        self.next_rest = (self.next_rest * 4).min(LONGEST_REST);
    }
}

impl Baseline {
    fn or_faster(self, other: Self) -> Self {
        Self { bytes_a_second: self.bytes_a_second.max(other.bytes_a_second), ..self }
    }

    fn beats(self, before: Self) -> bool {
        self.flows > before.flows && self.bytes_a_second >= GAIN * before.bytes_a_second
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(20);
    const GBIT: f64 = 1e9 / 8.0;

    /// The number of flows after each step of a sender whose flows together carry `speed(flows)`
    /// bytes a second, in chunks. The peer holds them up for `held` of the time.
    fn run(mut width: Width, seconds: u32, held: f64, speed: impl Fn(usize) -> f64) -> Vec<usize> {
        let (mut flows, mut room, mut epoch) = (1, 0.0, Duration::ZERO);
        let step = |_| {
            room += speed(flows) * STEP.as_secs_f64();
            let bytes = room as usize / (128 << 10) * (128 << 10);
            room -= bytes as f64;
            epoch += STEP;
            if width.record(flows, bytes, STEP) {
                flows = width.judge(flows, std::mem::take(&mut epoch).mul_f64(held));
            }
            flows
        };
        (0..seconds * 50_000).map(step).collect()
    }

    #[test]
    fn capped_flows_grow_to_the_most_within_a_fifth_of_a_second() {
        let flows = run(Width::new(None), 2, 0.0, |flows| flows as f64 * GBIT);
        assert!(flows[10_000..].iter().all(|&flows| flows == MOST_TRIED));
    }

    #[test]
    fn growth_stops_where_the_link_is_full() {
        let flows = run(Width::new(None), 10, 0.0, |flows| (flows as f64 * 3.0).min(10.0) * GBIT);
        let at_four = flows.iter().filter(|&&flows| flows == 4).count();
        assert!(at_four > flows.len() * 95 / 100, "{at_four}");
    }

    #[test]
    fn one_flow_that_fills_the_link_is_tried_against_ever_more_rarely() {
        let flows = run(Width::new(None), 60, 0.0, |_| 10.0 * GBIT);
        let trials = flows.windows(2).filter(|pair| pair[1] > pair[0]).count();
        assert_eq!((trials, flows.last()), (6, Some(&1)));
    }

    #[test]
    fn no_flow_is_added_for_a_peer_that_does_not_read() {
        let flows = run(Width::new(None), 2, 0.9, |flows| flows as f64 * GBIT);
        assert!(flows.iter().all(|&flows| flows == 1));
    }

    #[test]
    fn no_flow_is_added_while_every_write_is_taken() {
        let flows = run(Width::new(None), 2, 0.0, |_| 100.0 * GBIT);
        assert!(flows.iter().all(|&flows| flows == 1));
    }

    #[test]
    fn a_fixed_number_comes_at_once_and_stays() {
        assert!(run(Width::new(Some(6)), 2, 0.0, |_| GBIT).iter().all(|&flows| flows == 6));
    }
}
