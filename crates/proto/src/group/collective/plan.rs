//! Schedules for large collectives, as pure functions of who is on which host.
//!
//! A plan starts only after a barrier has shown that every rank is in the same call. So each rank
//! knows what it will get from whom, and bytes go straight into place with no header of their own.

use std::collections::VecDeque;
use std::ops::Range;

use super::layout::Layout;
use crate::group::buffer::Spans;
use crate::group::directory::Hosts;
use crate::group::ids::Map;
use crate::group::limits::CHUNK;

/// What one rank does. Peers are ranks of the group.
#[derive(Default)]
pub(super) struct Plan {
    pub steps: VecDeque<Step>,
    /// Where the bytes from each peer go, in the order that it sends them.
    pub incoming: Map<u32, Spans>,
    /// How much scratch space must follow the buffer.
    pub scratch: usize,
}

pub(super) enum Step {
    Send(u32, Spans),
    /// Waits until this many bytes in all have come from the peer.
    Await(u32, usize),
    /// Waits until all that was sent is written, so that its memory can be used again.
    Flush,
    /// Copies from the first places to the second: from buffer to scratch space, or back.
    Copy(Spans, Spans),
}

/// Hands out places in the scratch space.
struct Scratch {
    free: usize,
}

/// The leaders of the first 2^k hosts, which exchange along the edges of a hypercube. Each speaks
/// for its own host, and for one of the hosts past 2^k if there is one left.
struct Hubs<'a> {
    hosts: &'a Hosts,
    count: usize,
}

/// Each NIC sends and receives the result about once, in log(hosts) steps.
pub(super) fn allgather(hosts: &Hosts, me: u32, layout: &Layout) -> Plan {
    let hubs = Hubs::new(hosts);
    let blocks = |ranks: &mut dyn Iterator<Item = u32>| {
        let mut ranks: Vec<u32> = ranks.collect();
        ranks.sort_unstable();
        ranks.into_iter().map(|rank| layout.block(rank)).collect::<Spans>()
    };
    let below = |rank| blocks(&mut hubs.behind(rank).into_iter());
    let rest = |rank| {
        let mut from = 0;
        let mut gaps: Spans = (below(rank).ranges())
            .map(|block| std::mem::replace(&mut from, block.end)..block.start)
            .collect();
        gaps.push(from..layout.total());
        gaps
    };

    let mut plan = Plan::default();
    let children = hubs.children(me);
    for &child in &children {
        plan.receive(child, below(child));
    }
    if let Some(parent) = hubs.parent(me) {
        plan.send(parent, below(me));
        plan.receive(parent, rest(me));
    } else {
        let hub = hosts.host_of(me);
        for width in hubs.widths() {
            let half = |hub: usize| blocks(&mut hubs.ranks(hub / width * width, width));
            let partner = hosts.leader(hub ^ width);
            plan.send(partner, half(hub));
            plan.receive(partner, half(hub ^ width));
        }
    }
    for &child in &children {
        plan.send(child, rest(child));
    }
    plan
}

/// Chunks flow down a binary tree of hosts, so each NIC sends the data at most three times.
pub(super) fn broadcast(hosts: &Hosts, me: u32, root: u32, len: usize) -> Plan {
    let upstream = hosts.toward(me, root, 2);
    let mut downstream = hosts.neighbours(me, 2);
    downstream.retain(|&rank| Some(rank) != upstream);

    let mut plan = Plan::default();
    for start in (0..len).step_by(CHUNK) {
        let chunk = start..len.min(start + CHUNK);
        if let Some(upstream) = upstream {
            plan.receive(upstream, chunk.clone().into());
        }
        for &rank in &downstream {
            plan.send(rank, chunk.clone().into());
        }
    }
    plan
}

/// Leaders relay other ranks' cells, so large ones go a slice at a time, which bounds what they hold.
///
/// Slices take turns in two scratch areas. No peer sends us any of the next slice until it has had
/// some of this one, which we send only once the last one is flushed.
pub(super) fn alltoall(hosts: &Hosts, me: u32, size: usize, cell: usize) -> Plan {
    // Any narrower, and a slice would cost more in its list of places than in its bytes.
    const LEAST_WIDTH: usize = 4 << 10;
    let width = (CHUNK / size).max(LEAST_WIDTH);
    let (mut plan, mut area) = (Plan::default(), 0);
    for (index, start) in (0..cell).step_by(width).enumerate() {
        let end = cell.min(start + width);
        let row = (0..size).map(|to| to * cell + start..to * cell + end).collect();
        let mut scratch = Scratch { free: size * cell + index % 2 * area };
        plan.steps.push_back(Step::Flush);
        alltoall_slice(&mut plan, hosts, me, row, end - start, &mut scratch);
        plan.scratch = plan.scratch.max(scratch.free - size * cell);
        if index == 0 {
            area = plan.scratch;
        }
    }
    plan
}

