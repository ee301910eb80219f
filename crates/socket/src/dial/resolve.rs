//! Resolving names off the progress thread, because `getaddrinfo` blocks.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rankwire_proto::judge::Outcome;

use super::{Dial, LOOKUPS};
use crate::poller::Signal;
use crate::{sparing_stdio, thread};

type Answer = Result<Vec<SocketAddr>, String>;

/// One lookup, which serves every target with its name. Its descriptor becomes readable when the
/// answer is in. If the dial ends first, the thread finishes alone.
#[derive(Debug)]
pub(super) struct Lookup(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    host: String,
    answer: OnceLock<Answer>,
    answered: Signal,
}

impl Lookup {
    fn start(host: &str) -> Result<Self, String> {
        let answered = Signal::new().map_err(|error| error.evidence.notes.join("; "))?;
        let shared = Arc::new(Shared { host: host.into(), answer: OnceLock::new(), answered });
        let theirs = shared.clone();
        let resolve = move || {
            let answer =
                sparing_stdio(|| (theirs.host.as_str(), 0).to_socket_addrs()).map(Vec::from_iter);
            let boilerplate = "failed to lookup address information: ";
            let _ = theirs
                .answer
                .set(answer.map_err(|error| error.to_string().replace(boilerplate, "")));
            theirs.answered.raise();
        };
        thread::spawn("rankwire-dns", resolve).map_err(|error| error.summary.clone())?;
        Ok(Self(shared))
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.answered.as_fd()
    }
}

impl Dial {
    /// Starts to resolve the name of a path, unless that is under way.
    pub(super) fn look_up(&mut self, index: usize, now: Instant) {
        let host = self.paths[index].target.host().unwrap_or_default().to_owned();
        if self.lookups.iter().any(|lookup| lookup.0.host == host) {
            return;
        }
        let started = Lookup::start(&host).and_then(|lookup| {
            let mut registration = self.registration.iter();
            let added = registration.try_for_each(|to| to.add(lookup.as_fd(), LOOKUPS, false));
            added.map(|()| lookup).map_err(|error| error.to_string())
        });
        match started {
            Ok(lookup) => self.lookups.push(lookup),
            Err(reason) => self.take_answer(&host, &Err(reason), now),
        }
    }

    pub(super) fn collect_lookups(&mut self, now: Instant) {
        while let Some(at) = self.lookups.iter().position(|lookup| lookup.0.answer.get().is_some())
        {
            let Lookup(shared) = self.lookups.swap_remove(at);
            self.take_answer(&shared.host, shared.answer.wait(), now);
        }
    }

    fn take_answer(&mut self, host: &str, answer: &Answer, now: Instant) {
        for index in 0..self.paths.len() {
            let path = &mut self.paths[index];
            if path.target.host() != Some(host) || path.given_up {
                continue;
            }
            path.started.get_or_insert(now);
            path.evidence.attempts += 1;
            match answer.as_ref().map(|addresses| path.target.resolved(addresses)) {
                Err(reason) => self.fail(index, Outcome::Unresolved(reason.clone()), now),
                Ok(targets) if targets.is_empty() => {
                    let reason = "it has no address of the family in NCCL_SOCKET_FAMILY";
                    self.fail(index, Outcome::Unresolved(reason.into()), now);
                }
                Ok(targets) => {
                    path.has_resolved = true;
                    path.schedule_retry(None, self.options.retry, now);
                    targets.into_iter().for_each(|target| self.add_paths(target, Some(host)));
                }
            }
        }
        self.next_start = self.next_start.min(now);
    }
}
