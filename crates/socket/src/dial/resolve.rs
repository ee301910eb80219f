//! Turning the names among a dial's targets into addresses.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_iface::{Node, Target};
use rankwire_proto::judge::Outcome;
use rankwire_proto::{log, printable};

use super::{Dial, LOOKUPS};
use crate::lookup::Lookup;
use crate::poller::Notifier;

/// A name's addresses, or why it has none.
type Resolved = Result<Vec<SocketAddr>, String>;

/// One lookup, which serves every target with its name. Its descriptor becomes readable when the
/// answer is in.
#[derive(Debug)]
pub(super) struct NameLookup {
    host: String,
    lookup: Lookup,
    answered: Arc<Notifier>,
}

impl NameLookup {
    fn start(host: &str) -> Result<Self, String> {
        let answered = Arc::new(Notifier::new().map_err(|error| error.evidence.notes.join("; "))?);
        let notifier = answered.clone();
        let target = Target { node: Node::Name(host.into()), port: None };
        let lookup = Lookup::start(target, move || notifier.raise())
            .map_err(|error| error.summary.clone())?;
        Ok(Self { host: host.into(), lookup, answered })
    }

    fn take_answer(&self) -> Option<Resolved> {
        let boilerplate = "failed to lookup address information: ";
        let answer = self.lookup.take_answer(Duration::ZERO)?;
        Some(answer.map_err(|error| error.to_string().replace(boilerplate, "")))
    }
}

impl AsFd for NameLookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.answered.as_fd()
    }
}

impl Dial {
    /// Starts to resolve the name of a path, unless that is under way.
    pub(super) fn look_up(&mut self, index: usize, now: Instant) {
        let host = self.paths[index].target.host().unwrap_or_default().to_owned();
        if self.lookups.iter().any(|lookup| lookup.host == host) {
            return;
        }
        match self.start_lookup(&host) {
            Ok(lookup) => self.lookups.push(lookup),
            Err(reason) => self.handle_resolved(&host, &Err(reason), now),
        }
    }

    pub(super) fn collect_lookups(&mut self, now: Instant) {
        for lookup in std::mem::take(&mut self.lookups) {
            match lookup.take_answer() {
                Some(answer) => self.handle_resolved(&lookup.host, &answer, now),
                None => self.lookups.push(lookup),
            }
        }
    }

    fn start_lookup(&self, host: &str) -> Result<NameLookup, String> {
        let lookup = NameLookup::start(host)?;
        if let Some(registration) = &self.registration {
            registration.add(lookup.as_fd(), LOOKUPS, false).map_err(|error| error.to_string())?;
        }
        Ok(lookup)
    }

    fn handle_resolved(&mut self, host: &str, answer: &Resolved, now: Instant) {
        if let Ok(addresses) = answer {
            log::debug!(
                "{} resolves to {:?}",
                printable(host),
                Vec::from_iter(addresses.iter().map(SocketAddr::ip))
            );
        }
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
                    for target in targets {
                        self.add_paths(target, Some(host));
                    }
                }
            }
        }
        self.next_start = self.next_start.min(now);
    }
}
