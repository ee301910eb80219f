//! One rank of one join: the calls that it offers, and its side of [`Machine`].

mod state;

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::state::{Phase, Rank};
use super::buffer::Buffer;
use super::calls::Calls;
use super::collective::{Collective, Purpose};
use super::context::Context;
use super::delivery::Unclaimed;
use super::directory::{Directory, Members};
use super::fault::{CallFault, Misuse};
use super::ids::{GroupId, LinkId, PeerId, RequestId};
use super::limits::{Limit, MAX_MESSAGE, MAX_RANKS, MAX_SETTINGS};
use super::machine::{Action, Machine, Report};
use super::net::{Net, Patience};
use super::request::{Outcome, Wait, Work};
use super::subgroup;
use super::timer::Timer;
use super::timer::timeouts::HURRY;
use super::wire::{Contact, encode};
use crate::error::Party;
use crate::{Cause, Error, Result, SocketType};

/// A rank's own error goes to the others whole if it encodes to this many bytes.
const MAX_OWN_ERROR: usize = 64 << 10;

/// What a rank brings to a join.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// Who it is. A host's leader may learn its addresses when it reaches the root.
    pub me: Contact,
    /// How many ranks it expects.
    pub nranks: u32,
    /// Whether there is a root. With none, all ranks share a host.
    pub has_root: bool,
    /// How long the join, and each call, may wait.
    pub timeout: Option<Duration>,
    /// How long a call waits on a link that carries nothing.
    pub link_timeout: Duration,
    /// Names and values that must be the same on every rank.
    pub agreed: Vec<(String, String)>,
}

/// The state machine of one rank. Drive it as a [`Machine`].
///
/// The join and every call are requests, which end in [`Node::poll_request`].
pub struct Node(Rank);

impl Setup {
    /// Checks the rank, the size and the settings against their limits.
    pub fn check(&self) -> Result<()> {
        let (rank, size) = (self.me.id.rank, self.nranks);
        if size > MAX_RANKS {
            return Err(Limit::Ranks(size).into());
        }
        if rank >= size {
            return Err(Misuse::NoSuchRank { rank, size }.into());
        }
        let len: usize = self.agreed.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        if len > MAX_SETTINGS { Err(Limit::Settings.into()) } else { Ok(()) }
    }
}

impl Node {
    /// Starts a join. The request ends with the group of all ranks. If it fails, [`leave`](Self::leave).
    pub fn new(setup: Setup, now: Instant) -> Result<(Self, RequestId)> {
        setup.check()?;
        let Setup { me, nranks, has_root, timeout, link_timeout, agreed } = setup;
        let net = Net::new(Directory::new(me, nranks), Patience { timeout, link_timeout }, now);
        let (rank, join) = Rank::start(Context::new(net), agreed, has_root);
        Ok((Self(rank), join))
    }

    // Calls.

    /// Starts a collective on `buffer`.
    pub fn collective(
        &mut self,
        group: GroupId,
        collective: Collective,
        buffer: Buffer,
    ) -> Result<RequestId> {
        self.call(|cx, calls| {
            calls.collectives_mut().start(cx, group, collective, buffer, Purpose::Plain)
        })
    }

    /// Sends a message. With no request in return, it is already buffered.
    pub fn send(
        &mut self,
        group: GroupId,
        peer: u32,
        tag: i32,
        data: Buffer,
    ) -> Result<Option<RequestId>> {
        self.call(|cx, calls| match (cx.world_rank(group, peer)?, data.bytes().len()) {
            (_, len) if len as u64 > MAX_MESSAGE => Err(Limit::Message(len).into()),
            (to, _) if to == cx.rank() => {
                calls.incoming().send_to_self(cx, group, tag, data).map(|()| None)
            }
            (to, _) => calls.outgoing().send(cx, group, to, tag, data),
        })
    }

    /// Receives a message from `peer`, or from anyone, into `buffer` or into a new one that fits.
    pub fn receive(
        &mut self,
        group: GroupId,
        peer: Option<u32>,
        tag: i32,
        buffer: Option<Buffer>,
    ) -> Result<RequestId> {
        self.call(|cx, calls| calls.incoming().receive(cx, group, peer, tag, buffer))
    }

