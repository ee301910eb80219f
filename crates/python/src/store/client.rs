//! One `TCPStore` client of the bridge: its queries as calls on the store.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rankwire::store::Store;
use rankwire::{Cause, Error, Request, Result};

use super::bridge::{Connection, has_input};
use super::tcpstore::{Query, Reply, Status};
use crate::error::report;

/// How long the client's cancelling of a wait may go unnoticed.
const SLICE: Duration = Duration::from_millis(20);

pub(super) struct Client<'a> {
    store: &'a Store,
    connection: &'a Connection<'a>,
    reader: BufReader<&'a TcpStream>,
    /// A write has failed. The client expects no reply to that, so its next query fails in its place.
    failed_write: Option<Error>,
    /// The NCCL backend repeats a failing check each second.
    last_reported: String,
}

impl<'a> Client<'a> {
    pub(super) fn new(store: &'a Store, connection: &'a Connection<'a>) -> Self {
        let reader = BufReader::new(connection.stream());
        Self { store, connection, reader, failed_write: None, last_reported: String::new() }
    }

    /// Returns when PyTorch has freed the client.
    pub(super) fn serve(mut self) {
        match self.answer_queries() {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let summary = format!("PyTorch's TCPStore has sent the unknown {error}");
                let error = Error::new(Cause::WrongVersion, summary);
                report(&error.with_advice("use a rankwire that is as new as this PyTorch"));
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                report(&Error::new(Cause::LimitExceeded, "there is no memory for a store's value"));
            }
            _ => {}
        }
        // Python's calls on the same object do not use this connection, and still need the store.
        self.connection.set_busy(false);
        let _ = self.connection.stream().shutdown(Shutdown::Write);
        let _ = io::copy(&mut self.reader, &mut io::sink());
    }

    /// Returns when a query fails whose reply has no way to say so.
    fn answer_queries(&mut self) -> io::Result<()> {
        loop {
            if self.reader.buffer().is_empty() {
                self.connection.set_busy(false);
                self.connection.stream().peek(&mut [0])?;
            }
            self.connection.set_busy(true);
            let query = Query::read(&mut self.reader)?;
            let (is_write, has_status) = (query.is_write(), query.has_status());
            if !is_write {
                self.connection.set_busy(false);
            }
            let outcome = match self.failed_write.take_if(|_| !is_write) {
                Some(error) => Err(error),
                None => self.call(query),
            };
            if let Err(error) = &outcome {
                self.report_once(error);
            }
            match outcome {
                Ok(reply) => self.send(reply)?,
                Err(error) if is_write => self.failed_write = Some(error),
                Err(_) if has_status => self.send(Status::Failed.into())?,
                Err(_) => return Ok(()),
            }
        }
    }

    fn call(&self, query: Query) -> Result<Reply> {
        let (store, none) = (self.store, Reply::default());
        // The client times its own waits.
        let patient = || store.with_timeout(Duration::MAX);
        Ok(match query {
            Query::Validate => none,
            Query::Ping(nonce) => Reply(nonce.into()),
            Query::Set(entries) => store.multi_set(&entries).map(|()| none)?,
            Query::Append(key, value) => store.append(key, value).map(|()| none)?,
            Query::QueuePush(key, item) => store.queue_push(key, item).map(|()| none)?,
            Query::CompareSet { key, expected, desired } => {
                none.with_string(&store.compare_set(key, expected, desired)?)?
            }
            Query::Get(key) => {
                let value = store.get(key)?;
                let reply = none.with_string(&value)?;
                store.recycle(value);
                reply
            }
            Query::MultiGet(keys) => store
                .multi_get(&keys)?
                .iter()
                .try_fold(none, |reply, value| reply.with_string(value))?,
            Query::Add(key, amount) => Reply::number(store.add(key, amount)?),
            Query::Check(keys) => match store.check(&keys)? {
                true => Status::Ready.into(),
                false => Status::NotReady.into(),
            },
            Query::Wait(keys) => self.wait(patient().iwait(&keys)?)?,
            Query::Barrier(key, count) => self.wait(patient().ibarrier(key, count)?)?,
            Query::CancelWait => Status::NotReady.into(),
            Query::Delete(key) => Reply::number(store.delete_key(key)?.into()),
            Query::CountKeys => Reply::number(store.num_keys()? as i64),
            Query::ListKeys => {
                let keys = store.keys()?;
                let count = Reply::number(keys.len() as i64);
                keys.iter().try_fold(count, |reply, key| reply.with_key(key))?
            }
            // The number is the queue's length, of which the client asks only whether it is 0.
            Query::QueuePop(key) => match store.queue_try_pop(key)? {
                Some(item) => Reply::number(1).with_string(&item)?,
                None => Reply::number(0),
            },
            Query::QueueLen(key) => Reply::number(store.queue_len(key)? as i64),
        })
    }

    /// A wait that the client cancels, or goes away from, gets no reply.
    fn wait(&self, mut request: Request<()>) -> Result<Reply> {
        while request.wait_timeout(SLICE)?.is_none() {
            if !self.reader.buffer().is_empty() || has_input([self.connection.stream()]) {
                return Ok(Reply::default());
            }
        }
        Ok(Status::Ready.into())
    }

    fn send(&self, reply: Reply) -> io::Result<()> {
        self.connection.stream().write_all(&reply.0)
    }

    fn report_once(&mut self, error: &Error) {
        if self.last_reported != error.summary {
            self.last_reported.clone_from(&error.summary);
            report(error);
        }
    }
}
