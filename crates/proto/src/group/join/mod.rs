//! The join: one tree, built while ranks arrive.
//!
//! A host's ranks hang under its leader. The leader registers with the root, which names its
//! parent. Check-ins flow up to the top as they come, and the table flows down once all are in.

mod matchmaker;
mod release;
mod roll_call;
mod roster;
mod verdict;

use bytes::Bytes;

pub use self::matchmaker::Matchmaker;
use self::roll_call::{RollCall, Sequel};
use self::roster::{Arrival, Roster};
use self::verdict::Grace;
use super::buffer::Buffer;
use super::limits::{CHUNK, MAX_ADDRESSES};
use super::link::{Role, State};
use super::node::Group;
use super::request::Work;
use super::table::Place;
use super::wire::{Control, Header, Kind, Payload, Violation, encode};
use super::{Action, Contact, GroupId, LinkId, Map, Node, PeerId, RequestId, Target};
use crate::error::Party;
use crate::{Error, RankSet};

pub(super) struct Join {
    request: RequestId,
    nranks: u32,
    agreed: Vec<(String, String)>,
    root: Option<LinkId>,
    parent: Option<LinkId>,
    /// Who is next to us in the tree.
    neighbours: Map<u32, Contact>,
    /// The links to the leaders of other hosts that hang under us.
    leaders_below: Vec<LinkId>,
    /// Check-ins that wait to go up, in frames' worths.
    batches: Vec<Vec<u8>>,
    top: Option<Top>,
    /// What ranks that already have the table have sent us. `None` is the end of the link.
    deferred: Vec<(LinkId, Option<(Header, Bytes)>)>,
    /// Why an earlier parent could not be reached.
    trouble: Option<Error>,
    /// Who was missing, or silent, when the top last said.
    missing: RankSet,
    grace: Option<Grace>,
    roll_call: Option<RollCall>,
}

struct Top {
    roster: Roster,
    await_close: bool,
    /// The table, while the root has yet to close.
    table: Option<Bytes>,
    /// Why a leader that has registered cannot attach.
    stragglers: Vec<Error>,
}

impl Join {
    pub(super) fn party(&self, rank: u32) -> Option<Party> {
        self.neighbours.get(&rank).map(Contact::party)
    }

    pub(super) fn missing(&self) -> RankSet {
        self.top.as_ref().map_or_else(|| self.missing.clone(), |top| top.roster.missing())
    }

    /// Once the path to this parent works, that to an earlier one no longer explains the wait.
    pub(super) fn path_is_clear(&mut self, link: LinkId) {
        if self.parent == Some(link) {
            self.trouble = None;
        }
    }

    fn queue(&mut self, check_ins: &[u8]) {
        match self.batches.last_mut() {
            Some(batch) if batch.len() + check_ins.len() <= CHUNK => {
                batch.extend_from_slice(check_ins)
            }
            _ => self.batches.push(check_ins.to_vec()),
        }
    }
}

impl Node {
    /// This rank is the first on its host. It dials the root.
    pub fn lead(&mut self) {
        if let Some(join) = &mut self.join {
            join.root = Some(self.links.dial(Target::Root, Role::Root));
        }
    }

    /// This rank is the first on the only host, so it tops the tree and needs no root.
    pub fn lead_alone(&mut self) {
        if let Err(violation) = self.become_top(false) {
            self.peer_violated(self.me.id.rank, violation);
        }
    }

    /// This rank has a connection to its host's leader.
    pub fn follow(&mut self, leader: PeerId, pid: u32) -> LinkId {
        let link = self.links.add(leader, Role::Tree, State::Open);
        if let Some(join) = &mut self.join {
            join.parent = Some(link);
            let contact =
                Contact { id: leader, host: self.me.host.clone(), pid, ..Contact::default() };
            join.neighbours.insert(leader.rank, contact);
        }
        self.check_in(Place { leader: leader.rank, parent: None });
        self.tell_failures(link);
        link
    }

    /// Sets what a leader advertises, before it reports its dial of the root as connected.
    pub fn set_addresses(&mut self, mut addresses: Vec<std::net::IpAddr>) {
        addresses.truncate(MAX_ADDRESSES);
        self.me.addresses = addresses;
    }

