//! One call to a store, from its request to its result.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bytes::Bytes;
use rankwire_proto::store::{Command, Packet, Reply, check_entry};
use rankwire_proxy::{Handle, Request as ProxyRequest, Sending};

use super::Store;
use crate::engine::Patience;
use crate::{Request, Result};

pub(super) const NOTHING: &[&[u8]] = &[];
/// How long the server has to answer at all, however short the timeout.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(5);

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
        read: fn(Reply) -> T,
    ) -> Result<Request<T>> {
        let tag = self.shared.last_tag.fetch_add(1, Relaxed);
        let bytes = Packet::encode(tag, number, fields.iter().map(F::as_ref))?.into();
        let posted = self.shared.posted.load(SeqCst);
        let mut pending = self.shared.client.start(self.request(command, &bytes))?;
        // On a timeout we ask the server to end the wait, since its reply may be on its way already.
        let mut may_give_up = command.waits();
        let store = self.clone();
        let pops = matches!(command, Command::Pop | Command::TryPop);
        let mut loan = pops.then(|| Loan { store: self.clone(), tag, verdict: Command::PutBack });
        Ok(Request::new(move |patience| {
            // Nobody would get the result, so a popped item must not count as taken.
            if matches!(patience, Patience::Last) {
                return Ok(None);
            }
            let mut left = patience.left();
            if may_give_up {
                left = left.min(store.timeout.saturating_sub(pending.waited()));
            }
            let mut reply = pending.wait_for(left)?;
            if may_give_up && reply.is_none() && pending.waited() >= store.timeout {
                may_give_up = false;
                store.tell(Command::GiveUp, tag)?;
                reply = pending.wait_for(patience.left())?;
            }
            let Some(reply) = reply else { return Ok(None) };
            store.shared.confirmed.fetch_max(posted, SeqCst);
            let me = &store.shared.client.options().local;
            let reply = Reply::decode(reply.bytes, command, me, store.timeout)?;
            if let Some(loan) = &mut loan {
                loan.verdict = Command::Keep;
            }
            Ok(Some(read(reply)))
        }))
    }

    /// Sends keys and values. The request ends once they would arrive even if this process exited.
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
        Ok(sent.then(move |()| {
            if store.shared.client.is_idle() {
                Ok(Request::new(|_| Ok(Some(()))))
            } else {
                store.confirm()
            }
        }))
    }

    /// Ends once the server has every write so far, and fails if it has refused one.
    pub(super) fn confirm(&self) -> Result<Request<()>> {
        self.start(Command::Check, 0, NOTHING, |_| ())
    }

    /// Posts a command about the call `tag`. What the socket does not take now goes with the next wait.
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
}
