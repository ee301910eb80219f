//! Opening more flows for a comm that already carries data. If that fails, the comm goes on without.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rankwire_proto::Result;
use rankwire_socket::{Connection, Deadline, Dial, DialOptions, Received, Target};

use crate::log;

/// What a receiver sends on a new flow, once it reads from it. A chunk that went before would be
/// lost with a flow that is never taken. Nothing else ever goes that way.
pub(super) const WELCOME: u8 = 1;

/// How often the dials are advanced, and how many times before they are given up. Time in which
/// NCCL makes no call does not count, because the handshakes cannot move then.
const INTERVAL: Duration = Duration::from_micros(200);
const MOST_TURNS: u32 = 5000;
/// The most flows that trials may add in one process. A process with more busy comms than this
/// allows for has flows enough, and they would only take bandwidth from each other.
const MOST_ON_TRIAL: usize = 256;

const GOES_ON: &str = "it was to be one more flow, and the connection goes on without it";

/// A share of [`MOST_ON_TRIAL`], which is given back when its flow closes.
#[derive(Debug)]
pub(super) struct Permit(());

static PERMITS: AtomicUsize = AtomicUsize::new(0);

impl Permit {
    fn take() -> Option<Self> {
        let more = |taken| (taken < MOST_ON_TRIAL).then_some(taken + 1);
        PERMITS.fetch_update(Relaxed, Relaxed, more).ok().map(|_| Self(()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        PERMITS.fetch_sub(1, Relaxed);
    }
}

#[derive(Debug)]
pub(super) struct Widening {
    targets: Vec<Target>,
    options: DialOptions,
    openings: Vec<(Opening, Option<Permit>)>,
    last_turn: Option<Instant>,
    turns: u32,
}

#[derive(Debug)]
enum Opening {
    Dialling(Box<Dial>),
    AwaitingWelcome(Connection),
    Open(Connection),
}

impl Widening {
    pub(super) fn new(targets: Vec<Target>, options: DialOptions) -> Self {
        Self { targets, options, openings: Vec::new(), last_turn: None, turns: 0 }
    }

    pub(super) fn is_under_way(&self) -> bool {
        !self.openings.is_empty()
    }

    /// Starts to open `count` flows. Unless the user has asked for them, that may be fewer.
    pub(super) fn start(&mut self, count: usize, is_trial: bool) {
        self.turns = 0;
        for _ in 0..count {
            let permit = if is_trial { Permit::take() } else { None };
            if is_trial && permit.is_none() {
                return;
            }
            let dial = Dial::new(self.targets.iter().cloned(), &self.options);
            self.openings.push((Opening::Dialling(Box::new(dial)), permit));
        }
    }

    /// Advances the handshakes if they are due, and gives the flows that are ready for chunks.
    pub(super) fn advance(&mut self, now: Instant) -> Vec<(Connection, Option<Permit>)> {
        if self.last_turn.is_some_and(|last| now - last < INTERVAL) {
            return Vec::new();
        }
        self.last_turn = Some(now);
        self.turns += 1;
        let mut open = Vec::new();
        for (opening, permit) in std::mem::take(&mut self.openings) {
            match opening.advance() {
                Ok(Some(Opening::Open(flow))) => open.push((flow, permit)),
                Ok(Some(opening)) if self.turns < MOST_TURNS => {
                    self.openings.push((opening, permit))
                }
                Ok(Some(Opening::Dialling(dial))) if !dial.awaits_reply() => {
                    log::warning(&dial.diagnosis(Instant::now()).with_note(GOES_ON));
                }
                // The receiver is busy elsewhere, or has no room for another flow.
                Ok(_) => {}
                Err(error) => log::warning(&error.with_note(GOES_ON)),
            }
        }
        open
    }
}

impl Opening {
    /// The next state, or `None` if the flow will not do.
    fn advance(self) -> Result<Option<Self>> {
        Ok(match self {
            Self::Dialling(mut dial) => match dial.progress(&Deadline::now())? {
                // The first flow is on the named NIC, so this one may not be anywhere else.
                Some(_) if dial.take_finding().is_some() => None,
                Some(flow) => Some(Self::AwaitingWelcome(flow)),
                None => Some(Self::Dialling(dial)),
            },
            Self::AwaitingWelcome(mut flow) => match flow.read(&mut [0])? {
                Received::Bytes(_) => Some(Self::Open(flow)),
                Received::Blocked => Some(Self::AwaitingWelcome(flow)),
                Received::Closed => None,
            },
            Self::Open(_) => Some(self),
        })
    }
}
