//! Dials for connections of the caller's, such as those to a proxy.

use super::dial::{Dial, Reason, Verdict};
use super::io::{Io, NetEvent};
use super::route::expects_trouble;
use super::tunnel::Tunnels;
use crate::group::fault::PathFault;
use crate::group::ids::{LinkId, Map, PeerId};
use crate::group::machine::Action;
use crate::group::timer::NetTimer;
use crate::{Error, Result, SocketType};

/// Each is known by a ticket: a link that stays open until the caller has taken the connection.
#[derive(Default)]
pub(super) struct Connects(Map<LinkId, Dial>);

impl Connects {
    pub(super) fn start(&mut self, io: &mut Io, peer: PeerId, socket_type: SocketType) -> LinkId {
        let is_local = io.directory.is_on_this_host(peer.rank);
        let dial = Dial::start(io, (peer, is_local), socket_type, Reason::FirstUse, None);
        let NetTimer::Connect(ticket) = dial.timer() else { unreachable!("it is for no channel") };
        self.0.insert(ticket, dial);
        ticket
    }

    pub(super) fn diagnosis(&self, io: &Io, ticket: LinkId) -> Option<Error> {
        Some(self.0.get(&ticket)?.diagnosis(io))
    }

    pub(super) fn trouble(&self, io: &Io, ticket: LinkId) -> Option<Error> {
        self.0.get(&ticket)?.trouble(io)
    }

    pub(super) fn troubles(&self, io: &Io) -> impl Iterator<Item = Error> {
        self.0.values().filter_map(|dial| dial.trouble(io))
    }

    pub(super) fn tickets_to(&self, rank: u32) -> Vec<LinkId> {
        self.0.iter().filter(|(_, dial)| dial.peer().rank == rank).map(|(&link, _)| link).collect()
    }

    pub(super) fn cancel(&mut self, io: &mut Io, ticket: LinkId) {
        if let Some(dial) = self.0.remove(&ticket) {
            dial.stop(io);
        }
        io.close(ticket);
    }

    pub(super) fn end(&mut self, io: &mut Io, ticket: LinkId, result: Result<()>) -> Option<Dial> {
        let dial = self.0.remove(&ticket)?;
        dial.stop(io);
        io.events.push_back(NetEvent::Dialled(ticket, result));
        Some(dial)
    }

    /// Gives a dial some input, and acts on its verdict.
    pub(super) fn step(
        &mut self,
        io: &mut Io,
        tunnels: &mut Tunnels,
        ticket: LinkId,
        input: impl FnOnce(&mut Dial, &mut Io) -> Verdict,
    ) {
        let Some(dial) = self.0.get_mut(&ticket) else { return };
        let (peer, host) = (dial.peer(), io.host_of(dial.peer()));
        let hop = match input(dial, io) {
            Verdict::Relay(hop) => hop,
            Verdict::Gone(error) | Verdict::Dead(error) | Verdict::Failed(error) => {
                return drop(self.end(io, ticket, Err(error)));
            }
            // A connection cannot move later, so it is relayed early only on a known bad network.
            Verdict::Wait => match dial.relay(io) {
                Some(hop) if expects_trouble(&io.directory, peer) && dial.is_failing(io) => hop,
                _ => return,
            },
        };
        if io.hosts.relayed.insert(host) {
            let finding = io.error(PathFault::Relayed { peer, hop, trouble: dial.diagnosis(io) });
            io.act(Action::Finding(finding));
        }
        io.give_up_dialling(peer);
        tunnels.open(io, peer, dial.socket_type(), ticket);
        self.end(io, ticket, Ok(()));
    }
}
