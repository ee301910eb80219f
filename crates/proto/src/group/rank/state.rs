//! A rank's phase, and the one place where input is routed to a component and events are drained.

use bytes::Bytes;

use crate::Cause;
use crate::group::buffer::{BufferId, Spans};
use crate::group::calls::Calls;
use crate::group::context::{Context, Event};
use crate::group::election::Election;
use crate::group::fault::{CallFault, JoinFault};
use crate::group::ids::{GroupId, LinkId, PeerId, RequestId};
use crate::group::join::{Early, Join, turn_away_if_stray};
use crate::group::leave::Leave;
use crate::group::machine::{Action, Report};
use crate::group::net::{NetEvent, Owner};
use crate::group::request::Work;
use crate::group::stall::Stalls;
use crate::group::timer::Timer;
use crate::group::timer::timeouts::STARVED;
use crate::group::wire::*;
use crate::group::{failure, subgroup};

const ROOT: PeerId = PeerId::ROOT;
const WORLD: GroupId = GroupId::WORLD;
/// A shorter place is filled by a copy, which costs less than a read of its own.
const WORTH_A_READ: usize = 8 << 10;

pub(super) struct Rank {
    pub cx: Context,
    pub calls: Calls,
    pub phase: Phase,
    stalls: Stalls,
    has_root: bool,
    has_pending_callers: bool,
}

pub(super) enum Phase {
    Electing(Election, Box<Join>),
    Joining(Box<Join>),
    /// The join has failed. Whoever still calls is told why.
    Failed,
    Member,
    Leaving(Box<Leave>),
    Done,
}

impl Rank {
    pub(super) fn start(
        mut cx: Context,
        agreed: Vec<(String, String)>,
        has_root: bool,
    ) -> (Self, RequestId) {
        let join = Box::new(Join::start(&mut cx, agreed));
        let request = join.request();
        let phase = Phase::Electing(Election::start(&mut cx, has_root), join);
        let (calls, stalls) = Default::default();
        (Self { cx, calls, phase, stalls, has_root, has_pending_callers: false }, request)
    }

    pub(super) fn leave(&mut self) -> RequestId {
        if self.is_joining() {
            self.cx.abort(WORLD, "it gave up the join");
            self.drain_events();
        }
        let leave = Leave::start(&mut self.cx, &mut self.calls, self.has_pending_callers);
        let request = leave.request();
        self.phase = Phase::Leaving(Box::new(leave));
        request
    }

