//! The join: one tree, built while ranks arrive.
//!
//! A host's ranks hang under its leader. The leader registers with the root, which names its
//! parent. Check-ins flow up to the top as they come, and the table flows down once all are in.

mod roll_call;
mod roster;
mod top;
mod uplink;
mod verdict;

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;

use self::roll_call::OnComplete;
use self::top::{MALFORMED, Top};
use self::uplink::Uplink;
use self::verdict::Verdicts;
use super::context::Context;
use super::directory::{Members, Table};
use super::election::Elected;
use super::fault::{CallFault, JoinFault};
use super::ids::{GroupId, PeerId, RequestId};
use super::limits::CHUNK;
use super::machine::Action;
use super::net::NetEvent;
use super::request::{Due, Outcome, Work};
use super::timer::Timer;
use super::timer::timeouts::{FIRST_HAND, LINK_CHECK};
use super::wire::*;
use crate::error::Party;
use crate::{Cause, Error, RankSet};

const ROOT: PeerId = PeerId::ROOT;
const WORLD: GroupId = GroupId::WORLD;

pub(super) struct Join {
    request: RequestId,
    /// Our settings, until our check-in carries them.
    agreed: Vec<(String, String)>,
    has_rival: bool,
    tree: Tree,
    /// Check-ins that wait to go up, in frames' worths.
    batches: Vec<Vec<u8>>,
    verdicts: Verdicts,
    early: Vec<Early>,
    /// There once the join can end.
    table: Option<(Table, Bytes)>,
}

/// Our place in the tree.
struct Tree {
    uplink: Uplink,
    top: Option<Top>,
    children: Vec<PeerId>,
    /// Those of them that lead other hosts.
    leaders_below: Vec<PeerId>,
}

/// What has come from a rank that already has the table, and waits until we do.
pub(super) enum Early {
    Frame(PeerId, Frame<'static>),
    Loss(NetEvent),
}

impl Join {
    pub(super) fn start(cx: &mut Context, mut agreed: Vec<(String, String)>) -> Self {
        agreed.sort();
        agreed.dedup_by(|next, first| next.0 == first.0);
        let request = cx.start(WORLD, Work::Join, None);
        cx.timers().set_after(Timer::JoinLinks, LINK_CHECK);
        Self {
            request,
            agreed,
            has_rival: false,
            tree: Tree {
                uplink: Uplink::Unknown,
                top: None,
                children: Vec::new(),
                leaders_below: Vec::new(),
            },
            batches: Vec::new(),
            verdicts: Verdicts::new(request),
            early: Vec::new(),
            table: None,
        }
    }

    pub(super) fn request(&self) -> RequestId {
        self.request
    }

    pub(super) fn missing(&self) -> RankSet {
        self.tree.top.as_ref().map_or_else(|| self.verdicts.missing().clone(), Top::missing)
    }

    /// Whether [`finish`](Self::finish) is due.
    pub(super) fn has_table(&self) -> bool {
        self.table.is_some()
    }

    pub(super) fn handle_election(&mut self, cx: &mut Context, elected: Elected, has_root: bool) {
        match elected {
            Elected::Leader { has_rival } => {
                cx.net().trace(format_args!("leads its host"));
                self.has_rival = has_rival;
                self.tree.uplink = Uplink::Registering;
                if has_root {
                    cx.net_mut().sender(ROOT);
                } else {
                    self.become_top(cx, false).expect("our own check-in is well formed");
                }
            }
            Elected::Follower { link, leader, pid } => {
                let host = cx.directory().me().host.clone();
                cx.net_mut().directory_mut().add_neighbour(Contact {
                    id: leader,
                    host,
                    pid,
                    ..Contact::default()
                });
                cx.net_mut().adopt(link, leader);
                cx.net_mut().join_tree(leader);
                self.tree.uplink = Uplink::Attached { parent: leader, via_root: false };
                self.check_in(cx, Place { leader: leader.rank, ..Place::default() });
            }
        }
    }

    /// The first dial of the root has connected, at this address.
    pub(super) fn register(
        &self,
        cx: &mut Context,
        root: Option<IpAddr>,
        own: Option<Result<Vec<IpAddr>, Error>>,
    ) {
        match own {
            Some(Err(error)) => return cx.fail(WORLD, cx.error(CallFault::Own(error))),
            Some(Ok(addresses)) => cx.net_mut().directory_mut().set_addresses(addresses),
            None => {}
        }
        self.tree.uplink.register(cx, root);
    }

