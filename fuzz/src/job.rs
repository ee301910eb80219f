//! A small job whose every call, delay and mishap the fuzzer picks.

use std::collections::HashMap;
use std::hash::Hasher;
use std::sync::Arc;

use arbitrary::Arbitrary;
use rankwire_proto::group::{Buffer, GroupId, Machine, Members, Outcome, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_tests::sim::lend;

use crate::calls::{Shared, Size, data};
use crate::mesh::{Mesh, TIMEOUT};
use crate::tamper::Tampering;
use crate::{assert_readable, pick};

/// A run takes no more of the fuzzer's operations than this.
pub const MAX_OPERATIONS: usize = 48;
const LAYOUTS: &[&[u8]] = &[&[0, 1], &[0, 0, 1], &[0, 1, 2], &[0, 1, 0, 1], &[0, 1, 2, 3, 3], &[0]];

/// Something that happens to a job.
#[derive(Arbitrary, Debug)]
pub enum Operation {
    /// All that is under way arrives.
    Settle,
    /// So many deliveries, each picked by the second number.
    Step(u8, u8),
    /// A few bytes arrive at one socket.
    Trickle(u8, u8),
    /// Time passes until the next timer.
    Tick,
    /// Every rank makes this call, on one of its groups.
    All(u8, Call),
    /// One rank makes this call, on one of its groups.
    One(u8, u8, Call),
    /// A rank or the root dies.
    Kill(u8),
    /// A connection is reset.
    Reset(u8),
    /// From now on a socket shows so many retransmissions, with so many hundred bytes in flight.
    Silence(u8, u8, u8),
}

/// What a rank does. Other ranks are counted on from its own, or are the bits of a mask.
#[derive(Arbitrary, Debug)]
#[expect(missing_docs, reason = "each is the method of that name")]
pub enum Call {
    Collective(Shared),
    Send { to: u8, tag: bool, size: Size },
    Receive { from: Option<u8>, tag: bool, short: bool },
    Subset(u8),
    Shrink(u8),
    Abandon(u8),
    Abort,
    Release,
    Leave,
}

/// A job from its join on. Until it is tampered with, each result is checked against the truth.
pub struct Job {
    mesh: Mesh,
    ranks: Vec<Rank>,
    /// The messages that have not been received, by group, sender, receiver and tag.
    sent: HashMap<(GroupId, u32, u32, i32), Vec<Vec<u8>>>,
    /// The first call that any rank made under each number.
    first_calls: HashMap<(GroupId, usize), Shared>,
    /// The causes that what has happened so far can explain.
    excused: Vec<Cause>,
    /// A link has been reset, or may be for its silence.
    has_reset: bool,
    tampered: bool,
    results: Vec<(usize, Option<Cause>)>,
}

#[derive(Default)]
struct Rank {
    groups: Vec<(GroupId, Arc<Members>)>,
    calls_made: HashMap<GroupId, usize>,
    pending: Vec<(RequestId, Expected)>,
}

enum Expected {
    Anything,
    Bytes(Vec<u8>),
    Message(GroupId, i32, u32),
    Exit,
}

impl Job {
    /// Starts a join. Each state machine gets its input `piece` bytes at a time.
    pub fn new(layout: u8, piece: usize) -> Self {
        let (mesh, joins) = Mesh::join(pick(LAYOUTS, layout).expect("a layout"), piece);
        let rank = |join| Rank { pending: vec![(join, Expected::Anything)], ..Rank::default() };
        Self {
            mesh,
            ranks: joins.into_iter().map(rank).collect(),
            sent: HashMap::new(),
            first_calls: HashMap::new(),
            excused: Vec::new(),
            has_reset: false,
            tampered: false,
            results: Vec::new(),
        }
    }

    /// Panics on a wrong byte, or on a cause that nothing explains.
    pub fn apply(&mut self, operation: &Operation) {
        let nranks = self.ranks.len();
        match *operation {
            Operation::Settle => self.mesh.settle(),
            Operation::Step(count, choice) => {
                (0..=count % 16).for_each(|_| _ = self.mesh.step(choice, usize::MAX));
            }
            Operation::Trickle(choice, len) => _ = self.mesh.step(choice, usize::from(len) + 1),
            Operation::Tick => {
                // Dials, and everything else that is under way, take that long.
                self.excused.extend([Cause::PeerStalled, Cause::MissingRanks, Cause::NoAnswer]);
                if self.has_reset {
                    self.excused.extend([Cause::LinkLost, Cause::PeerExited]);
                }
                self.mesh.tick();
            }
            Operation::All(group, ref call) => (0..nranks).for_each(|r| self.call(r, group, call)),
            Operation::One(rank, group, ref call) => {
                self.call(usize::from(rank) % nranks, group, call);
            }
            Operation::Kill(process) => {
                self.excused.extend([Cause::PeerExited, Cause::Refused]);
                self.mesh.exit(usize::from(process) % (nranks + 1));
            }
            Operation::Reset(socket) => {
                self.has_reset = true;
                if let Some(id) = usize::from(socket).checked_rem(self.mesh.sockets.len()) {
                    self.mesh.reset(id);
                }
            }
            Operation::Silence(socket, retransmits, hundreds) => {
                self.has_reset = true;
                if let Some(id) = usize::from(socket).checked_rem(self.mesh.sockets.len()) {
                    let sample = &mut self.mesh.sockets[id].sample;
                    sample.retransmits = retransmits;
                    sample.bytes_in_flight = 100 * u64::from(hundreds);
                }
            }
        }
        (0..nranks).for_each(|rank| self.collect(rank));
    }

    /// From now on any result is fair, so long as there is one.
    pub fn tamper(&mut self, tampering: &Tampering) {
        self.tampered = true;
        tampering.apply(&mut self.mesh);
    }

    /// Lets time pass, and panics unless every request ends. Gives how each did, and a digest of all
    /// that was written.
    pub fn finish(mut self) -> (Vec<(usize, Option<Cause>)>, u64) {
        let limit = self.mesh.now + 4 * TIMEOUT;
        self.apply(&Operation::Settle);
        // A request has no deadline until it is waited for.
        for (node, rank) in self.mesh.nodes.iter_mut().zip(&self.ranks) {
            rank.pending.iter().for_each(|&(request, _)| node.set_blocking(request, true));
        }
        while let Some(rank) = (0..self.ranks.len()).find(|&rank| self.is_waiting(rank)) {
            let node = &self.mesh.nodes[rank];
            let has_hope = node.poll_timeout().is_some() && self.mesh.now < limit;
            assert!(has_hope, "rank {rank} waits for ever: {:?}", node.waits());
            self.apply(&Operation::Tick);
            self.apply(&Operation::Settle);
        }
        (self.results, self.mesh.written.finish())
    }

    fn is_waiting(&self, rank: usize) -> bool {
        !self.mesh.gone[rank] && !self.ranks[rank].pending.is_empty()
    }

    fn call(&mut self, rank: usize, group: u8, call: &Call) {
        let group = pick(&self.ranks[rank].groups, group).filter(|_| !self.mesh.gone[rank]);
        let Some((group, members)) = group.cloned() else { return };
        match self.start(rank, group, &members, call) {
            Ok(request) => self.ranks[rank].pending.extend(request),
            Err(error) => self.judge(&error),
        }
        self.mesh.flush(rank);
    }

    fn start(
        &mut self,
        rank: usize,
        group: GroupId,
        members: &Members,
        call: &Call,
    ) -> Result<Option<(RequestId, Expected)>> {
        let (node, own) = (&mut self.mesh.nodes[rank], &mut self.ranks[rank]);
        let me = members.rank();
        let peer = |step: u8| (me + u32::from(step)) % members.size();
        let listed = |mask: u8| Vec::from_iter((0..members.size()).filter(|r| mask >> r & 1 == 1));
        match *call {
            Call::Collective(call) => {
                let number = own.calls_made.entry(group).or_default();
                if *self.first_calls.entry((group, *number)).or_insert(call) != call {
                    self.excused.push(Cause::CallMismatch);
                }
                let (request, bytes) = call.start(node, (group, members), *number)?;
                *number += 1;
                return Ok(Some((request, bytes.map_or(Expected::Anything, Expected::Bytes))));
            }
            Call::Send { to, tag, size } => {
                let key = (group, me, peer(to), tag.into());
                let sent = self.sent.entry(key).or_default();
                let bytes = data((key, sent.len()), size.bytes());
                sent.push(bytes.clone());
                let request = node.send(group, key.2, key.3, lend(bytes))?;
                return Ok(request.map(|request| (request, Expected::Anything)));
            }
            Call::Receive { from, tag, short } => {
                let buffer = lend(vec![0; if short { 16 } else { Size::LARGEST }]);
                self.excused.extend(short.then_some(Cause::InvalidArgument));
                let request = node.receive(group, from.map(peer), tag.into(), Some(buffer))?;
                return Ok(Some((request, Expected::Message(group, tag.into(), me))));
            }
            Call::Subset(mask) if listed(mask).contains(&me) => {
                own.groups.push(node.subset(group, &listed(mask))?);
            }
            Call::Shrink(mask) if !listed(mask).contains(&me) => {
                // Its first barrier has a number too, which is not counted here on any rank.
                return Ok(Some((node.shrink(group, &listed(mask))?, Expected::Anything)));
            }
            Call::Subset(_) | Call::Shrink(_) => {}
            Call::Abandon(choice) => {
                if let Some(at) = usize::from(choice).checked_rem(own.pending.len()) {
                    self.excused.push(Cause::PeerExited);
                    node.abandon(own.pending.remove(at).0);
                }
            }
            Call::Abort => {
                self.excused.push(Cause::Aborted);
                node.abort(group, "a\nreason\x1b[2J");
            }
            Call::Release => {
                self.excused.extend([Cause::PeerExited, Cause::InvalidArgument, Cause::Aborted]);
                own.groups.extract_if(.., |(id, _)| *id == group).next();
                return Ok(Some((node.close(group), Expected::Anything)));
            }
            Call::Leave => {
                self.excused.extend([Cause::PeerExited, Cause::InvalidArgument, Cause::Aborted]);
                own.groups.clear();
                return Ok(Some((node.leave(), Expected::Exit)));
            }
        }
        Ok(None)
    }

    /// Takes the results of a rank's requests that have ended.
    fn collect(&mut self, rank: usize) {
        let is_leaving = self.ranks[rank].pending.iter().any(|p| matches!(p.1, Expected::Exit));
        for (request, expected) in std::mem::take(&mut self.ranks[rank].pending) {
            let Some(result) = self.mesh.nodes[rank].poll_request(request) else {
                self.ranks[rank].pending.push((request, expected));
                continue;
            };
            self.results.push((rank, result.as_ref().err().map(|error| error.cause)));
            match result {
                Ok(outcome) => {
                    self.check(&outcome, &expected);
                    self.ranks[rank].groups.extend(outcome.group.filter(|_| !is_leaving));
                }
                Err(error) => self.judge(&error),
            }
            if matches!(expected, Expected::Exit) {
                self.mesh.exit(rank);
            }
        }
    }

    fn check(&mut self, outcome: &Outcome, expected: &Expected) {
        let buffer: &Buffer = &outcome.buffer;
        match *expected {
            _ if self.tampered => {}
            Expected::Bytes(ref bytes) => assert!(buffer.bytes() == bytes, "wrong bytes"),
            Expected::Message(group, tag, me) => {
                let sent = self.sent.entry((group, outcome.from, me, tag)).or_default();
                let at = sent.iter().position(|bytes| *bytes == buffer.bytes()[..outcome.len]);
                sent.remove(at.expect("a message that was never sent, or that came twice"));
            }
            Expected::Anything | Expected::Exit => {}
        }
    }

    fn judge(&self, error: &Error) {
        assert_readable(error);
        assert!(self.tampered || self.excused.contains(&error.cause), "nothing explains {error}");
    }
}