    pub(super) fn start_join(
        &mut self,
        nranks: u32,
        mut agreed: Vec<(String, String)>,
    ) -> RequestId {
        agreed.sort();
        agreed.dedup_by(|next, first| next.0 == first.0);
        let request = self.add_request(GroupId::WORLD, Work::Join, Buffer::default());
        self.groups.insert(GroupId::WORLD, Box::new(Group { handles: 1, ..Group::default() }));
        self.join = Some(Box::new(Join {
            request,
            nranks,
            agreed,
            root: None,
            parent: None,
            neighbours: Map::default(),
            leaders_below: Vec::new(),
            batches: Vec::new(),
            top: None,
            deferred: Vec::new(),
            trouble: None,
            missing: RankSet::default(),
            grace: None,
            roll_call: None,
        }));
        request
    }

    /// The join, while it has neither ended nor failed.
    fn joining(&mut self) -> Option<&mut Join> {
        let alive = self.groups.get(&GroupId::WORLD).is_some_and(|world| world.failure.is_none());
        self.join.as_deref_mut().filter(|_| alive)
    }

    pub(super) fn join_link_opened(&mut self, link: LinkId) {
        let Some(join) = self.joining() else { return };
        if join.root == Some(link) {
            return self.links.send(link, &Control::Register(self.me.clone()));
        }
        let root = join.root.take();
        let parent = self.links.get(link).map(|link| link.peer.rank);
        self.check_in(Place { leader: self.me.id.rank, parent });
        // The parent's link is written first, so that one of the two always sees us die.
        if let Some(root) = root {
            self.links.finish(root, &Control::Attached);
        }
    }

    fn check_in(&mut self, place: Place) {
        let contact = self.me.clone();
        let Some(join) = self.joining() else { return };
        let arrival = Arrival {
            contact,
            place,
            nranks: join.nranks,
            agreed: std::mem::take(&mut join.agreed),
        };
        let mut own = Vec::new();
        encode(&arrival, &mut own);
        let waiting = std::mem::replace(&mut join.batches, vec![own]);
        waiting.iter().for_each(|batch| join.queue(batch));
    }

    /// Called when the driver has no more input, so that one frame carries all that has come.
    pub(super) fn forward_check_ins(&mut self) {
        let Some(join) = self.join.as_mut().filter(|join| !join.batches.is_empty()) else { return };
        let parent = join.parent.and_then(|parent| self.links.writer(parent));
        if let Some(link) = parent.filter(|link| link.state == State::Open) {
            for batch in std::mem::take(&mut join.batches) {
                link.outbox.push(Header::new(Kind::CheckIns, GroupId::WORLD, 0), &batch);
            }
        }
    }

    pub(super) fn handle_join_frame(
        &mut self,
        link: LinkId,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let control =
            (header.kind == Kind::Control).then(|| Control::parse(&payload)).transpose()?;
        let Some((from, role)) = self.links.get(link).map(|link| (link.peer.rank, link.role))
        else {
            return Ok(());
        };
        let Some(join) = self.joining() else {
            if let Some(Control::Goodbye) = control {
                self.links.close(link);
            }
            return Ok(());
        };
        let from_parent = join.parent == Some(link);
        match (header.kind, control) {
            (_, Some(Control::Fail { group: GroupId::WORLD, error, dead })) => {
                self.handle_fail(from, GroupId::WORLD, error, dead);
            }
            (_, Some(control)) if role == Role::Root => return self.handle_root(link, control),
            (Kind::Table, _) if from_parent => return self.release_ranks(payload.keep()),
            (Kind::CheckIns, _) if !from_parent && role != Role::Root => {
                return self.handle_check_ins(link, &payload);
            }
            (_, Some(Control::Overdue)) if !from_parent => self.handle_overdue(Some(link)),
            (_, Some(Control::Heard)) if from_parent => self.parent_heard(),
            (_, Some(Control::Warning(warning))) if from_parent => self.warn_ranks(warning),
            (_, Some(Control::RollCall { level })) if from_parent => {
                self.call_roll(level, Sequel::Answer);
            }
            (_, Some(Control::Present(silence))) if join.leaders_below.contains(&link) => {
                self.handle_present(link, silence);
            }
            _ if role == Role::Direct => {
                let len = payload.len();
                join.deferred.push((link, Some((header, payload.keep()))));
                self.hold_early(len)?;
            }
            _ => return Err(Violation("a frame that has no place in the join")),
        }
        Ok(())
    }