    /// Starts a request that ends when `peer` has left the group, and fails when the group does. It
    /// has no deadline, but the link to that peer is checked as for any wait.
    pub fn watch(&mut self, group: GroupId, peer: u32) -> Result<RequestId> {
        self.call(|cx, calls| {
            let (peer, now) = (cx.world_rank(group, peer)?, cx.now());
            cx.requests().check_room()?;
            let id = cx.start(group, Work::Watch { peer }, None);
            cx.timers().set(Timer::Request(id), now);
            calls.check_leavers(cx, id);
            Ok(id)
        })
    }

    /// Has the driver open a connection to `peer` for the caller. The outcome names it by a ticket.
    pub fn connect(
        &mut self,
        group: GroupId,
        peer: u32,
        socket_type: SocketType,
    ) -> Result<RequestId> {
        self.call(|cx, calls| calls.connect(cx, group, peer, socket_type))
    }

    /// Why a [`connect`](Self::connect) has not ended so far.
    pub fn connect_diagnosis(&self, id: RequestId) -> Option<Error> {
        let cx = &self.0.cx;
        let Work::Connect { ticket, .. } =
            cx.requests().is_pending(id).then(|| cx.requests().work(id))?
        else {
            return None;
        };
        cx.net().connect_diagnosis(ticket)
    }

    /// Whether a thread waits for the connection of this ticket.
    pub fn is_connect_awaited(&self, ticket: LinkId) -> bool {
        self.0.calls.connect_request(ticket).is_some_and(|id| self.0.cx.requests().is_blocking(id))
    }

    /// Spends a ticket, whose connection the caller has taken.
    pub fn close_ticket(&mut self, ticket: LinkId) {
        self.0.cx.net_mut().close_link(ticket);
    }

    /// Makes a group of the ranks that pass the same colour, ordered by key and then by rank. With
    /// no colour, this rank takes part and gets no group.
    pub fn split(&mut self, group: GroupId, colour: Option<i32>, key: i32) -> Result<RequestId> {
        self.call(|cx, calls| {
            subgroup::start_split(cx, calls.collectives_mut(), group, colour, key)
        })
    }

    /// The group of these ranks, in this order. Only they call, and nothing is sent. The same list
    /// gives the same group for as long as `group` is open.
    pub fn subset(&mut self, group: GroupId, ranks: &[u32]) -> Result<(GroupId, Arc<Members>)> {
        self.call(|cx, _| subgroup::subset(cx, group, ranks))
    }

    /// Makes a group without these ranks, which do not call. `group` may have failed.
    pub fn shrink(&mut self, group: GroupId, excluded: &[u32]) -> Result<RequestId> {
        self.call(|cx, calls| calls.shrink(cx, group, excluded))
    }

    /// Closes one handle to a group. Its requests fail. The request that this returns ends once all
    /// that the group has sent has reached the peers' hosts, and fails if that is not known.
    pub fn close(&mut self, group: GroupId) -> RequestId {
        self.call(|cx, calls| calls.close(cx, group, Unclaimed::HandOver))
    }

    /// Closes every group, delivers what was sent, and says goodbye. The request fails if something
    /// could not be delivered. After it, the driver drops the links that are left. Call it once.
    pub fn leave(&mut self) -> RequestId {
        let request = self.0.leave();
        self.0.settle();
        request
    }

    /// Has a close, or the leave, end soon. It fails with `why` if something is still undelivered.
    pub fn hurry(&mut self, id: RequestId, why: Error) {
        let Rank { cx, calls, phase, .. } = &mut self.0;
        let soon = cx.now() + HURRY;
        match phase {
            _ if !cx.requests().is_pending(id) => {}
            Phase::Leaving(leave) if leave.request() == id => leave.cut_short(cx, calls, soon, why),
            _ => calls.deliveries().cut_off(cx, Some(cx.requests().group(id)), soon, why),
        }
    }

    // Failing a group.

