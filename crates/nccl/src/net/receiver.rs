//! The receiving end of a comm.

use std::io::IoSliceMut;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rankwire_proto::error::{Party, Phase};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sync::Mutex;
use rankwire_socket::{Connection, Received};

use super::acceptor::Inlet;
use super::flows::{Flow, Flows, Need};
use super::widening::WELCOME;
use crate::stream::{Inbox, MAX_FLOWS, Reader, ReaderState, Source};

/// How often a receiver that is waiting looks for flows that the sender is adding.
const ADMIT_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Receiver {
    flows: Flows<ReceiveFlow>,
    inlet: Inlet,
    next_admit: Instant,
}

#[derive(Debug)]
pub(super) struct ReceiveFlow {
    connection: Connection,
    reader: Reader<'static>,
    /// It was added later, and nothing has come on it. If its sender gives it up now, nothing is lost.
    is_unused: bool,
    was_given_up: bool,
}

impl Receiver {
    pub(super) fn new(flow: Connection, inlet: Inlet, threads: usize) -> Self {
        let flows = Flows::new(ReceiveFlow::new(flow, false), Mutex::default(), threads);
        Self { flows, inlet, next_admit: Instant::now() + ADMIT_INTERVAL }
    }

    pub(super) fn post(&mut self, buffer: &'static mut [u8]) -> Option<usize> {
        let slot = self.flows.work().lock().post(buffer)?;
        self.flows.wake_helpers();
        Some(slot)
    }

    pub(super) fn test(&mut self, slot: usize) -> Result<Option<usize>> {
        let mut has_moved = true;
        loop {
            // A helper's flow delivers its last chunk before it closes, so this must be read first.
            let has_ended = self.flows.count() == 0;
            let done = self.flows.work().lock().take(slot);
            if done.is_some() {
                self.flows.stop_waiting();
                return Ok(done);
            }
            if has_ended {
                return Err(closed(self.flows.peer().clone(), "a receive was waiting"));
            }
            if !has_moved {
                break;
            }
            has_moved = self.flows.advance()? > 0;
        }
        let now = Instant::now();
        if now >= self.next_admit {
            self.next_admit = now + ADMIT_INTERVAL;
            self.admit_flows();
        }
        self.flows.keep_waiting(now).map(|()| None)
    }

    pub(super) fn flow_count(&self) -> usize {
        self.flows.count()
    }

    fn admit_flows(&mut self) {
        while let Some(mut flow) = self.inlet.extra_flow() {
            if self.flows.count() < MAX_FLOWS && flow.write(&[WELCOME]) == Ok(1) {
                self.flows.add(ReceiveFlow::new(flow, true));
            }
        }
    }
}

impl ReceiveFlow {
    fn new(connection: Connection, is_extra: bool) -> Self {
        Self { connection, reader: Reader::default(), is_unused: is_extra, was_given_up: false }
    }
}

impl Flow for ReceiveFlow {
    type Work = Mutex<Inbox<'static>>;

    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn connection_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }

    fn need(&self, _: &Self::Work) -> Need {
        match self.reader.state() {
            _ if self.was_given_up => Need::Closing,
            ReaderState::Starved => Need::Socket(PollFlags::POLLIN),
            ReaderState::Holding => Need::Retry,
            ReaderState::Ended | ReaderState::CutShort => Need::Closing,
        }
    }

    fn advance(&mut self, inbox: &Self::Work) -> Result<usize> {
        match self.reader.advance(&mut self.connection, inbox) {
            Ok(_) if self.reader.state() == ReaderState::CutShort => {
                Err(closed(self.connection.peer_party(), "a message was part-way here"))
            }
            Ok(bytes) => {
                self.is_unused &= bytes == 0 && self.reader.state() == ReaderState::Starved;
                Ok(bytes)
            }
            // A sender that closes a flow before it has read the welcome resets it.
            Err(error) if self.is_unused && error.cause == Cause::PeerExited => {
                self.was_given_up = true;
                Ok(0)
            }
            Err(error) if error.peer.address.is_none() => {
                let peer = self.connection.peer_party();
                Err(error.with_note(format!("it came from {peer}")).with_peer(peer))
            }
            Err(error) => Err(error),
        }
    }
}

impl Source for Connection {
    fn read(&mut self, slices: &mut [IoSliceMut]) -> Result<Received> {
        self.read_vectored(slices)
    }

    fn is_direct(&self) -> bool {
        !self.is_encrypted()
    }
}

fn closed(peer: Party, meanwhile: &str) -> Error {
    Error::new(Cause::PeerExited, format!("the sender at {peer} closed the connection"))
        .with_phase(Phase::Call)
        .with_peer(peer)
        .with_note(meanwhile)
        .with_likely("that process exited or was killed, or its communicator failed or was aborted")
        .with_advice("look at its log, and at `dmesg` on its host for the OOM killer")
}
