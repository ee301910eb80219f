//! What a simulated rank's program calls. A wait is an `await`, and takes virtual time.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rankwire_proto::Result;
use rankwire_proto::group::{Buffer, Collective, GroupId, Lent, Members, Node, Outcome, RequestId};

/// One rank's handle to a group. Dropping it leaves the group open until the program ends.
#[derive(Clone)]
pub struct Group {
    pub(super) shared: Rc<Shared>,
    /// For calls on [`Group::node`].
    pub id: GroupId,
    /// Who is in it.
    pub members: Arc<Members>,
}

/// What a program and its driver both use.
pub(super) struct Shared {
    pub node: RefCell<Node>,
    pub now: Cell<Duration>,
    /// When the program wants to run again, whether or not a request ends.
    pub alarm: Cell<Option<Duration>>,
    /// The group that the program last used.
    pub last_used: Cell<Option<(GroupId, Arc<Members>)>>,
    /// For [`Ending::lacked`](super::Ending::lacked).
    pub lacked: Cell<Vec<u32>>,
}

struct Loan(Vec<u8>);

/// A buffer that the node treats as the caller's own memory.
pub fn lend(bytes: Vec<u8>) -> Buffer {
    Buffer::Lent(Box::new(Loan(bytes)))
}

impl Group {
    /// This process's rank in the group.
    pub fn rank(&self) -> u32 {
        self.members.rank()
    }

    /// How many ranks the group has.
    pub fn size(&self) -> u32 {
        self.members.size()
    }

    /// The virtual time since the scenario began.
    pub fn now(&self) -> Duration {
        self.shared.now.get()
    }

    /// The state machine, for any call that has no method here. Let go of it before an `await`.
    pub fn node(&self) -> RefMut<'_, Node> {
        self.shared.last_used.set(Some((self.id, self.members.clone())));
        self.shared.node.borrow_mut()
    }

    /// Computes, outside any call.
    pub async fn sleep(&self, time: Duration) {
        let until = self.now() + time;
        self.shared.alarm.set(Some(until));
        poll_fn(|_| if self.now() < until { Poll::Pending } else { Poll::Ready(()) }).await;
    }

    /// Blocks until the request ends.
    pub async fn wait(&self, id: RequestId) -> Result<Outcome> {
        self.node().set_blocking(id, true);
        poll_fn(|_| self.node().poll_request(id).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Starts a request, and blocks until it ends.
    pub async fn call(
        &self,
        start: impl FnOnce(&mut Node, GroupId) -> Result<RequestId>,
    ) -> Result<Outcome> {
        let id = start(&mut self.node(), self.id)?;
        self.wait(id).await
    }

    /// Runs a collective on `data`, and gives that back.
    pub async fn collective(&self, collective: Collective<'_>, data: Vec<u8>) -> Result<Vec<u8>> {
        let outcome = self.call(|node, id| node.collective(id, collective, Buffer::Owned(data)));
        Ok(into_bytes(outcome.await?.buffer))
    }

    /// A barrier.
    pub async fn barrier(&self) -> Result<()> {
        self.collective(Collective::Barrier, Vec::new()).await.map(drop)
    }

    /// An allgather, in place.
    pub async fn allgather(&self, all: Vec<u8>) -> Result<Vec<u8>> {
        self.collective(Collective::Allgather, all).await
    }

    /// Sends, and blocks until the message is buffered.
    pub async fn send(&self, peer: u32, tag: i32, data: Vec<u8>) -> Result<()> {
        let Some(id) = self.node().send(self.id, peer, tag, lend(data))? else { return Ok(()) };
        self.wait(id).await.map(drop)
    }

    /// Receives a message of any length, from `peer` or from anyone, and says who sent it.
    pub async fn receive(&self, peer: Option<u32>, tag: i32) -> Result<(u32, Vec<u8>)> {
        let outcome = self.call(|node, id| node.receive(id, peer, tag, None)).await?;
        Ok((outcome.from, into_bytes(outcome.buffer)))
    }

    /// A split.
    pub async fn split(&self, colour: Option<i32>, key: i32) -> Result<Option<Group>> {
        Ok(self.made(self.call(|node, id| node.split(id, colour, key)).await?))
    }

    /// The group of these ranks.
    pub fn subset(&self, ranks: &[u32]) -> Result<Group> {
        let (id, members) = self.node().subset(self.id, ranks)?;
        Ok(Group { shared: self.shared.clone(), id, members })
    }

    /// The group without these ranks.
    pub async fn shrink(&self, excluded: &[u32]) -> Result<Group> {
        let outcome = self.call(|node, id| node.shrink(id, excluded)).await?;
        Ok(self.made(outcome).expect("a shrink makes a group"))
    }

    /// The group that a request made.
    pub fn made(&self, outcome: Outcome) -> Option<Group> {
        outcome.group.map(|(id, members)| Group { shared: self.shared.clone(), id, members })
    }

    /// Closes this handle, and blocks until what the group has sent is delivered.
    pub async fn close(self) -> Result<()> {
        self.call(|node, id| Ok(node.close(id))).await.map(drop)
    }
}

fn into_bytes(buffer: Buffer) -> Vec<u8> {
    match buffer {
        Buffer::Owned(bytes) => bytes,
        Buffer::Lent(lent) => lent.bytes().to_vec(),
    }
}

impl Lent for Loan {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
