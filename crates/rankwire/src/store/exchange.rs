//! One call to a store, from its request to its result.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bytes::Bytes;
use rankwire_proto::error::Phase;
use rankwire_proto::judge::seconds;
use rankwire_proto::memory::{self, Headroom};
use rankwire_proxy::{Handle, Request as ProxyRequest, Sending};

use super::Store;
use super::table::{SMALLEST_CLAIM, check_entry, quoted};
use super::wire::{Command, DONE, FIRST_FIELD, GIVEN_UP, Packet};
use crate::engine::Patience;
use crate::{Cause, Error, Request, Result};

pub(super) const NOTHING: &[&[u8]] = &[];
/// How long the server has to answer at all, however short the timeout.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(5);

/// Whether `error` says that a store, which works, did not get what a call waited for in time.
pub fn is_timeout(error: &Error) -> bool {
    error.cause == Cause::PeerStalled && error.phase == Some(Phase::Call) && error.ranks.is_empty()
}

/// The reply to a call that was carried out.
pub(super) struct Answer {
    pub number: i64,
    packet: Vec<u8>,
}

impl Answer {
    /// Its only string, which keeps the reply's memory: touching fresh pages costs more than the socket.
    pub(super) fn into_value(mut self) -> Option<Vec<u8>> {
        (self.packet.len() >= FIRST_FIELD).then(|| {
            self.packet.drain(..FIRST_FIELD);
            self.packet
        })
    }

    pub(super) fn into_values(self) -> Result<Vec<Vec<u8>>> {
        let (mut values, mut headroom) = (Vec::new(), Headroom::default());
        for value in Packet::decode(&self.packet).into_iter().flat_map(|packet| packet.fields) {
            headroom.claim(value.len().max(SMALLEST_CLAIM))?;
            memory::reserve(&mut values, 1)?;
            values.push(memory::copy_of(value)?);
        }
        Ok(values)
    }
}

/// Tells the server, as a pop ends, whether the caller has got its item. If the call was cancelled
/// or dropped first, the item goes back to the front of its queue.
struct Loan {
    store: Store,
    tag: u64,
    verdict: Command,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // This fails only if the store is gone.
        let _ = self.store.tell(self.verdict, self.tag);
    }
}

impl Store {
    /// Sends a call. `read` makes the result from the reply.
    pub(super) fn start<T: 'static, F: AsRef<[u8]>>(
        &self,
        command: Command,
        number: i64,
        fields: &[F],
        read: fn(Answer) -> T,
    ) -> Result<Request<T>> {
        let tag = self.shared.last_tag.fetch_add(1, Relaxed);
        let bytes = Packet::encode(tag, number, fields.iter().map(F::as_ref))?.into();
        let posted = self.shared.posted.load(SeqCst);
        let mut pending = self.shared.client.start(self.request(command, &bytes))?;
        // The server ends a wait, so that an item that is already on its way is never lost.
        let mut gives_up = command.waits().then_some(self.timeout);
        let store = self.clone();
        let pops = matches!(command, Command::Pop | Command::TryPop);
        let mut loan = pops.then(|| Loan { store: self.clone(), tag, verdict: Command::PutBack });
        Ok(Request::new(move |patience| {
            // Nobody would get the result, so a popped item must not count as taken.
            if matches!(patience, Patience::Last) {
                return Ok(None);
            }
            let mut reply = None;
            if let Some(timeout) = gives_up {
                let until_then = timeout.saturating_sub(pending.waited());
                reply = pending.wait_for(patience.left().min(until_then))?;
                if reply.is_none() {
                    if pending.waited() < timeout {
                        return Ok(None);
                    }
                    gives_up = None;
                    store.tell(Command::GiveUp, tag)?;
                }
            }
            let reply =
                reply.map_or_else(|| pending.wait_for(patience.left()), |it| Ok(Some(it)))?;
            let Some(reply) = reply else { return Ok(None) };
            store.shared.confirmed.fetch_max(posted, SeqCst);
            let answer = store.judge(command, reply.bytes)?;
            loan.iter_mut().for_each(|loan| loan.verdict = Command::Keep);
            Ok(Some(read(answer)))
        }))
    }

    /// Sends keys and values. That ends once they would arrive even if this process exited.
    pub(super) fn write<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &self,
        command: Command,
        entries: &[(K, V)],
    ) -> Result<Request<()>> {
        let entries = entries.iter().map(|(key, value)| [key.as_ref(), value.as_ref()]);
        entries.clone().try_for_each(|[key, value]| check_entry(key, value.len()))?;
        let mut sending = self.post(command, &Packet::encode(0, 0, entries.flatten())?.into())?;
        self.shared.posted.fetch_add(1, SeqCst);
        let sent =
            Request::new(move |patience| Ok(sending.wait_for(patience.left())?.then_some(())));
        let store = self.clone();
        Ok(sent.then(move |()| match store.shared.client.is_idle() {
            true => Ok(Request::new(|_| Ok(Some(())))),
            false => store.confirm(),
        }))
    }

    /// Ends once the server has every write so far, and fails if it has refused one.
    pub(super) fn confirm(&self) -> Result<Request<()>> {
        self.start(Command::Check, 0, NOTHING, |_| ())
    }

    /// What the socket does not take now goes with the next wait.
    fn tell(&self, command: Command, tag: u64) -> Result<()> {
        self.post(command, &Packet::numbers(tag, 0).into()).map(drop)
    }

    fn post(&self, command: Command, bytes: &Bytes) -> Result<Sending> {
        self.shared.client.start_post(self.request(command, bytes))
    }

    fn request<'a>(&self, command: Command, bytes: &'a Bytes) -> ProxyRequest<'a> {
        let request = ProxyRequest::sharing(Handle::LATEST, command.op(), bytes);
        let request = request.named(command.name());
        let request = if command.waits() { request.without_warnings() } else { request };
        request.with_timeout(self.timeout.saturating_add(ANSWER_TIME))
    }

    fn judge(&self, command: Command, reply: Vec<u8>) -> Result<Answer> {
        let malformed = || Error::new(Cause::NotAPeer, "the store's reply is malformed");
        let mut packet = Packet::decode(&reply).ok_or_else(malformed)?;
        let error = match packet.tag {
            DONE => return Ok(Answer { number: packet.number, packet: reply }),
            GIVEN_UP => self.timed_out(command, packet),
            _ => {
                let cause = Cause::from_code(packet.number as i32).ok_or_else(malformed)?;
                let text = String::from_utf8_lossy(packet.fields.take_one());
                Error::new(cause, format!("the store's {} failed: {text}", command.name()))
            }
        };
        Err(error.with_phase(Phase::Call).with_local(self.shared.client.options().local.clone()))
    }

    fn timed_out(&self, command: Command, packet: Packet) -> Error {
        let keys: Vec<_> = packet.fields.map(quoted).collect();
        let (count, named, keys) = (packet.number, keys.len() as i64, keys.join(", "));
        let awaited = match command {
            Command::Barrier => format!("the barrier {keys}, which {count} reached"),
            Command::Pop => format!("an item in the queue {keys}"),
            _ if count > named => format!("the keys {keys} and {} more", count - named),
            _ => format!("the key{} {keys}", if count == 1 { "" } else { "s" }),
        };
        let (me, waited) = (&self.shared.client.options().local, seconds(self.timeout));
        let summary = format!("{me} timed out after {waited} waiting in the store for {awaited}");
        let mut error = Error::new(Cause::PeerStalled, summary)
            .with_note("the store itself answers")
            .with_likely("the process that should write that is slow, stuck, or uses another key");
        error.evidence.elapsed = Some(self.timeout);
        error
    }
}
