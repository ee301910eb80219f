//! The flows of one end of a comm, on NCCL's thread and on any helper threads.

mod helper;
mod set;

use std::fmt::Debug;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rankwire_proto::error::Party;
use rankwire_proto::{Error, Result};
use rankwire_socket::Connection;

use self::helper::Helper;
use self::set::FlowSet;
use crate::log;

/// How often the links are looked at while a request waits.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// One TCP connection that carries chunks.
pub(super) trait Flow: Debug + Send + 'static {
    /// Where all flows of a comm find their work.
    type Work: Debug + Send + Sync;

    fn connection(&self) -> &Connection;
    fn connection_mut(&mut self) -> &mut Connection;
    fn need(&self, work: &Self::Work) -> Need;
    /// Moves at most one chunk, without blocking, and says how many bytes that was.
    fn advance(&mut self, work: &Self::Work) -> Result<usize>;
}

/// What a flow is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// Its socket to be ready.
    Socket(PollFlags),
    /// Something that only another call can find out.
    Retry,
    /// Something to do.
    Work,
    /// To be closed.
    Closing,
}

/// Dropping this ends the helper threads, so no buffer is touched afterwards.
#[derive(Debug)]
pub(super) struct Flows<F: Flow> {
    helpers: Vec<Helper<F>>,
    own: FlowSet<F>,
    shared: Arc<Shared<F>>,
    threads: usize,
    /// How many flows were added after the first, by which they are dealt out to the helpers.
    added: usize,
    peer: Party,
    opened: Instant,
    wait: Option<Wait>,
}

#[derive(Debug)]
struct Shared<F: Flow> {
    work: F::Work,
    open: AtomicUsize,
    /// The first error on a helper thread.
    failure: OnceLock<Error>,
}

impl<F: Flow> Shared<F> {
    fn helpers_are_well(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}

/// Which links to look at. An outage that nothing waits on may heal, so it is no failure.
#[derive(Clone, Copy, Debug)]
enum Check {
    /// All, for a request that has been waiting.
    Awaited { since: Instant },
    /// Those with bytes that the peer has not acknowledged.
    Undelivered { opened: Instant },
}

#[derive(Debug)]
struct Wait {
    since: Instant,
    next_check: Instant,
}

impl<F: Flow> Flows<F> {
    /// The first flow stays with the caller. Later ones go to up to `threads` helpers.
    pub(super) fn new(first: F, work: F::Work, threads: usize) -> Self {
        let peer = first.connection().peer_party();
        let shared = Arc::new(Shared { work, open: 1.into(), failure: OnceLock::new() });
        let mut own = FlowSet::new(shared.clone());
        own.add(first);
        Self {
            helpers: Vec::new(),
            own,
            shared,
            threads,
            added: 0,
            peer,
            opened: Instant::now(),
            wait: None,
        }
    }

    pub(super) fn add(&mut self, flow: F) {
        self.shared.open.fetch_add(1, AcqRel);
        if self.helpers.len() < self.threads {
            match Helper::start(self.shared.clone()) {
                Ok(helper) => self.helpers.push(helper),
                Err(error) => log::warning(&error.with_note("the other threads take its flows")),
            }
        }
        match self.added.checked_rem(self.helpers.len()) {
            Some(turn) => self.helpers[turn].add(flow),
            None => self.own.add(flow),
        }
        self.added += 1;
    }

    /// How many are open, on any thread.
    pub(super) fn count(&self) -> usize {
        self.shared.open.load(Acquire)
    }

    pub(super) fn work(&self) -> &F::Work {
        &self.shared.work
    }

    /// The other end of the first flow.
    pub(super) fn peer(&self) -> &Party {
        &self.peer
    }

    /// The flows of the caller's thread, oldest first.
    pub(super) fn own(&mut self) -> &mut [F] {
        self.own.flows()
    }

    /// Gives each of the caller's flows that is ready one turn, and says how many bytes they moved.
    pub(super) fn advance(&mut self) -> Result<usize> {
        self.shared.helpers_are_well()?;
        self.own.advance(None)
    }

    /// Tells the helpers that there is new work.
    pub(super) fn wake_helpers(&self) {
        self.helpers.iter().for_each(Helper::wake);
    }

    /// Notes that a request is not done yet, and fails if a link has been lost meanwhile.
    pub(super) fn keep_waiting(&mut self, now: Instant) -> Result<()> {
        let wait = self.wait.get_or_insert(Wait { since: now, next_check: now + CHECK_INTERVAL });
        if now < wait.next_check {
            return Ok(());
        }
        wait.next_check = now + CHECK_INTERVAL;
        let check = Check::Awaited { since: wait.since };
        self.check_links(check, now)
    }

    /// Fails if a link has been lost with bytes still to deliver.
    pub(super) fn check_delivery(&mut self, now: Instant) -> Result<()> {
        self.check_links(Check::Undelivered { opened: self.opened }, now)
    }

    fn check_links(&mut self, check: Check, now: Instant) -> Result<()> {
        self.shared.helpers_are_well()?;
        for helper in &self.helpers {
            helper.check_links(check);
        }
        self.own.check_links(check, now)
    }

    /// Notes that a request is done.
    pub(super) fn stop_waiting(&mut self) {
        self.wait = None;
    }
}
