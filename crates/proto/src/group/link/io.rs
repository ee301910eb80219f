//! A node's side of [`Machine`]: frames are decoded here and passed to the part that owns them.

use std::io::IoSlice;
use std::time::Duration;

use bytes::Bytes;

use super::{Role, State};
use crate::Error;
use crate::group::buffer::{Memory, Spans};
use crate::group::wire::{Control, Header, Item, Kind, Payload, Violation};
use crate::group::{Action, LinkId, Machine, Node, PeerId, Table};

/// A shorter place is filled by a copy, which costs less than a read of its own.
const WORTH_A_READ: usize = 8 << 10;

impl Machine for Node {
    fn handle_accept(&mut self, caller: PeerId) -> LinkId {
        let link = self.links.add(caller, Role::Direct, State::Open);
        if self.table.is_some() {
            self.admit(link);
            self.greet_while_leaving(link);
        } else {
            self.tell_failures(link);
        }
        link
    }

    fn handle_bytes(&mut self, id: LinkId, mut bytes: &[u8], owner: Option<&Bytes>) {
        while let Some(link) = self.links.get_mut(id).filter(|link| link.is_heeded()) {
            let from = link.peer.rank;
            let awaits_table = self.table.is_none() && link.role == Role::Tree;
            link.decoder.max_table = if awaits_table { Table::max_len(self.nranks) } else { 0 };
            let handled = match link.decoder.next(&mut bytes, owner) {
                Ok(None) => break,
                Ok(Some(Item::Frame(header, payload))) => self.handle_frame(id, header, payload),
                Ok(Some(Item::Chunk(header, chunk))) => self.handle_chunk(from, header, chunk),
                Ok(Some(Item::NoRoom(error))) => {
                    self.abort_all(&error.summary);
                    self.links.wind_up(id);
                    break;
                }
                Err(violation) => Err(violation),
            };
            if let Err(violation) = handled {
                self.handle_violation(id, violation);
            }
        }
        self.advance_leave();
    }

    fn read_in_place(
        &mut self,
        id: LinkId,
        read: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let link = self.links.get(id)?;
        let (from, (header, left)) = (link.peer.rank, link.decoder.open_chunk()?);
        let (memory, spans) = self.chunk_target(from, header)?;
        let place = spans.front(left).filter(|place| place.len() >= WORTH_A_READ)?;
        let len = read(memory.get_mut(place));
        spans.advance(len);
        self.links.get_mut(id)?.decoder.skip(len);
        self.chunk_placed(from, header, len);
        Some(len)
    }

    fn handle_unacknowledged(&mut self, id: LinkId, len: u64) {
        let Some(link) = self.links.get(id) else { return };
        // The unacknowledged bytes may be those of large payloads, which only makes this too low.
        let (rank, delivered) = (link.peer.rank, link.outbox.written().checked_sub(len));
        if let (Some(offset), Some((sending, _))) = (delivered, self.existing_link(rank))
            && sending == id
        {
            self.note_delivered(rank, offset);
            self.advance_leave();
        }
    }

    fn handle_end(&mut self, id: LinkId, error: Option<Error>) {
        self.link_ended(id, error);
        self.advance_leave();
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.links.poll_action()
    }

    fn poll_writable(&mut self) -> Option<LinkId> {
        self.forward_check_ins();
        self.links.poll_writable()
    }

    fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize) {
        self.write_link(link, write);
        self.advance_leave();
    }
}

impl Node {
    /// Takes a link's next bytes with no copy, for a driver whose links are in memory. Payloads of
    /// large calls are not among them, so call [`Machine::transmit`] once this gives `None`.
    pub fn take_output(&mut self, id: LinkId) -> Option<Bytes> {
        self.links.get_mut(id).filter(|link| link.flows.is_empty())?.outbox.pop()
    }

