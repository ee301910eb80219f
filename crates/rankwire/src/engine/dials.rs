//! The dials in progress. Each retries by itself, and the node decides when to give it up.

use std::collections::BTreeSet;
use std::time::Instant;

use foldhash::HashMap;
use rankwire_proto::Result;
use rankwire_proto::group::{self, DialState, LinkId, PeerId};
use rankwire_socket::{Connection, Dial, Event, Poller};

use super::rendezvous::Rendezvous;
use crate::driver::Key;

#[derive(Default)]
pub(super) struct Dials {
    by_link: HashMap<LinkId, Dialling>,
    deadlines: BTreeSet<(Instant, LinkId)>,
}

struct Dialling {
    dial: Dial,
    is_root: bool,
    deadline: Option<Instant>,
    /// The node has heard that its attempts fail.
    has_failed: bool,
}

/// What the node must hear of a dial.
pub(super) enum Progress {
    Connected { connection: Box<Connection>, is_root: bool, finding: Option<rankwire_proto::Error> },
    Failing(Box<DialState>),
}

impl Dials {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub(super) fn due(&self, now: Instant) -> Vec<LinkId> {
        self.deadlines
            .iter()
            .take_while(|&&(deadline, _)| deadline <= now)
            .map(|&(_, link)| link)
            .collect()
    }

    /// Adds a dial, which opens its first socket when it is advanced.
    pub(super) fn add(
        &mut self,
        link: LinkId,
        target: &group::Target,
        me: PeerId,
        rendezvous: &Rendezvous,
        poller: &Poller,
    ) -> Result<()> {
        let mut dial = Dial::new(rendezvous.targets(target), &rendezvous.dial_options(target, me));
        dial.register(poller, Key::Link(link).into())?;
        let is_root = matches!(target, group::Target::Root(..));
        self.by_link.insert(link, Dialling { dial, is_root, deadline: None, has_failed: false });
        Ok(())
    }

    pub(super) fn add_target(
        &mut self,
        link: LinkId,
        target: &group::Target,
        rendezvous: &Rendezvous,
    ) {
        if let Some(dialling) = self.by_link.get_mut(&link) {
            for target in rendezvous.targets(target) {
                dialling.dial.add_target(target);
            }
        }
    }

    pub(super) fn remove(&mut self, link: LinkId) {
        if let Some(Dialling { deadline: Some(deadline), .. }) = self.by_link.remove(&link) {
            self.deadlines.remove(&(deadline, link));
        }
    }

    pub(super) fn advance(
        &mut self,
        link: LinkId,
        event: Option<&Event>,
        now: Instant,
        rendezvous: &Rendezvous,
    ) -> Option<Progress> {
        let dialling = self.by_link.get_mut(&link)?;
        let progress = match dialling.dial.advance(event, now) {
            Ok(None) => {
                if let Some(earlier) =
                    std::mem::replace(&mut dialling.deadline, dialling.dial.deadline())
                {
                    self.deadlines.remove(&(earlier, link));
                }
                self.deadlines.extend(dialling.deadline.map(|deadline| (deadline, link)));
                // A rank that has left should fail its callers at once. The root may just be late.
                let is_news =
                    !dialling.has_failed && !dialling.is_root && dialling.dial.cause(now).is_some();
                dialling.has_failed |= is_news;
                return is_news.then(|| Progress::Failing(dialling.state(false, now, rendezvous)));
            }
            Ok(Some(connection)) => {
                let (is_root, finding) = (dialling.is_root, dialling.dial.take_finding());
                Progress::Connected { connection: Box::new(connection), is_root, finding }
            }
            Err(_) => Progress::Failing(dialling.state(true, now, rendezvous)),
        };
        self.remove(link);
        Some(progress)
    }

    pub(super) fn inspect(
        &self,
        link: LinkId,
        now: Instant,
        rendezvous: &Rendezvous,
    ) -> Option<Box<DialState>> {
        Some(self.by_link.get(&link)?.state(false, now, rendezvous))
    }
}

impl Dialling {
    fn state(&self, is_over: bool, now: Instant, rendezvous: &Rendezvous) -> Box<DialState> {
        let evidence = self.dial.evidence(now);
        let root = self.is_root.then(|| rendezvous.root_facts(&evidence));
        Box::new(DialState { evidence, awaits_reply: self.dial.awaits_reply(), is_over, root })
    }
}