    pub(super) fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Electing(..) | Phase::Joining(_))
    }

    /// Finishes what the last input has set off. Every entry to the node ends with this.
    pub(super) fn settle(&mut self) {
        self.drain_events();
        if self.calls.must_deliver() {
            self.calls.advance_closes(&mut self.cx);
        }
        if let Phase::Leaving(leave) = &mut self.phase
            && leave.advance(&mut self.cx, &mut self.calls)
        {
            self.phase = Phase::Done;
        }
        self.drain_events();
    }

    pub(super) fn handle_bytes(&mut self, link: LinkId, bytes: &[u8], owner: Option<&Bytes>) {
        let mut input = self.cx.net_mut().read(link, bytes, owner);
        // What a preamble acknowledges was received before any frame behind it was sent.
        self.drain_events();
        while let Some((from, frame)) = self.cx.net_mut().next_frame(&mut input) {
            self.handle_frame(from, frame);
            self.drain_events();
        }
    }

    pub(super) fn read_in_place(
        &mut self,
        link: LinkId,
        read: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let (from, header, left) = self.cx.net_mut().open_chunk(link)?;
        let (buffer, spans) = chunk_target(&mut self.calls, from.rank, header)?;
        let place = spans.front(left).filter(|place| place.len() >= WORTH_A_READ)?;
        let len = read(self.cx.memory(buffer).get_mut(place));
        spans.advance(len);
        self.cx.net_mut().note_read_in_place(link, from, len);
        self.note_chunk_placed(from.rank, header, len);
        Some(len)
    }

    pub(super) fn handle_report(&mut self, report: Report) {
        let (cx, is_joining) =
            (&mut self.cx, matches!(self.phase, Phase::Electing(..) | Phase::Joining(_)));
        let is_elections = match &report {
            Report::HostName(_) => true,
            Report::Connected { link, .. } | Report::Dialling(link, _) | Report::Ended(link, _) => {
                cx.net().owner(*link) == Some(Owner::Election)
            }
            _ => false,
        };
        match (report, &mut self.phase) {
            (report, Phase::Electing(election, _)) if is_elections => {
                let Some(elected) = election.handle_report(cx, report) else { return };
                if let Phase::Electing(_, mut join) =
                    std::mem::replace(&mut self.phase, Phase::Failed)
                {
                    join.handle_election(cx, elected, self.has_root);
                    self.phase = Phase::Joining(join);
                }
            }
            (Report::Connected { link, peer, party, addresses }, Phase::Joining(join))
                if cx.net().owner(link) == Some(Owner::Channel(ROOT))
                    && cx.directory().root().is_none() =>
            {
                let root = party.address.map(|address| address.ip());
                cx.net_mut().handle_report(Report::Connected {
                    link,
                    peer,
                    party,
                    addresses: None,
                });
                join.register(cx, root, addresses);
            }
            (Report::PendingCallers(are_pending), phase) => {
                self.has_pending_callers = are_pending;
                if let Phase::Leaving(leave) = phase {
                    leave.set_pending_callers(are_pending);
                }
            }
            // The ranks that we cannot accept would otherwise be reported as missing.
            (Report::Starved(error), _) if is_joining => {
                cx.fail(
                    WORLD,
                    cx.error(JoinFault::Starved { error, links: cx.net().peers().count() }),
                );
            }
            (Report::Finding(finding), _) => {
                if finding.cause == Cause::FdsExhausted && is_joining {
                    let due = cx.now() + STARVED;
                    cx.timers().set_by(Timer::Starved, due);
                }
                cx.net_mut().act(Action::Finding(finding));
            }
            (report, _) => cx.net_mut().handle_report(report),
        }
    }

    pub(super) fn handle_timer(&mut self, timer: Timer) {
        let (cx, calls) = (&mut self.cx, &mut self.calls);
        match (timer, &mut self.phase) {
            (Timer::Net(timer), _) => cx.net_mut().handle_timer(timer),
            (Timer::Starved, _) => cx.net_mut().act(Action::CheckDescriptors),
            (Timer::Election, Phase::Electing(election, _)) => election.handle_timer(cx),
            (_, Phase::Electing(_, join) | Phase::Joining(join)) => join.handle_timer(cx, timer),
            (Timer::Request(id), _) => self.stalls.check(cx, calls, id),
            (Timer::Inquiries, _) => self.stalls.expire(cx, calls),
            (Timer::Close(id), _) => calls.check_delivery(cx, id),
            (Timer::Leave, Phase::Leaving(leave)) => leave.handle_timer(cx, calls),
            _ => {}
        }
    }

    /// The rank's own events come first, so that a failure is spread before anything that follows it.
    fn drain_events(&mut self) {
        loop {
            if let Some(event) = self.cx.poll_event() {
                self.handle_event(event);
            } else if let Some(event) = self.cx.net_mut().poll_event() {
                self.handle_net_event(event);
            } else if matches!(&self.phase, Phase::Joining(join) if join.has_table()) {
                self.finish_join();
            } else {
                return;
            }
        }
    }

    fn finish_join(&mut self) {
        let Phase::Joining(join) = std::mem::replace(&mut self.phase, Phase::Member) else {
            return;
        };
        for early in join.finish(&mut self.cx) {
            match early {
                Early::Frame(from, frame) => {
                    self.cx.release_early(frame.len());
                    if self.cx.net().peer(from).is_some_and(|peer| !peer.is_closed()) {
                        self.handle_frame(from, frame);
                    }
                }
                Early::Loss(event) => self.handle_net_event(event),
            }
            self.drain_events();
        }
    }

    fn handle_event(&mut self, event: Event) {
        let (cx, calls) = (&mut self.cx, &mut self.calls);
        match event {
            Event::Failed { group, dead } => {
                if let Phase::Electing(election, _) = &mut self.phase {
                    election.stop(cx);
                }
                if let Phase::Electing(..) | Phase::Joining(_) = self.phase {
                    Join::stop_timers(cx);
                    self.phase = Phase::Failed;
                }
                failure::spread(cx, calls, group, dead);
            }
            Event::Announce(group) => failure::announce(cx, group, None),
            Event::Violation(peer, violation) => self.handle_violation(peer, violation),
            Event::Split(request) => {
                let result = subgroup::finish_split(cx, request);
                cx.complete(request, result);
            }
            Event::Shrunk { request, parent } => calls.shrinks().succeed(cx, request, parent),
            Event::Stalled(error) => self.stalls.note_block(&error, cx.now()),
            Event::Release(group) => calls.release(cx, group),
            Event::TimedOut { request, serial, .. }
                if !cx.requests().is_pending(request)
                    || cx.requests().serial(request) != serial => {}
            Event::TimedOut { request, error, .. } => {
                match (cx.requests().work(request), &mut self.phase) {
                    (Work::Leave, Phase::Leaving(leave)) => {
                        leave.cut_short(cx, calls, cx.now(), error)
                    }
                    _ => calls.time_out(cx, request, error),
                }
            }
        }
    }

    fn handle_net_event(&mut self, event: NetEvent) {
        let (cx, calls) = (&mut self.cx, &mut self.calls);
        let has_table = cx.directory().table().is_some();
        match (event, &mut self.phase) {
            (NetEvent::Opened(peer), phase) => {
                if !(has_table && (peer == ROOT || turn_away_if_stray(cx, peer))) {
                    failure::tell_failures(cx, peer);
                }
                match phase {
                    Phase::Leaving(leave) => leave.greet(cx, peer),
                    Phase::Done => cx.net_mut().say_goodbye(peer),
                    _ => {}
                }
            }
            (NetEvent::Violation(peer, violation), _) => self.handle_violation(peer, violation),
            (NetEvent::NoMemory(peer, error), _) => {
                let groups: Vec<GroupId> = cx.groups().iter().map(|(id, _)| id).collect();
                for group in [WORLD].into_iter().chain(groups) {
                    cx.abort(group, &error.summary);
                }
                self.drain_events();
                self.cx.net_mut().close(peer, Some(&error));
            }
            (event, Phase::Electing(_, join) | Phase::Joining(join)) => {
                join.handle_event(cx, event)
            }
            (NetEvent::Sent(peer, group, buffer), _) => {
                calls.collectives_mut().note_flow_sent(cx, peer.rank, buffer, group)
            }
            (NetEvent::Dialled(ticket, result), _) => calls.end_connect(cx, ticket, result),
            (NetEvent::Lost { peer, error, .. } | NetEvent::Gone(peer, error), _)
                if !cx.directory().holds(peer) =>
            {
                cx.net_mut().close(peer, Some(&error));
            }
            (NetEvent::Left(peer), _) if cx.directory().holds(peer) => {
                failure::handle_goodbye(cx, calls, peer.rank);
                self.stalls.expire(cx, calls);
            }
            (NetEvent::Gone(peer, error), phase) => {
                if let Phase::Leaving(leave) = phase {
                    leave.handle_loss(cx, peer.rank, &error);
                }
                failure::mark_gone(cx, calls, peer.rank, error);
                self.stalls.expire(cx, calls);
            }
            (NetEvent::Lost { peer, error, was_unheard }, _) => {
                failure::handle_loss(cx, calls, peer.rank, error, was_unheard);
                self.stalls.expire(cx, calls);
            }
            _ => {}
        }
    }

    fn handle_violation(&mut self, peer: PeerId, violation: Violation) {
        let error = self.cx.error(CallFault::Violation(peer, violation));
        if self.cx.directory().holds(peer) {
            failure::mark_dead(&mut self.cx, &mut self.calls, peer.rank, error.clone());
        } else if self.is_joining() {
            self.cx.fail(WORLD, error.clone());
        }
        self.cx.net_mut().close(peer, Some(&error));
    }

    fn handle_frame(&mut self, from: PeerId, frame: Frame) {
        let handled = match &mut self.phase {
            Phase::Electing(_, join) | Phase::Joining(join) => {
                join.handle_frame(&mut self.cx, from, frame)
            }
            _ => match self.cx.net_mut().handle_frame(from, frame) {
                // The rank that the root lives in may exit before the root has relayed its news.
                Ok(Some(Frame::Control(Control::Group(GroupMessage::Fail { error, .. }))))
                    if from == ROOT
                        && self
                            .cx
                            .directory()
                            .table()
                            .is_some_and(|it| it.is_on_root(self.cx.rank())) =>
                {
                    failure::handle_fail(&mut self.cx, &mut self.calls, WORLD, error, None);
                    Ok(())
                }
                // The peers of a failed join have nothing more to say that matters.
                Ok(Some(frame)) if self.cx.directory().holds(from) => {
                    self.handle_members_frame(from.rank, frame)
                }
                handled => handled.map(drop),
            },
        };
        if let Err(violation) = handled {
            self.cx.raise(Event::Violation(from, violation));
        }
    }

    fn handle_members_frame(&mut self, from: u32, frame: Frame) -> Result<(), Violation> {
        let (header, payload) = match frame {
            Frame::Control(control) => return self.handle_control(from, control),
            Frame::Data(header, payload) => (header, payload),
        };
        let (cx, calls) = (&mut self.cx, &mut self.calls);
        match header.kind() {
            Kind::Message => calls.incoming().handle_push(cx, from, header, payload),
            Kind::Share | Kind::Result => {
                calls.collectives_mut().handle_frame(cx, from, header, payload)
            }
            Kind::MessageChunk | Kind::CallChunk => {
                // With no target, the call has failed or was withdrawn.
                let Some((buffer, spans)) = chunk_target(calls, from, header) else {
                    return Ok(());
                };
                if payload.len() > spans.len() {
                    return Err(Violation("more bytes than the call holds"));
                }
                cx.memory(buffer).scatter(spans, &payload);
                self.note_chunk_placed(from, header, payload.len());
                Ok(())
            }
            // A second claimant to a rank, which came too late. The table tells it so.
            Kind::CheckIns => Ok(()),
            Kind::Table | Kind::Control | Kind::Relay | Kind::Tunnel => {
                Err(Violation("a second table"))
            }
        }
    }

    fn handle_control(&mut self, from: u32, control: Control) -> Result<(), Violation> {
        let (cx, calls) = (&mut self.cx, &mut self.calls);
        match control {
            Control::Mail(MailMessage::Offer { group, tag, offer, len }) => {
                return calls.incoming().handle_offer(cx, from, (group, tag), offer, len);
            }
            Control::Mail(MailMessage::Collect(group)) => {
                calls.incoming().handle_collect(cx, from, group)
            }
            Control::Mail(MailMessage::Pull { offer, stream }) => {
                calls.outgoing().handle_pull(cx, from, offer, stream)
            }
            Control::Mail(MailMessage::Taken { offer }) => {
                calls.outgoing().handle_taken(cx, from, offer)
            }
            Control::Mail(MailMessage::Credit(bytes)) => {
                calls.outgoing().handle_credit(from, bytes)
            }
            Control::Stall(message) => self.stalls.handle_message(cx, calls, from, message),
            Control::Group(message) => {
                let has_death = matches!(message, GroupMessage::Fail { dead: Some(_), .. });
                failure::handle_message(cx, calls, from, message);
                if has_death {
                    self.stalls.expire(cx, calls);
                }
            }
            Control::Shrink(ShrinkMessage::Losses { group, errors }) => {
                calls.shrinks().handle_losses(cx, from, group, &errors)
            }
            Control::Shrink(ShrinkMessage::Undecided { group, error, is_poll }) => {
                failure::handle_message(
                    cx,
                    calls,
                    from,
                    GroupMessage::Fail { group, error, dead: None },
                );
                calls.shrinks().handle_undecided(cx, from, group, is_poll);
            }
            Control::Shrink(ShrinkMessage::Decided { group, succeeded }) => {
                calls.shrinks().handle_decided(cx, from, group, succeeded)
            }
            // These crossed the table on its way down.
            Control::Join(
                JoinMessage::Overdue | JoinMessage::Warning(_) | JoinMessage::Present(_),
            ) => {}
            _ => return Err(Violation("a message of the join, after the join")),
        }
        Ok(())
    }

    fn note_chunk_placed(&mut self, from: u32, header: Header, len: usize) {
        if header.kind() == Kind::MessageChunk {
            self.calls.incoming().note_chunk_placed(&mut self.cx, header.number());
        } else if let Some(queue) = self.calls.collectives_mut().queue_mut(header.group()) {
            queue.note_chunk_placed(&mut self.cx, from, len);
        }
    }
}

/// Where the bytes of a chunk go.
fn chunk_target(calls: &mut Calls, from: u32, header: Header) -> Option<(BufferId, &mut Spans)> {
    match header.kind() {
        Kind::CallChunk => {
            calls.collectives_mut().queue_mut(header.group())?.chunk_target(from, header)
        }
        _ => calls.incoming().chunk_target(from, header.number()),
    }
}