    /// Called when the driver has no more input, so that one frame carries all that has come.
    pub(super) fn forward_check_ins(&mut self, cx: &mut Context) {
        if !self.batches.is_empty()
            && let Some(sender) =
                self.tree.uplink.parent().and_then(|parent| cx.net_mut().sender(parent))
        {
            for batch in self.batches.drain(..) {
                sender.push(Header::new(Kind::CheckIns, WORLD, 0), &[&batch]);
            }
        }
    }

    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context,
        from: PeerId,
        frame: Frame,
    ) -> Result<(), Violation> {
        let is_outside_tree =
            from != ROOT && cx.net().peer(from).is_some_and(|peer| !peer.is_in_tree());
        if is_outside_tree && needs_table(&frame) {
            cx.hold_early(frame.len())?;
            self.early.push(Early::Frame(from, frame.into_owned()));
            return Ok(());
        }
        let Some(frame) = cx.net_mut().handle_frame(from, frame)? else { return Ok(()) };
        let is_parent = self.tree.uplink.parent() == Some(from);
        match frame {
            _ if from == ROOT && !self.tree.uplink.needs_root() => {}
            Frame::Control(Control::Group(GroupMessage::Fail { group: WORLD, error, .. })) => {
                cx.fail(WORLD, error)
            }
            Frame::Control(Control::Root(message)) if from == ROOT => {
                self.handle_root(cx, message)?
            }
            Frame::Control(Control::Join(message)) if from != ROOT => {
                self.handle_tree(cx, from, is_parent, message)?
            }
            Frame::Data(header, table) if header.kind() == Kind::Table && is_parent => {
                self.take_table(cx, table.keep())?
            }
            Frame::Data(header, check_ins)
                if header.kind() == Kind::CheckIns && !is_parent && from != ROOT =>
            {
                if is_outside_tree {
                    self.add_child(cx, from, &check_ins)?;
                }
                self.pass_up(cx, &check_ins)?;
            }
            _ => return Err(Violation("a frame that has no place in the join")),
        }
        Ok(())
    }

    pub(super) fn handle_event(&mut self, cx: &mut Context, event: NetEvent) {
        match event {
            NetEvent::Connected(peer) => {
                let Some(place) = self.tree.uplink.handle_connected(cx, peer) else { return };
                cx.net().trace(format_args!("has attached to {peer}"));
                self.check_in(cx, place);
                // The parent is written to first, so that one of the two always sees us die.
                self.forward_check_ins(cx);
                if !place.via_root {
                    cx.net_mut().say_goodbye(ROOT);
                }
            }
            NetEvent::Unreachable(peer, trouble) => {
                self.tree.uplink.handle_unreachable(cx, peer, trouble)
            }
            NetEvent::ListenerSeen(answer) => {
                cx.net_mut().send(ROOT, RootMessage::TopAnswers(answer))
            }
            // That rank has the table, so whether it said goodbye is among what it has sent.
            NetEvent::Lost { peer, .. }
                if self
                    .early
                    .iter()
                    .any(|it| matches!(it, Early::Frame(from, _) if *from == peer)) =>
            {
                self.early.push(Early::Loss(event));
            }
            NetEvent::Lost { peer, error, .. } | NetEvent::Gone(peer, error) => {
                self.handle_loss(cx, peer, error)
            }
            NetEvent::Left(peer) => {
                self.handle_loss(cx, peer, cx.error(CallFault::SaidGoodbye(peer.rank)))
            }
            _ => {}
        }
    }

    pub(super) fn handle_timer(&mut self, cx: &mut Context, timer: Timer) {
        match timer {
            Timer::Request(id) => {
                let now = cx.now();
                let due = cx.requests_mut().clock_mut(id).due(now);
                cx.schedule_check(id);
                match due {
                    Due::Nothing => {}
                    Due::Warning => self.verdicts.warn(cx, &self.tree),
                    Due::Deadline => self.handle_overdue(cx),
                }
            }
            // A join waits on all its links.
            Timer::JoinLinks => {
                cx.timers().set_after(timer, LINK_CHECK);
                let waited = self.verdicts.waited(cx);
                for peer in cx
                    .net()
                    .peers()
                    .filter(|(_, it)| it.is_established())
                    .map(|it| it.0)
                    .collect::<Vec<_>>()
                {
                    cx.net_mut().watch(peer, waited);
                }
            }
            Timer::RollCall => self.verdicts.end_roll_call(cx, &self.tree),
            Timer::JoinVerdict => self.verdicts.give_pending(cx),
            _ => {}
        }
    }

