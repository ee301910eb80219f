//! Runs a store's [`Server`] as a proxy service.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rankwire_proto::store::{MAX_KEY, MAX_TOTAL, Request, Server};
use rankwire_proxy::{Call, Handler, HandlerError, Op, Release, Responder, Step};

use crate::Error;

pub(super) struct StoreHandler {
    server: Server,
    /// For the calls that wait, by their ids.
    responders: BTreeMap<u64, Responder>,
}

impl StoreHandler {
    pub(super) fn new(expected_clients: u32) -> Self {
        Self { server: Server::new(MAX_TOTAL, expected_clients), responders: BTreeMap::new() }
    }

    fn send_replies(&mut self) {
        while let Some((id, reply)) = self.server.poll_reply() {
            if let Some(responder) = self.responders.remove(&id) {
                responder.reply(reply);
            }
        }
    }
}

impl Handler for StoreHandler {
    /// The connection's handle.
    type State = u64;

    fn call(&mut self, client: &mut u64, call: &mut Call) -> Result<Step, HandlerError> {
        let (id, op, is_answered) = (call.id(), call.op(), call.is_answered());
        if op == Op::INIT {
            *client = call.handle().0;
            self.server.handle_connect(*client);
            return Ok(Step::done(Vec::new()));
        }
        let is_long = call.bytes().len() > MAX_KEY;
        let bytes = if is_long { Cow::Owned(call.take_bytes()) } else { call.bytes().into() };
        let reply =
            self.server.handle_request(Request { client: *client, id, op, bytes, is_answered });
        self.send_replies();
        if let Some(reply) = reply? {
            return Ok(Step::done(reply));
        }
        self.responders.insert(id, call.responder());
        Ok(Step::Later)
    }

    fn post_refused(&mut self, client: &mut u64, op: Op, error: Error) {
        self.server.handle_refusal(*client, op, error);
    }

    fn withdraw(&mut self, client: &mut u64, id: u64) {
        self.server.handle_withdrawal(*client, id);
        self.send_replies();
    }

    fn release(&mut self, client: u64, _: Release) {
        self.server.handle_disconnect(client);
        self.send_replies();
    }
}
