//! What a reply means to the client.

use std::time::Duration;

use super::table::{SMALLEST_CLAIM, quoted};
use super::wire::{Command, DONE, FIRST_FIELD, GIVEN_UP, Packet};
use crate::error::{Party, Phase};
use crate::judge::seconds;
use crate::memory::{self, Headroom};
use crate::{Cause, Error, Result};

/// The reply to a command that was carried out.
#[derive(Debug)]
pub struct Reply {
    /// A sum, a count or a truth value.
    pub number: i64,
    packet: Vec<u8>,
}

/// Whether `error` says that a store, which works, did not get what a call waited for in time.
pub fn is_timeout(error: &Error) -> bool {
    error.cause == Cause::PeerStalled && error.phase == Some(Phase::Call) && error.ranks.is_empty()
}

impl Reply {
    /// Reads the reply to a `command` that `me` has sent, and would wait for until `timeout`.
    pub fn decode(bytes: Vec<u8>, command: Command, me: &Party, timeout: Duration) -> Result<Self> {
        let malformed = || Error::new(Cause::NotAPeer, "the store's reply is malformed");
        let mut packet = Packet::decode(&bytes).ok_or_else(malformed)?;
        let error = match packet.tag {
            DONE => return Ok(Self { number: packet.number, packet: bytes }),
            GIVEN_UP => timed_out(command, packet, me, timeout),
            _ => {
                let cause = Cause::from_code(packet.number as i32).ok_or_else(malformed)?;
                let text = String::from_utf8_lossy(packet.fields.take_one());
                Error::new(cause, format!("the store's {} failed: {text}", command.name()))
            }
        };
        Err(error.with_phase(Phase::Call).with_local(me.clone()))
    }

    /// Its only string. That keeps the reply's memory, as fresh pages cost more than the socket does.
    pub fn into_value(mut self) -> Option<Vec<u8>> {
        if self.packet.len() < FIRST_FIELD {
            return None;
        }
        self.packet.drain(..FIRST_FIELD);
        Some(self.packet)
    }

    /// Copies of its strings.
    pub fn into_values(self) -> Result<Vec<Vec<u8>>> {
        let (mut values, mut headroom) = (Vec::new(), Headroom::default());
        for value in Packet::decode(&self.packet).map(|packet| packet.fields).unwrap_or_default() {
            headroom.claim(value.len().max(SMALLEST_CLAIM))?;
            memory::reserve(&mut values, 1)?;
            values.push(memory::copy_of(value)?);
        }
        Ok(values)
    }
}

fn timed_out(command: Command, packet: Packet, me: &Party, timeout: Duration) -> Error {
    let keys: Vec<_> = packet.fields.map(quoted).collect();
    let (count, named, keys) = (packet.number, keys.len() as i64, keys.join(", "));
    let awaited = match command {
        Command::Barrier => format!("the barrier {keys}, which {count} reached"),
        Command::Pop => format!("an item in the queue {keys}"),
        _ if count > named => format!("the keys {keys} and {} more", count - named),
        _ => format!("the key{} {keys}", if count == 1 { "" } else { "s" }),
    };
    let waited = seconds(timeout);
    let summary = format!("{me} timed out after {waited} waiting in the store for {awaited}");
    let mut error = Error::new(Cause::PeerStalled, summary)
        .with_note("the store itself answers")
        .with_likely("the process that should write that is slow, stuck, or uses another key");
    error.evidence.elapsed = Some(timeout);
    error
}
