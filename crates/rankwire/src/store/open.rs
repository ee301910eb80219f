//! The ways to a store: through a group, or at an address.

use std::sync::Arc;

use rankwire_proxy::{Client, Request as ProxyRequest, Service, ServiceThread};
use rankwire_socket::sync::ForkSafe;

use super::address::Address;
use super::service::StoreHandler;
use super::{Shared, Store};
use crate::{Config, Group, Request, Result};

impl Store {
    /// Opens a new, empty store, which rank 0 serves. Every rank of `group` does so, and none waits
    /// for another to. The n-th store that one rank opens on a group is the n-th of every other.
    ///
    /// Its timeout starts as the group's, and a failure of the group fails its calls.
    pub fn open(group: &Group) -> Result<Self> {
        Self::iopen(group)?.wait()
    }

    /// Starts [`open`](Self::open).
    pub fn iopen(group: &Group) -> Result<Request<Self>> {
        let socket_type = group.next_private_type()?;
        let mut service = None;
        if group.rank() == 0 {
            let started = service.insert(Service::new(StoreHandler::new(group.size()))?.spawn()?);
            group.serve(socket_type, started.control())?;
        }
        Self::greet(group.client(0, socket_type)?, service)
    }

    /// Serves a new, empty store at the root in the settings, or else for this host alone. It needs
    /// no group: any number of processes that have the job's key may [`connect`](Self::connect),
    /// and one that dies harms no other.
    pub fn serve(config: &Config) -> Result<Self> {
        Self::iserve(config)?.wait()
    }

    /// Starts [`serve`](Self::serve).
    pub fn iserve(config: &Config) -> Result<Request<Self>> {
        let address = Address::new(config.load()?)?;
        let service = Service::new(StoreHandler::new(1))?;
        for listener in address.listen()? {
            service.control().listen(listener);
        }
        let client = Client::dial(address.dial_self(), address.client_options())?;
        Self::greet(client, Some(service.spawn()?))
    }

    /// Connects to a store that some process [serves](Self::serve) under the same root, key and
    /// name, or will within the timeout.
    pub fn connect(config: &Config) -> Result<Self> {
        Self::iconnect(config)?.wait()
    }

    /// Starts [`connect`](Self::connect). It goes on only while its request is tested or waited for.
    pub fn iconnect(config: &Config) -> Result<Request<Self>> {
        let address = Address::new(config.load()?)?;
        let client = Client::dial(address.dial(), address.client_options())?;
        let mut greeting = Self::greet(client, None)?;
        Ok(Request::new(move |patience| {
            greeting.advance(patience).map_err(|error| address.explain(error))
        }))
    }

    /// The handshake shows who serves, so the init needs no answer, and leaves with our proof.
    fn greet(client: Client, service: Option<ServiceThread>) -> Result<Request<Self>> {
        let mut init = client.start_post(ProxyRequest::init(&[]).named("a store connection"))?;
        let (last_tag, posted, confirmed) = Default::default();
        let (timeout, service) = (client.options().timeout, ForkSafe::new(service));
        let shared = Arc::new(Shared { client, last_tag, posted, confirmed, service });
        let mut store = Some(Self { shared, timeout });
        Ok(Request::new(move |patience| {
            let is_sent = init.wait_for(patience.left())?;
            Ok(store.take_if(|_| is_sent))
        }))
    }
}