    pub(in crate::group) fn handle_frame(
        &mut self,
        link: LinkId,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let Some(from) = self.links.get(link).map(|link| link.peer.rank) else { return Ok(()) };
        if self.table.is_none() {
            return self.handle_join_frame(link, header, payload);
        }
        match header.kind {
            Kind::Message => self.handle_message(from, header, payload),
            Kind::Share | Kind::Result => self.handle_call_frame(from, header, payload),
            Kind::Control => {
                self.handle_control(link, from, Control::parse(&payload)?.within(self.nranks))
            }
            // A second claimant to a rank, which came too late. The table tells it so.
            Kind::CheckIns => Ok(()),
            Kind::Table | Kind::MessageChunk | Kind::CallChunk => Err(Violation("a second table")),
        }
    }

    fn handle_control(
        &mut self,
        link: LinkId,
        from: u32,
        control: Control,
    ) -> Result<(), Violation> {
        match control {
            Control::Offer { group, tag, offer, len } => {
                return self.handle_offer(from, group, tag, offer, len);
            }
            Control::Pull { offer, stream } => self.handle_pull(from, offer, stream),
            Control::Taken { offer } => self.handle_taken(from, offer),
            Control::Credit(bytes) => self.handle_credit(from, bytes),
            Control::Collect(group) => self.handle_collect(from, group),
            Control::Confirm(offset) => self.tell(from, &Control::Confirmed(offset)),
            Control::Confirmed(offset) => self.note_delivered(from, offset),
            Control::Watch { group, ancestors } => self.handle_watch(from, group, &ancestors),
            Control::WatchAll { group, ancestors } => {
                self.handle_watch_all(from, group, &ancestors)
            }
            Control::Losses { group, errors } => self.handle_losses(from, group, errors),
            Control::Undecided { group, error, is_poll } => {
                self.handle_undecided(from, group, error, is_poll)
            }
            Control::Decided { group, succeeded } => self.handle_decided(from, group, succeeded),
            Control::Inquire(question) => self.handle_inquiry(from, question),
            Control::Heard => self.inquiries.heard(from, self.now),
            Control::Reply(question, blame) => self.handle_reply(from, question, *blame),
            Control::Ask { origin, target } => self.route_ask(origin, target),
            Control::Answer { origin, target, answer } => self.route_answer(origin, target, answer),
            Control::Fail { group, error, dead } => self.handle_fail(from, group, error, dead),
            Control::Aside(words) => self.note_last_words(from, words),
            Control::Leave(group) => self.handle_leave(from, group),
            Control::Spare => self.links.get_mut(link).into_iter().for_each(|l| l.spare = true),
            Control::Goodbye => self.handle_goodbye(link),
            // The peer waits, perhaps for bytes that we have written and the path has lost.
            Control::Ping => self.links.act(Action::CheckLink(link, Duration::ZERO)),
            // These crossed the table on its way down.
            Control::Overdue | Control::Warning(_) | Control::Present(_) => {}
            Control::Register(_)
            | Control::Top { .. }
            | Control::Attach(_)
            | Control::Attached
            | Control::Unreachable(_)
            | Control::RollCall { .. }
            | Control::Done => return Err(Violation("a message of the join, after the join")),
        }
        Ok(())
    }

    fn handle_chunk(&mut self, from: u32, header: Header, chunk: &[u8]) -> Result<(), Violation> {
        // With no target, the call has failed or was withdrawn.
        let Some((memory, spans)) = self.chunk_target(from, header) else { return Ok(()) };
        if chunk.len() > spans.len() {
            return Err(Violation("more bytes than the call holds"));
        }
        memory.scatter(spans, chunk);
        self.chunk_placed(from, header, chunk.len());
        Ok(())
    }

    fn chunk_target(&mut self, from: u32, header: Header) -> Option<(&mut Memory, &mut Spans)> {
        match header.kind {
            Kind::CallChunk => self.call_chunk_target(from, header),
            _ => self.message_chunk_target(from, header.number()),
        }
    }

    fn chunk_placed(&mut self, from: u32, header: Header, len: usize) {
        match header.kind {
            Kind::CallChunk => self.call_chunk_placed(from, header.group(), len),
            _ => self.message_chunk_placed(header.number()),
        }
    }
}
