//! How a join succeeds: the table comes down, and what came ahead of it is let through.

use std::sync::Arc;

use bytes::Bytes;

use super::roster::duplicate_rank;
use crate::error::Party;
use crate::group::link::Role;
use crate::group::wire::{Control, Header, Kind, Payload, Violation};
use crate::group::{Action, GroupId, LinkId, Members, Node, Outcome, PeerId, Table};

impl Node {
    /// Ends the join here, and passes the table down.
    pub(super) fn release_ranks(&mut self, bytes: Bytes) -> Result<(), Violation> {
        let Some(nranks) = self.joining().map(|join| join.nranks) else { return Ok(()) };
        let table = Table::parse(bytes.clone(), nranks)?;
        let me = self.me.id;
        if !table.holds(me) {
            let first = table.contact(me.rank).unwrap_or_default().party();
            self.fail(GroupId::WORLD, duplicate_rank(first, self.local_party()));
            return Ok(());
        }
        let Some(join) = self.join.take() else { return Ok(()) };
        self.links.act(Action::StopListening);
        self.table = Some(table.clone());

        // Other hosts come first, as they have further to pass things on.
        let mut links = self.links.select(|link| link.role != Role::Root);
        let rank_of = |node: &Self, id| node.links.get(id).map_or(0, |link| link.peer.rank);
        links.sort_by_cached_key(|&id| table.leader(rank_of(self, id)) == table.leader(me.rank));
        let mut neighbours = Vec::new();
        for id in links {
            self.admit(id);
            let Some(link) = self.links.writer(id).filter(|link| link.role == Role::Tree) else {
                continue;
            };
            neighbours.push(link.peer.rank);
            if Some(id) != join.parent {
                link.needed = true;
                link.outbox.push_shared(Header::new(Kind::Table, GroupId::WORLD, 0), &bytes);
            }
        }
        join.root.into_iter().for_each(|root| self.links.finish(root, &Control::Done));

        let members = Arc::new(Members::world(table, me.rank));
        let world = self.groups.entry(GroupId::WORLD).or_default();
        world.calls.set_neighbours(neighbours);
        world.members = Some(members.clone());
        let group = Some((GroupId::WORLD, members));
        self.end_request(join.request, Ok(Outcome { group, ..Outcome::default() }));
        self.replay(join.deferred);
        Ok(())
    }

    fn replay(&mut self, deferred: Vec<(LinkId, Option<(Header, Bytes)>)>) {
        for (link, frame) in deferred {
            let Some((header, payload)) = frame else {
                self.link_ended(link, None);
                continue;
            };
            self.release_early(payload.len());
            if self.links.get(link).is_some_and(|link| link.role != Role::Stray)
                && let Err(violation) = self.handle_frame(link, header, Payload::Shared(payload))
            {
                self.handle_violation(link, violation);
            }
        }
    }

    /// Tells a process that is not in the table why, and drops it.
    pub(in crate::group) fn turn_away(&mut self, link: LinkId, caller: PeerId) {
        let late = Party { rank: Some(caller.rank), ..Party::default() };
        let error = duplicate_rank(self.party(caller.rank), late);
        self.links.finish(link, &Control::Fail { group: GroupId::WORLD, error, dead: None });
    }
}
