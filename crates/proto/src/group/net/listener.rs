//! What a rank does when others cannot reach its listener.

use std::time::Instant;

use super::io::{Io, NetEvent};
use crate::group::machine::Action;
use crate::group::timer::timeouts::PORT_MOVE;
use crate::group::wire::{Answer, RouteMessage};
use crate::judge::ListenerReport;

/// How many more ports a rank opens for callers that cannot reach its first.
const MAX_MOVES: usize = 3;

/// It has its own host try the port, opens another in case a rule captures the first, and answers.
#[derive(Default)]
pub(super) struct Listener {
    /// Who waits for the answer: a rank, or the root if `None`.
    askers: Vec<Option<u32>>,
    /// What the listener sees, while a port is being opened.
    report: Option<ListenerReport>,
    /// The ports opened since, each with when.
    moves: Vec<(u16, Instant)>,
}

impl Listener {
    pub(super) fn handle_complaint(&mut self, io: &mut Io, asker: Option<u32>) {
        if self.askers.is_empty() {
            io.act(Action::InspectListener(io.directory.own_addresses().first().copied()));
        }
        if !self.askers.contains(&asker) {
            self.askers.push(asker);
        }
    }

    pub(super) fn handle_report(&mut self, io: &mut Io, report: ListenerReport) {
        // A full queue explains itself. Otherwise something may capture the port.
        let may_be_captured = report.port != 0 && report.queued == 0;
        let is_due = self.moves.last().is_none_or(|&(_, opened)| io.now() - opened >= PORT_MOVE);
        if may_be_captured && is_due && self.moves.len() < MAX_MOVES {
            self.report = Some(report);
            io.act(Action::OpenPort);
        } else {
            self.answer(io, report, may_be_captured);
        }
    }

    pub(super) fn handle_port(&mut self, io: &mut Io, port: Option<u16>) {
        self.moves.extend(port.map(|port| (port, io.now())));
        if let Some(report) = self.report.take() {
            self.answer(io, report, true);
        }
    }

    fn answer(&mut self, io: &mut Io, report: ListenerReport, offers_port: bool) {
        let moved_to = if offers_port { self.moves.last().map(|&(port, _)| port) } else { None };
        for asker in self.askers.drain(..) {
            let (answer, target) = (Answer::Listening { report, moved_to }, io.directory.rank());
            match asker {
                Some(origin) => {
                    io.routed.push_back(RouteMessage::Answer { origin, target, answer })
                }
                None => io.events.push_back(NetEvent::ListenerSeen(answer)),
            }
        }
    }
}