    /// Ends the join here, and passes the table down. Returns what had come ahead of it.
    pub(super) fn finish(self, cx: &mut Context) -> Vec<Early> {
        let (table, bytes) = self.table.expect("`has_table` comes first");
        Self::stop_timers(cx);
        cx.net().trace(format_args!("has the table"));
        cx.net_mut().act(Action::StopListening);
        cx.net_mut().set_table(table.clone());
        // Other hosts come first, as they have further to pass things on.
        let mut neighbours: Vec<PeerId> =
            self.tree.uplink.parent().into_iter().chain(self.tree.children).collect();
        neighbours.retain(|&peer| cx.directory().holds(peer));
        neighbours.sort_by_cached_key(|peer| cx.directory().is_on_this_host(peer.rank));
        for &child in neighbours.iter().filter(|&&peer| Some(peer) != self.tree.uplink.parent()) {
            if let Some(sender) = cx.net_mut().sender(child) {
                sender.push_shared(Header::new(Kind::Table, WORLD, 0), &bytes);
                sender.mark_needed();
            }
        }
        for peer in cx.net().peers().map(|(peer, _)| peer).collect::<Vec<_>>() {
            turn_away_if_stray(cx, peer);
        }
        if table.is_on_root(cx.rank()) {
            cx.net_mut().keep_alive(ROOT);
        } else {
            cx.net_mut().say_goodbye(ROOT);
        }
        let members = Arc::new(Members::world(table, cx.rank()));
        let neighbours = neighbours.into_iter().map(|peer| peer.rank).collect();
        cx.groups_mut().make(WORLD, members.clone(), neighbours, Vec::new());
        cx.complete(self.request, Ok(Outcome::of_group(WORLD, members)));
        self.early
    }

    pub(super) fn stop_timers(cx: &mut Context) {
        for timer in [Timer::JoinLinks, Timer::RollCall, Timer::JoinVerdict] {
            cx.timers().stop(timer);
        }
    }

    fn handle_root(&mut self, cx: &mut Context, message: RootMessage) -> Result<(), Violation> {
        match (message, &mut self.tree.top) {
            (RootMessage::Top { await_close }, None)
                if matches!(self.tree.uplink, Uplink::Registering) =>
            {
                self.become_top(cx, await_close)?;
            }
            // It is the root of an earlier join, and listens only for a link that it has lost.
            (RootMessage::Closed, None) if matches!(self.tree.uplink, Uplink::Registering) => {
                cx.net_mut().forget(ROOT);
                cx.net_mut().directory_mut().set_root(None);
                cx.net_mut().sender(ROOT);
            }
            (RootMessage::Closed, top) => {
                if let Some(table) = top.as_mut().and_then(Top::handle_root_closed) {
                    self.take_table(cx, table)?;
                }
            }
            (RootMessage::AskTop, Some(_)) => cx.net_mut().inspect_listener(),
            (RootMessage::Unreachable(trouble), Some(top)) => top.note_straggler(trouble),
            (message, _) => self.tree.uplink.handle_root(cx, message)?,
        }
        Ok(())
    }

    fn handle_tree(
        &mut self,
        cx: &mut Context,
        from: PeerId,
        is_parent: bool,
        message: JoinMessage,
    ) -> Result<(), Violation> {
        match (message, is_parent) {
            (JoinMessage::Overdue, false) => {
                cx.net_mut().send(from, JoinMessage::Heard);
                self.handle_overdue(cx);
            }
            (JoinMessage::Present(silence), false) => {
                self.verdicts.handle_present(cx, from, silence)
            }
            (JoinMessage::Heard, true) => self.verdicts.handle_parent_heard(cx),
            (JoinMessage::Warning(warning), true) => {
                self.verdicts.pass_warning(cx, &self.tree, warning)
            }
            (JoinMessage::RollCall { level }, true) => {
                self.verdicts.call_roll(cx, &self.tree, level, OnComplete::Answer)
            }
            _ => return Err(Violation("a message that goes the other way in the tree")),
        }
        Ok(())
    }

    fn handle_overdue(&mut self, cx: &mut Context) {
        self.forward_check_ins(cx);
        self.verdicts.handle_overdue(cx, &self.tree);
    }

