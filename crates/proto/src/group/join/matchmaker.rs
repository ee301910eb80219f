//! The root: it tells each host's leader whom to attach to, and repeats a verdict to latecomers.

use std::io::IoSlice;

use bytes::Bytes;

use super::roster::duplicate_rank;
use crate::error::{Party, Phase};
use crate::group::limits::{FAN_OUT, MAX_ADDRESSES, MAX_FAN_OUT, MAX_RANKS};
use crate::group::link::{Links, Role, State};
use crate::group::wire::{Control, Item, Kind};
use crate::group::{Action, Answer, Contact, GroupId, LinkId, Machine, Map, PeerId};
use crate::{Cause, Error};

/// How many other parents a leader tries before it settles on the top.
const DETOURS: usize = 2;
const TOP: usize = 0;

/// The state machine of the root. It keeps a link only to the top, and to leaders on their way in.
pub struct Matchmaker {
    links: Links,
    /// In the order that they registered. Each hangs under an earlier one, so there is no cycle.
    leaders: Vec<Leader>,
    registered: Map<LinkId, usize>,
    reuses_address: bool,
    /// The leaders that wait to hear what the top's listener sees.
    askers: Vec<LinkId>,
    verdict: Option<Error>,
    done: bool,
}

struct Leader {
    contact: Contact,
    link: Option<LinkId>,
    parent: usize,
    children: usize,
    detours: usize,
    /// Someone could not reach it, so it is offered as no one's second choice.
    suspect: bool,
}

impl Matchmaker {
    /// The rank that a root answers as when it is not in rank 0's `init`.
    pub const NO_RANK: u32 = u32::MAX - 1;

    /// With `reuses_address`, no rank is released until the root has stopped listening.
    pub fn new(reuses_address: bool) -> Self {
        Self {
            links: Links::default(),
            leaders: Vec::new(),
            registered: Map::default(),
            reuses_address,
            askers: Vec::new(),
            verdict: None,
            done: false,
        }
    }

    /// Whether the join has succeeded, so that the root has no more to do.
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Why the join failed, if it has.
    pub fn verdict(&self) -> Option<&Error> {
        self.verdict.as_ref()
    }

    /// Whether any leader has come.
    pub fn has_begun(&self) -> bool {
        !self.leaders.is_empty()
    }

    /// Ends the join with this verdict, unless it has ended.
    pub fn fail(&mut self, error: Error) {
        if self.verdict.is_none() && !self.done {
            self.verdict = Some(error);
            self.links.select(|_| true).into_iter().for_each(|link| self.tell_verdict(link));
        }
    }

    fn tell_verdict(&mut self, link: LinkId) {
        if let Some(error) = self.verdict.clone() {
            self.links.send(link, &Control::Fail { group: GroupId::WORLD, error, dead: None });
        }
    }

    /// Every rank is in, so whoever still waits for us claims a rank that is taken. A leader that
    /// has attached no longer listens.
    fn turn_away(&mut self, link: LinkId) {
        let rank = self.links.get(link).map(|link| link.peer.rank);
        let late = self.registered.remove(&link).map(|index| self.leaders[index].contact.party());
        let first = Party { rank, ..Party::default() };
        let error = duplicate_rank(first.clone(), late.unwrap_or(first));
        self.links.finish(link, &Control::Fail { group: GroupId::WORLD, error, dead: None });
    }

    /// Returns whether the message has a place here.
    fn handle_control(&mut self, link: LinkId, control: Control) -> bool {
        match (control, self.registered.get(&link).copied()) {
            (Control::Attached | Control::Goodbye, _) => self.drop_link(link),
            _ if self.verdict.is_some() || self.done => {}
            (Control::Fail { error, .. }, _) => self.fail(error),
            (Control::Register(contact), None) => return self.register(link, contact),
            (Control::Unreachable(error), Some(index @ 1..)) => self.reassign(index, error),
            (Control::Answer { answer, .. }, Some(TOP)) => self.relay(answer),
            (Control::Done, Some(TOP)) => {
                self.done = true;
                self.links.act(Action::StopListening);
                self.drop_link(link);
                self.links.select(|_| true).into_iter().for_each(|link| self.turn_away(link));
            }
            _ => return false,
        }
        true
    }

    fn register(&mut self, link: LinkId, contact: Contact) -> bool {
        let index = self.leaders.len();
        if index >= MAX_RANKS as usize || contact.addresses.len() > MAX_ADDRESSES {
            return false;
        }
        let leader = Leader {
            contact,
            link: Some(link),
            parent: TOP,
            children: 0,
            detours: 0,
            suspect: false,
        };
        self.leaders.push(leader);
        self.registered.insert(link, index);
        if index == TOP {
            self.links.send(link, &Control::Top { await_close: self.reuses_address });
        } else {
            // Only detours can have filled the parent that is due.
            let parent =
                ((index - 1) / FAN_OUT..index).find(|&i| self.leaders[i].children < MAX_FAN_OUT);
            self.attach(index, parent.unwrap_or(TOP));
        }
        true
    }