    fn handle_root(&mut self, link: LinkId, control: Control) -> Result<(), Violation> {
        let Some(join) = self.join.as_mut().filter(|join| join.root == Some(link)) else {
            return Ok(());
        };
        match (control, &mut join.top) {
            (Control::Top { await_close }, None) if join.parent.is_none() => {
                return self.become_top(await_close);
            }
            (Control::Attach(parent), None) => {
                if let Some(old) = join.parent {
                    join.trouble = self.links.get(old).and_then(|link| link.trouble.clone());
                    self.links.close(old);
                }
                join.neighbours.insert(parent.id.rank, parent.clone());
                join.parent = Some(self.links.dial(Target::Remote(parent), Role::Tree));
            }
            (Control::Answer { target, answer, .. }, None) => {
                self.links.act(Action::Answered(target, Box::new(answer)));
            }
            (Control::Ask { .. }, Some(_)) => self.links.act(Action::Asked(None)),
            (Control::Unreachable(error), Some(top)) => {
                top.stragglers.retain(|known| known.local.rank != error.local.rank);
                top.stragglers.push(error);
            }
            _ => return Err(Violation("a message that the root does not send")),
        }
        Ok(())
    }

    fn become_top(&mut self, await_close: bool) -> Result<(), Violation> {
        let party = self.local_party();
        let Some(join) = self.joining() else { return Ok(()) };
        let roster = Roster::new(join.nranks, party);
        join.top = Some(Top { roster, await_close, table: None, stragglers: Vec::new() });
        self.check_in(Place { leader: self.me.id.rank, parent: None });
        let batches = self.joining().map(|join| std::mem::take(&mut join.batches));
        batches.iter().flatten().try_for_each(|batch| self.enrol(batch))
    }

    fn handle_check_ins(&mut self, id: LinkId, check_ins: &[u8]) -> Result<(), Violation> {
        let (Some(join), Some(link)) = (&mut self.join, self.links.get_mut(id)) else {
            return Ok(());
        };
        if link.role != Role::Tree {
            link.role = Role::Tree;
            let (child, place): (Contact, Place) =
                postcard::from_bytes(check_ins).or(Err(MALFORMED))?;
            join.leaders_below.extend(place.parent.map(|_| id));
            join.neighbours.insert(link.peer.rank, child);
        }
        match join.top {
            Some(_) => self.enrol(check_ins),
            None => {
                join.queue(check_ins);
                Ok(())
            }
        }
    }

    /// Adds check-ins to the top's roster, and ends the join once that is full.
    fn enrol(&mut self, mut check_ins: &[u8]) -> Result<(), Violation> {
        let Some(Join { top: Some(top @ Top { table: None, .. }), root, .. }) = self.joining()
        else {
            return Ok(());
        };
        let root = *root;
        let mut enrolled = Ok(());
        while enrolled.is_ok() && !check_ins.is_empty() {
            let arrival;
            (arrival, check_ins) = postcard::take_from_bytes(check_ins).or(Err(MALFORMED))?;
            enrolled = top.roster.add(arrival);
        }
        if enrolled.is_ok() && !top.roster.is_full() {
            return Ok(());
        }
        match (enrolled.and_then(|()| top.roster.finish()), root) {
            (Err(verdict), _) => self.fail(GroupId::WORLD, verdict),
            (Ok(table), Some(root)) if top.await_close => {
                top.table = Some(table);
                self.links.send(root, &Control::Done);
            }
            (Ok(table), _) => return self.release_ranks(table),
        }
        Ok(())
    }
}

const MALFORMED: Violation = Violation("a malformed check-in");