    /// Fails a group on every rank, with the caller's reason.
    pub fn abort(&mut self, group: GroupId, reason: &str) {
        self.call(|cx, _| cx.abort(group, reason));
    }

    /// Fails a group on every rank, with an error that names its parties and so reads the same on all.
    pub fn fail(&mut self, group: GroupId, error: Error) {
        self.call(|cx, _| cx.fail(group, error));
    }

    /// Like [`fail`](Self::fail), for an error that was meant for this rank's caller. The others
    /// must not take it for their own, or for one that a call can recover from.
    pub fn fail_with_own(&mut self, group: GroupId, error: Error) {
        let mut encoded = Vec::new();
        encode(&error, &mut encoded);
        let is_of_one_call = match error.cause {
            Cause::InvalidArgument | Cause::LimitExceeded | Cause::RemoteError => {
                !self.is_joining()
            }
            cause => cause == Cause::Cancelled,
        };
        if is_of_one_call || encoded.len() > MAX_OWN_ERROR {
            return self.abort(group, &error.summary);
        }
        self.fail(group, self.0.cx.error(CallFault::Own(error)));
    }

    // Requests.

    /// The result of a request, once it has one. That spends the request.
    pub fn poll_request(&mut self, id: RequestId) -> Option<Result<Outcome>> {
        if !self.0.cx.requests().has_ended(id) {
            return None;
        }
        let (buffer, result) = self.0.cx.take(id);
        Some(result?.map(|outcome| Outcome { buffer, ..outcome }))
    }

    /// The requests that have ended since this was last asked.
    pub fn drain_ended(&mut self) -> impl Iterator<Item = RequestId> {
        self.0.cx.requests_mut().drain_ended()
    }

    /// Says whether a thread waits for the request. A receive's timeout runs only while one does,
    /// and that of any other call from the first wait on. Meanwhile, a peer that waits for this rank
    /// is told whom this rank waits for in turn.
    pub fn set_blocking(&mut self, id: RequestId, is_blocking: bool) {
        if self.0.cx.requests().is_pending(id) {
            self.0.calls.set_blocking(&mut self.0.cx, id, is_blocking);
        }
    }

    /// Says that the caller has looked at the request, with no wait. That starts the timeout of any
    /// call but a receive, for which it only has the sender's link watched.
    pub fn note_poll(&mut self, id: RequestId) {
        if self.0.cx.requests().is_pending(id) {
            self.0.calls.note_poll(&mut self.0.cx, id);
        }
    }

    /// Gives up on a request, and stops using any memory that it was lent. A receive leaves its
    /// message for the next one. A send or a collective counts as made, and goes on unseen.
    ///
    /// It fails, and changes nothing, if the call cannot go on without the caller's memory. The
    /// caller can then wait for it, or [`abandon`](Self::abandon) it.
    pub fn try_abandon(&mut self, id: RequestId) -> Result<()> {
        self.call(
            |cx, calls| if cx.requests().exists(id) { calls.try_abandon(cx, id) } else { Ok(()) },
        )
    }

    /// Like [`try_abandon`](Self::try_abandon), but a call that cannot go on aborts its group.
    pub fn abandon(&mut self, id: RequestId) {
        if let Err(why) = self.try_abandon(id) {
            self.call(|cx, calls| calls.break_off(cx, id, &why));
        }
    }

    /// Ends the wait of a blocking call, which then has no effect that the caller can see, and
    /// returns `reason`. A collective stays open, for the caller to make again. A send that its
    /// receiver has been told of cannot be taken back, so it is buffered and succeeds.
    pub fn interrupt(&mut self, id: RequestId, reason: Error) -> Result<Outcome> {
        match self.poll_request(id) {
            Some(result) => result,
            None if self.0.cx.requests().exists(id) => {
                self.call(|cx, calls| calls.interrupt(cx, id, reason))
            }
            None => Err(reason),
        }
    }

    // What the rank knows.

    /// Who this rank is.
    pub fn contact(&self) -> &Contact {
        self.0.cx.directory().me()
    }

    /// Who `rank` is, as errors name it.
    pub fn party(&self, rank: u32) -> Party {
        self.0.cx.directory().party(rank)
    }