/// Hubs collect whole rows, swap halves of them in log(hosts) steps, and hand out columns.
fn alltoall_slice(
    plan: &mut Plan,
    hosts: &Hosts,
    me: u32,
    row: Spans,
    cell: usize,
    scratch: &mut Scratch,
) {
    let hubs = Hubs::new(hosts);
    let (row_len, size) = (row.len(), row.len() / cell);
    let children = hubs.children(me);
    let parent = hubs.parent(me);
    if let (Some(parent), []) = (parent, &children[..]) {
        plan.send(parent, row.clone());
        return plan.receive(parent, row);
    }

    // The rows of everyone behind us, in the order of `behind`, which starts with us.
    let own = scratch.take(row_len);
    plan.steps.push_back(Step::Copy(row.clone(), own.clone().into()));
    for &child in &children {
        let rows = scratch.take(hubs.behind(child).len() * row_len);
        plan.receive(child, rows.into());
    }
    let rows = own.start..scratch.free;
    if let Some(parent) = parent {
        // The hub answers only once it has all of these, so its answer can take their place.
        plan.send(parent, rows.clone().into());
        plan.receive(parent, rows.clone().into());
        let column =
            |i: usize| Spans::from(rows.start + i * row_len..rows.start + (i + 1) * row_len);
        for (i, &child) in children.iter().enumerate() {
            plan.send(child, column(i + 1));
        }
        return plan.steps.push_back(Step::Copy(column(0), row));
    }

    // A row that a partner passed on holds only some cells, in the order of `hubs.ranks`.
    let mut slot = vec![0; size];
    for (i, rank) in hubs.ranks(0, hubs.count).enumerate() {
        slot[rank as usize] = i;
    }
    let mut row_of: Vec<Option<(usize, Option<usize>)>> = vec![None; size];
    for (i, source) in hubs.behind(me).into_iter().enumerate() {
        row_of[source as usize] = Some((rows.start + i * row_len, None));
    }
    let place = |(start, first_slot): (usize, Option<usize>), to: u32| {
        let index = first_slot.map_or(to as usize, |first| slot[to as usize] - first);
        start + index * cell..start + (index + 1) * cell
    };

    let hub = hosts.host_of(me);
    for width in hubs.widths().rev() {
        let partner = hub ^ width;
        let half = |hub: usize| hubs.ranks(hub / width * width, width).collect::<Vec<_>>();
        let (ours, theirs) = (half(hub), half(partner));
        let held = row_of.iter().flatten();
        let cells = held.flat_map(|&row| theirs.iter().map(move |&to| place(row, to)));
        plan.send(hosts.leader(partner), cells.collect());

        let partner_heard = (partner % (2 * width)..hubs.count).step_by(2 * width);
        let mut sources: Vec<u32> = partner_heard.flat_map(|hub| hubs.ranks(hub, 1)).collect();
        sources.sort_unstable();
        let part_len = ours.len() * cell;
        let parts = scratch.take(sources.len() * part_len);
        for (i, &source) in sources.iter().enumerate() {
            let first_slot = slot[ours[0] as usize];
            row_of[source as usize] = Some((parts.start + i * part_len, Some(first_slot)));
        }
        plan.receive(hosts.leader(partner), parts.into());
    }

    let column = |to: u32| row_of.iter().flatten().map(move |&row| place(row, to));
    for &child in &children {
        plan.send(child, hubs.behind(child).into_iter().flat_map(column).collect());
    }
    plan.steps.push_back(Step::Copy(column(me).collect(), row));
}

impl Plan {
    fn send(&mut self, peer: u32, spans: Spans) {
        if spans.len() > 0 {
            self.steps.push_back(Step::Send(peer, spans));
        }
    }

    fn receive(&mut self, peer: u32, spans: Spans) {
        let incoming = self.incoming.entry(peer).or_default();
        for range in spans.ranges() {
            incoming.push(range);
        }
        self.steps.push_back(Step::Await(peer, incoming.len()));
    }
}

impl Scratch {
    fn take(&mut self, len: usize) -> Range<usize> {
        self.free += len;
        self.free - len..self.free
    }
}

impl<'a> Hubs<'a> {
    fn new(hosts: &'a Hosts) -> Self {
        Self { hosts, count: 1 << hosts.count().ilog2() }
    }

    /// The distances between partners: 1, 2, 4 and so on.
    fn widths(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.count.ilog2()).map(|bit| 1 << bit)
    }

    fn parent(&self, rank: u32) -> Option<u32> {
        let host = self.hosts.host_of(rank);
        if self.hosts.leader(host) != rank {
            return Some(self.hosts.leader(host));
        }
        host.checked_sub(self.count).map(|hub| self.hosts.leader(hub))
    }

    fn children(&self, rank: u32) -> Vec<u32> {
        let host = self.hosts.host_of(rank);
        if self.hosts.leader(host) != rank {
            return Vec::new();
        }
        let guest = Some(host + self.count).filter(|&guest| guest < self.hosts.count());
        let guest = guest.map(|guest| self.hosts.leader(guest));
        guest.into_iter().chain(self.hosts.ranks(host)[1..].iter().copied()).collect()
    }

    /// `rank`, and then everyone whose data passes through it.
    fn behind(&self, rank: u32) -> Vec<u32> {
        let below = self.children(rank).into_iter().flat_map(|child| self.behind(child));
        std::iter::once(rank).chain(below).collect()
    }

    /// Everyone that `count` hubs from `first` on speak for.
    fn ranks(&self, first: usize, count: usize) -> impl Iterator<Item = u32> + '_ {
        (first..first + count).flat_map(|hub| self.behind(self.hosts.leader(hub)))
    }
}