    fn handle_loss(&mut self, cx: &mut Context, peer: PeerId, mut error: Error) {
        let (has_exited, was_heard) = (
            error.cause == Cause::PeerExited,
            cx.net().peer(peer).is_some_and(|it| it.was_heard()),
        );
        if peer != ROOT {
            if has_exited && !was_heard && self.tree.uplink.parent() == Some(peer) {
                error = error.with_note(format!("it had sent nothing, so it is also possible that the job ran with another process as rank {}", cx.rank()));
            }
            return cx.fail(WORLD, error);
        }
        if let Some(table) = self.tree.top.as_mut().and_then(Top::handle_root_closed) {
            self.take_table(cx, table).expect("our own table is well formed");
        } else if self.tree.uplink.needs_root() && has_exited {
            self.verdicts.fail_after(cx, FIRST_HAND, error.clone());
        } else if self.tree.uplink.needs_root() {
            cx.fail(WORLD, error.clone());
        }
        cx.net_mut().close(ROOT, Some(&error));
    }

    fn become_top(&mut self, cx: &mut Context, awaits_close: bool) -> Result<(), Violation> {
        cx.net().trace(format_args!("tops the tree"));
        self.tree.uplink = Uplink::Top;
        self.check_in(cx, Place { leader: cx.rank(), ..Place::default() });
        self.tree.top = Some(Top::new(cx.directory().nranks(), awaits_close, self.has_rival));
        std::mem::take(&mut self.batches).iter().try_for_each(|batch| self.pass_up(cx, batch))
    }

    /// Puts our own check-in before those of our host.
    fn check_in(&mut self, cx: &Context, place: Place) {
        let (contact, nranks) = (cx.directory().me().clone(), cx.directory().nranks());
        let mut own = Vec::new();
        encode(
            &Arrival { contact, place, nranks, agreed: std::mem::take(&mut self.agreed) },
            &mut own,
        );
        for batch in std::mem::replace(&mut self.batches, vec![own]) {
            self.queue(&batch);
        }
    }

    fn add_child(
        &mut self,
        cx: &mut Context,
        child: PeerId,
        check_ins: &[u8],
    ) -> Result<(), Violation> {
        let (contact, place): (Contact, Place) =
            postcard::from_bytes(check_ins).or(Err(MALFORMED))?;
        self.tree.children.push(child);
        self.tree.leaders_below.extend(place.parent.map(|_| child));
        cx.net_mut().directory_mut().add_neighbour(Contact { id: child, ..contact });
        cx.net_mut().join_tree(child);
        Ok(())
    }

    fn pass_up(&mut self, cx: &mut Context, check_ins: &[u8]) -> Result<(), Violation> {
        match &mut self.tree.top {
            Some(top) => {
                top.enrol(cx, check_ins)?.map_or(Ok(()), |table| self.take_table(cx, table))
            }
            None => {
                self.queue(check_ins);
                Ok(())
            }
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

    fn take_table(&mut self, cx: &mut Context, bytes: Bytes) -> Result<(), Violation> {
        let (table, me) =
            (Table::parse(bytes.clone(), cx.directory().nranks())?, cx.directory().me().id);
        if table.peer_id(me.rank) == Some(me) {
            self.table = Some((table, bytes));
        } else {
            let first = table.contact(me.rank).unwrap_or_default().party();
            cx.fail(
                WORLD,
                cx.error(JoinFault::DuplicateRank { first, second: cx.directory().local_party() }),
            );
        }
        Ok(())
    }
}

/// Tells a process that is not in the table why, and drops it. Returns whether `peer` is one.
pub(super) fn turn_away_if_stray(cx: &mut Context, peer: PeerId) -> bool {
    let is_stray = peer != ROOT && !cx.directory().holds(peer);
    if is_stray {
        let second = Party { rank: Some(peer.rank), ..Party::default() };
        let error =
            cx.error(JoinFault::DuplicateRank { first: cx.directory().party(peer.rank), second });
        cx.net_mut().send_if_open(
            peer,
            &GroupMessage::Fail { group: WORLD, error: error.clone(), dead: None }.into(),
        );
        cx.net_mut().close(peer, Some(&error));
    }
    is_stray
}

/// Whether only a rank that has the table sends such a frame on a channel outside the tree.
fn needs_table(frame: &Frame) -> bool {
    match frame {
        Frame::Data(header, _) => header.kind() != Kind::CheckIns,
        Frame::Control(Control::Group(GroupMessage::Fail { group, .. })) => *group != WORLD,
        Frame::Control(Control::Channel(message)) => {
            matches!(message, ChannelMessage::Goodbye | ChannelMessage::Hangup(_))
        }
        Frame::Control(_) => true,
    }
}