    /// Whether the join is still going on.
    pub fn is_joining(&self) -> bool {
        self.0.is_joining()
    }

    /// Whether [`Node::leave`] has been called.
    pub fn is_leaving(&self) -> bool {
        matches!(self.0.phase, Phase::Leaving(_) | Phase::Done)
    }

    /// Whether the root relays between any hosts of the job.
    pub fn has_relays(&self) -> bool {
        self.0.cx.directory().table().is_some_and(|table| table.has_relays())
    }

    /// Whether it has said goodbye to the tree, so that it passes nothing on.
    pub fn has_said_goodbye(&self) -> bool {
        matches!(&self.0.phase, Phase::Leaving(leave) if leave.has_left_tree())
            || matches!(self.0.phase, Phase::Done)
    }

    /// The first failure of a group, if it has had one.
    pub fn failure(&self, group: GroupId) -> Option<&Error> {
        self.0.cx.groups().failure(group)
    }

    /// Whether this rank knows that the world has failed, though it may have closed it.
    pub fn knows_world_failed(&self) -> bool {
        self.0.cx.groups().world_failure().is_some()
    }

    /// The requests that have not ended.
    pub fn waits(&self) -> Vec<Wait> {
        let Rank { cx, calls, phase, .. } = &self.0;
        let wait = |id| Wait {
            call: cx.describe(id),
            waited: cx.now() - cx.requests().clock(id).started(),
            ranks: match phase {
                Phase::Joining(join) => join.missing(),
                _ => calls.awaited(cx, id).into_iter().collect(),
            },
        };
        cx.requests().pending().into_iter().map(wait).collect()
    }

    /// What is wrong with its dials and links, though it may yet heal.
    pub fn troubles(&self) -> impl Iterator<Item = Error> {
        self.0.cx.net().troubles()
    }

    /// Takes a link's next bytes with no copy, for a driver whose links are in memory. Not all come
    /// this way, so call [`Machine::transmit`] once this gives `None`.
    pub fn take_output(&mut self, link: LinkId) -> Option<Bytes> {
        self.0.cx.net_mut().take_output(link)
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut Context, &mut Calls) -> T) -> T {
        let result = call(&mut self.0.cx, &mut self.0.calls);
        self.0.settle();
        result
    }
}

impl Machine for Node {
    fn set_time(&mut self, now: Instant) {
        self.0.cx.timers().set_time(now);
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.0.cx.net().timers().next()
    }

    fn handle_timeout(&mut self) -> bool {
        let Some(timer) = self.0.cx.timers().pop_due() else { return false };
        self.0.handle_timer(timer);
        self.0.settle();
        true
    }

    fn handle_accept(&mut self, caller: PeerId, address: Option<SocketAddr>) -> LinkId {
        self.call(|cx, _| cx.net_mut().handle_accept(caller, address))
    }

    fn handle_bytes(&mut self, link: LinkId, bytes: &[u8], owner: Option<&Bytes>) {
        self.0.handle_bytes(link, bytes, owner);
        self.0.settle();
    }

    fn read_in_place(
        &mut self,
        link: LinkId,
        read: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        self.0.read_in_place(link, read).inspect(|_| self.0.settle())
    }

    fn is_paused(&self, link: LinkId) -> bool {
        self.0.cx.net().is_paused(link)
    }

    fn handle_report(&mut self, report: Report) {
        self.0.handle_report(report);
        self.0.settle();
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.0.cx.net_mut().poll_action()
    }

    fn poll_writable(&mut self) -> Option<LinkId> {
        if let Phase::Joining(join) = &mut self.0.phase {
            join.forward_check_ins(&mut self.0.cx);
        }
        loop {
            let link = self.0.cx.net_mut().poll_writable();
            // Handing bytes to a relay may have ended a wait, or a route.
            if link.is_some() || !self.0.cx.net_mut().take_has_relayed() {
                return link;
            }
            self.0.settle();
        }
    }

    fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize) {
        self.call(|cx, _| cx.net_mut().transmit(link, write));
    }
}
