//! A dial in progress: several targets and sockets raced to one connection.

mod attempt;
mod diagnose;
mod path;
mod race;
mod resolve;
mod target;

use std::os::fd::AsFd;
use std::time::Instant;

use nix::poll::PollFlags;
use rankwire_proto::handshake::Credentials;
use rankwire_proto::{Endpoint, Error, Result, SocketType};
use slab::Slab;

use self::attempt::Attempt;
use self::path::Path;
use self::resolve::NameLookup;
pub use self::target::Target;
use crate::deadline::PollSource;
use crate::poller::Registration;
use crate::tls::Keys;
use crate::{
    Connection, Deadline, DialOptions, Event, Generation, Poller, SocketSettings, os_error,
};

/// The slot of name lookups. Attempts have the others.
const LOOKUPS: u16 = u16::MAX;
/// Each target may have two sockets open, and each of those needs a slot.
const MAX_TARGETS: usize = 4096;

/// Connects to one listener, by whichever of its targets first passes the handshake.
///
/// Targets start in order of preference, each when the one before has failed or had its head
/// start. Every attempt has a fresh socket. The dial has no time limit of its own: at yours, take
/// the [`diagnosis`](Self::diagnosis) and drop it.
///
/// In an event loop: [`register`](Self::register) it, and call [`advance`](Self::advance) once
/// straight away, for each event with its key, and at its [`deadline`](Self::deadline).
#[derive(Debug)]
pub struct Dial {
    options: DialOptions,
    /// For TLS. They are derived at the first TCP attempt.
    keys: Option<Keys>,
    registration: Option<Registration>,
    paths: Vec<Path>,
    attempts: Slab<Attempt>,
    lookups: Vec<NameLookup>,
    /// When the next path that has not started may do so.
    next_start: Instant,
    started: Instant,
    generation: Generation,
    finding: Option<Error>,
    is_over: bool,
}

impl Dial {
    /// A dial that has opened no socket yet.
    pub fn new(targets: impl IntoIterator<Item = Target>, options: &DialOptions) -> Self {
        let now = Instant::now();
        let mut dial = Self {
            options: options.clone(),
            keys: None,
            registration: None,
            paths: Vec::with_capacity(1),
            attempts: Slab::with_capacity(1),
            lookups: Vec::new(),
            next_start: now,
            started: now,
            generation: Generation::current(),
            finding: None,
            is_over: false,
        };
        for target in targets {
            dial.add_target(target);
        }
        dial
    }

    /// A dial to the listener that made `endpoint`, under the user's
    /// [settings](SocketSettings::load) as they are now. If those cannot be used, the dial fails.
    pub fn to_endpoint(endpoint: &Endpoint, socket_type: SocketType) -> Self {
        let dial = SocketSettings::load().and_then(|it| it.dial_endpoint(endpoint, socket_type));
        dial.unwrap_or_else(|error| {
            let credentials = Credentials::keyed(endpoint.key.clone());
            let targets = endpoint.addresses.iter().copied().map(Target::tcp);
            Self::new(targets, &DialOptions::under(Err(error), credentials, socket_type))
        })
    }

    /// Adds a target after the others, unless the dial has it already. This may move the deadline.
    pub fn add_target(&mut self, target: Target) {
        let family = self.options.settings.as_ref().ok().and_then(|settings| settings.family);
        self.add_paths(target.or_family(family), None);
    }

    fn add_paths(&mut self, target: Target, name: Option<&str>) {
        for target in target.on_each_link() {
            let is_same = |path: &Path| {
                (&path.target.address, &path.target.device) == (&target.address, &target.device)
            };
            if self.paths.len() < MAX_TARGETS && !self.paths.iter().any(is_same) {
                self.paths.push(Path::new(target, name.map(String::from)));
            }
        }
    }

    /// Has `poller` report this dial's sockets under `key`. The connection inherits both.
    pub fn register(&mut self, poller: &Poller, key: u64) -> Result<()> {
        let to = &*self.registration.insert(Registration::new(poller, key)?);
        for (slot, attempt) in &mut self.attempts {
            attempt
                .stream
                .register(Some(to), slot as u16)
                .map_err(|error| os_error("register a dial", error))?;
        }
        for lookup in &self.lookups {
            // This fails for a lookup that is in this poller already, which is reported all the same.
            let _ = to.add(lookup.as_fd(), LOOKUPS, false);
        }
        Ok(())
    }

    /// Acts on `event`, if there is one, and on whatever is due by `now`. It never blocks.
    ///
    /// The dial is over once this gives the connection, or fails: the listener has proven the key
    /// and refused for good, or [`Retry`](crate::Retry) allows no more attempts.
    pub fn advance(&mut self, event: Option<&Event>, now: Instant) -> Result<Option<Connection>> {
        if self.generation.is_inherited() {
            return Err(os_error("go on with the dial", nix::Error::EBADF));
        }
        if self.is_over {
            return Err(Error::invalid("this dial is over"));
        }
        let result = self.race(event, now);
        if !matches!(result, Ok(None)) {
            self.is_over = true;
            self.attempts.drain().for_each(Attempt::withdraw);
            self.lookups.clear();
        }
        result
    }

    /// When to call [`advance`](Self::advance) even if no event comes.
    pub fn deadline(&self) -> Option<Instant> {
        if self.is_over {
            return None;
        }
        let due =
            |path: &Path| if path.started.is_some() { path.due } else { Some(self.next_start) };
        self.paths.iter().filter_map(due).min()
    }

    /// The `route-mismatch` finding, if a plain target won over one [`via`](Target::via) a device.
    pub fn take_finding(&mut self) -> Option<Error> {
        self.finding.take()
    }

    /// Waits for the connection. At the deadline the error is the [`diagnosis`](Self::diagnosis).
    pub fn connect(&mut self, deadline: &Deadline) -> Result<Connection> {
        self.progress(deadline)?.ok_or_else(|| self.diagnosis(Instant::now()))
    }

    /// Like [`connect`](Self::connect), but gives `None` at the deadline, and can be called again.
    /// With [`Deadline::now`] it never blocks.
    pub fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        let mut connection = self.progress_unflushed(deadline)?;
        if let Some(connection) = &mut connection {
            connection.flush()?;
        }
        Ok(connection)
    }

    /// Like [`progress`](Self::progress), for a caller that is about to write: the connection's
    /// proof is still unsent, and shares a packet with the first message.
    #[doc(hidden)]
    pub fn progress_unflushed(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        deadline.check_cancel()?;
        let mut wait = deadline.start_wait();
        let mut events = Vec::new();
        let mut has_slept = false;
        loop {
            let now = Instant::now();
            for event in events.iter().map(Some).chain([None]) {
                if let Some(connection) = self.advance(event, now)? {
                    return Ok(Some(connection));
                }
            }
            if has_slept && wait.is_over(now) {
                return Ok(None);
            }
            let attempts =
                self.attempts.iter().map(|(slot, attempt)| attempt.poll_source(slot as u16));
            let lookups = self.lookups.iter().map(|lookup| PollSource {
                fd: lookup.as_fd(),
                slot: LOOKUPS,
                flags: PollFlags::POLLIN,
            });
            events = wait.sleep(attempts.chain(lookups), self.deadline())?;
            has_slept = true;
        }
    }
}