    fn attach(&mut self, index: usize, parent: usize) {
        self.leaders[index].parent = parent;
        self.leaders[parent].children += 1;
        self.tell(index, &Control::Attach(self.leaders[parent].contact.clone()));
    }

    fn reassign(&mut self, index: usize, error: Error) {
        self.tell(TOP, &Control::Unreachable(error));
        let Leader { parent, detours, link, .. } = self.leaders[index];
        self.leaders[parent].suspect = true;
        let usable = |leader: &Leader| !leader.suspect && leader.children < MAX_FAN_OUT;
        // One that is still linked to us has not attached, and may never.
        let attached = |i: usize| i == TOP || self.leaders[i].link.is_none();
        let other = (0..index).find(|&i| usable(&self.leaders[i]) && attached(i));
        let next = other.filter(|_| detours < DETOURS).unwrap_or(TOP);
        if next != parent && self.leaders[next].children < MAX_FAN_OUT {
            self.leaders[parent].children -= 1;
            self.leaders[index].detours += 1;
            self.attach(index, next);
        } else if parent == TOP {
            self.askers.retain(|&asker| Some(asker) != link);
            self.askers.extend(link);
            let (origin, target) =
                (self.leaders[index].contact.id.rank, self.leaders[TOP].contact.id.rank);
            self.tell(TOP, &Control::Ask { origin, target });
        }
    }

    fn relay(&mut self, answer: Answer) {
        let target = self.leaders[TOP].contact.id.rank;
        let control = Control::Answer { origin: target, target, answer };
        std::mem::take(&mut self.askers)
            .into_iter()
            .for_each(|link| self.links.send(link, &control));
    }

    fn tell(&mut self, index: usize, control: &Control) {
        if let Some(link) = self.leaders[index].link {
            self.links.send(link, control);
        }
    }

    fn drop_link(&mut self, link: LinkId) {
        if let Some(index) = self.registered.remove(&link) {
            self.leaders[index].link = None;
        }
        self.askers.retain(|&asker| asker != link);
        self.links.close(link);
    }

    fn lose(&mut self, link: LinkId, cause: Cause, what: &str, note: &str) {
        let Some(rank) = self.links.get(link).map(|link| link.peer.rank) else { return };
        let known = self.registered.get(&link).map(|&index| self.leaders[index].contact.party());
        let peer = known.unwrap_or(Party { rank: Some(rank), ..Party::default() });
        self.drop_link(link);
        let error = Error::new(cause, format!("{peer} {what} during the join"))
            .with_phase(Phase::Join)
            .with_note(note)
            .with_advice(format!("read rank {rank}'s own output and exit status"));
        self.fail(error.with_peer(peer));
    }
}

impl Machine for Matchmaker {
    fn handle_accept(&mut self, caller: PeerId) -> LinkId {
        let link = self.links.add(caller, Role::Direct, State::Open);
        if self.done {
            self.turn_away(link);
        }
        self.tell_verdict(link);
        link
    }

    fn handle_bytes(&mut self, id: LinkId, mut bytes: &[u8], owner: Option<&Bytes>) {
        while let Some(link) = self.links.get_mut(id) {
            let understood = match link.decoder.next(&mut bytes, owner) {
                Ok(None) => return,
                Ok(Some(Item::Frame(header, payload))) if header.kind == Kind::Control => {
                    Control::parse(&payload).is_ok_and(|control| self.handle_control(id, control))
                }
                _ => false,
            };
            if !understood {
                let note = "it passed the handshake, and then sent what no rank sends to the root";
                self.lose(id, Cause::NotAPeer, "broke the protocol", note);
            }
        }
    }

    fn handle_end(&mut self, link: LinkId, error: Option<Error>) {
        if let Some(error) = error.filter(|error| error.cause != Cause::PeerExited) {
            self.fail(error);
        }
        self.lose(
            link,
            Cause::PeerExited,
            "exited",
            "its connection to the root ended, with no goodbye",
        );
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.links.poll_action()
    }

    fn poll_writable(&mut self) -> Option<LinkId> {
        self.links.poll_writable()
    }

    fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize) {
        if let Some(link) = self.links.get_mut(link) {
            link.outbox.flush(write);
        }
        self.links.note_flushed(link);
    }
}
