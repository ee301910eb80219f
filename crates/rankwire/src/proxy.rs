//! A connection manager for collective libraries, and its place in a [`Group`].
//!
//! ```
//! use rankwire::proxy::{Call, Handler, HandlerError, Request, Service, Step};
//! # use rankwire::{Config, Group, UniqueId};
//!
//! struct Echo;
//!
//! impl Handler for Echo {
//!     type State = ();
//!
//!     fn call(&mut self, _: &mut (), call: &mut Call) -> Result<Step, HandlerError> {
//!         Ok(Step::done(call.take_bytes()))
//!     }
//! }
//!
//! # let group = Group::init(&Config::new(), &UniqueId::new(&Config::new())?, 0, 1)?;
//! let service = Service::new(Echo)?.spawn()?;
//! group.serve_proxy(service.control())?;
//! assert_eq!(group.proxy(0)?.call(Request::init(b"hello"))?.bytes, b"hello");
//! # Ok::<(), rankwire::Error>(())
//! ```

pub use rankwire_proxy::*;

use crate::{Group, Result, SocketType};

impl Group {
    /// Gives a service every proxy client of this rank, from any group of the join, starting with
    /// those that have come already. To change services, call
    /// [`stop_accepting`](Self::stop_accepting) with [`SocketType::PROXY`] first.
    pub fn serve_proxy(&self, service: &Control) -> Result<()> {
        self.serve(SocketType::PROXY, service)
    }

    /// The client of `rank`'s proxy. The first call starts a dial, and later ones give the same
    /// client for as long as it works. On one host it is a Unix socket.
    ///
    /// Its calls have the group's timeout and cancel flag, and end with the group's failure.
    pub fn proxy(&self, rank: u32) -> Result<Client> {
        self.check()?;
        let mut proxies = self.proxies.lock();
        if let Some(client) = proxies.get(&rank).filter(|client| client.failure().is_none()) {
            return Ok(client.clone());
        }
        let client = self.client(rank, SocketType::PROXY)?;
        proxies.insert(rank, client.clone());
        Ok(client)
    }

    pub(crate) fn serve(&self, socket_type: SocketType, service: &Control) -> Result<()> {
        let service = service.clone();
        self.accept_with(socket_type, move |connection, rank| {
            service.adopt(connection, rank.into())
        })
    }

    pub(crate) fn client(&self, rank: u32, socket_type: SocketType) -> Result<Client> {
        let options = ClientOptions {
            alarm: Some(self.alarm()?),
            local: self.party(self.rank())?,
            peer: self.party(rank)?,
            ..self.settings().client_options()
        };
        Client::with_connector(self.dial(rank, socket_type)?, options)
    }
}
