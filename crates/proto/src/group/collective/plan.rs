//! Schedules for large collectives, as pure functions of who is on which host.
//!
//! A plan starts only after a barrier has shown that every rank is in the same call. So each rank
//! knows what it will get from whom, and bytes go straight into place with no header of their own.

use std::collections::VecDeque;
use std::ops::Range;

use super::Layout;
use crate::group::Map;
use crate::group::buffer::Spans;
use crate::group::limits::CHUNK;
use crate::group::members::Hosts;

/// What one rank does. Peers are ranks of the group.
#[derive(Default)]
pub(in crate::group) struct Plan {
    pub steps: VecDeque<Step>,
    /// Where the bytes from each peer go, in the order that it sends them.
    pub incoming: Map<u32, Spans>,
    /// How much scratch space must follow the buffer.
    pub scratch: usize,
}

pub(in crate::group) enum Step {
    Send(u32, Spans),
    /// Waits until this many bytes in all have come from the peer.
    Await(u32, usize),
    /// Copies the buffer to the start of the scratch space.
    Stash,
    /// Fills the buffer from these places in the scratch space.
    Collect(Spans),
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
    children.iter().for_each(|&child| plan.receive(child, below(child)));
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
    children.iter().for_each(|&child| plan.send(child, rest(child)));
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
        downstream.iter().for_each(|&rank| plan.send(rank, chunk.clone().into()));
    }
    plan
}

/// Hubs collect whole rows, swap halves of them in log(hosts) steps, and hand out columns.
pub(super) fn alltoall(hosts: &Hosts, me: u32, size: usize, cell: usize) -> Plan {
    let hubs = Hubs::new(hosts);
    let row_len = size * cell;
    let mut plan = Plan::default();
    let children = hubs.children(me);
    let parent = hubs.parent(me);
    if let (Some(parent), []) = (parent, &children[..]) {
        plan.send(parent, (0..row_len).into());
        plan.receive(parent, (0..row_len).into());
        return plan;
    }

    // The rows of everyone behind us, in the order of `behind`, which starts with us.
    let own = plan.allocate(row_len, row_len);
    plan.steps.push_back(Step::Stash);
    for &child in &children {
        let rows = plan.allocate(row_len, hubs.behind(child).len() * row_len);
        plan.receive(child, rows.into());
    }
    let rows = own.start..row_len + plan.scratch;
    if let Some(parent) = parent {
        // The hub answers only once it has all of these, so its answer can take their place.
        plan.send(parent, rows.clone().into());
        plan.receive(parent, rows.clone().into());
        let column =
            |i: usize| Spans::from(rows.start + i * row_len..rows.start + (i + 1) * row_len);
        children.iter().enumerate().for_each(|(i, &child)| plan.send(child, column(i + 1)));
        plan.steps.push_back(Step::Collect(column(0)));
        return plan;
    }

    // A row that a partner passed on holds only some cells, in the order of `hubs.ranks`.
    let mut slot = vec![0; size];
    hubs.ranks(0, hubs.count).enumerate().for_each(|(i, rank)| slot[rank as usize] = i);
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
        let parts = plan.allocate(row_len, sources.len() * part_len);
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
    plan.steps.push_back(Step::Collect(column(me).collect()));
    plan
}

impl Plan {
    fn send(&mut self, peer: u32, spans: Spans) {
        if spans.len() > 0 {
            self.steps.push_back(Step::Send(peer, spans));
        }
    }

    fn receive(&mut self, peer: u32, spans: Spans) {
        let incoming = self.incoming.entry(peer).or_default();
        spans.ranges().for_each(|range| incoming.push(range));
        self.steps.push_back(Step::Await(peer, incoming.len()));
    }

    fn allocate(&mut self, buffer_len: usize, len: usize) -> Range<usize> {
        self.scratch += len;
        buffer_len + self.scratch - len..buffer_len + self.scratch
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
