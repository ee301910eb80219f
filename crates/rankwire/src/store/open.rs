//! The ways to a store: through a group, or at an address.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwire_proxy::{Client, ClientOptions, Request as ProxyRequest, Service, ServiceThread};

use super::address::Address;
use super::server::Server;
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
        let socket_type = group.next_private_type();
        let mut service = None;
        if group.rank() == 0 {
            let started = service.insert(Service::new(Server::new(group.size()))?.spawn()?);
            group.serve(socket_type, started.control())?;
        }
        let options = group.client_options(0)?;
        let client = Client::with_connector(group.dial(0, socket_type)?, options.clone())?;
        Self::greet(client, options, service)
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
        let service = Service::new(Server::new(1))?;
        address.listen()?.into_iter().for_each(|listener| service.control().listen(listener));
        let options = address.client_options();
        let client = Client::dial(address.dial_at_home(), options.clone())?;
        Self::greet(client, options, Some(service.spawn()?))
    }

    /// Connects to a store that some process [serves](Self::serve) under the same root, key and
    /// name, or will within the timeout.
    pub fn connect(config: &Config) -> Result<Self> {
        Self::iconnect(config)?.wait()
    }

    /// Starts [`connect`](Self::connect). It goes on only while its request is tested or waited for.
    pub fn iconnect(config: &Config) -> Result<Request<Self>> {
        let address = Address::new(config.load()?)?;
        let options = address.client_options();
        let mut greeting =
            Self::greet(Client::dial(address.dial(), options.clone())?, options, None)?;
        Ok(Request::new(move |patience| {
            greeting.advance(patience).map_err(|error| address.explain(error))
        }))
    }

    /// The handshake shows who serves, so the init needs no answer, and leaves with our proof.
    fn greet(
        client: Client,
        options: ClientOptions,
        service: Option<ServiceThread>,
    ) -> Result<Request<Self>> {
        let mut init = client.start_post(ProxyRequest::init(&[]).named("a store connection"))?;
        let (last_tag, posted, confirmed) = Default::default();
        let (local, service) = (options.local, Mutex::new(service));
        let shared = Arc::new(Shared { client, last_tag, posted, confirmed, local, service });
        let mut store = Some(Self { shared, timeout: options.timeout });
        Ok(Request::new(move |patience| {
            let is_sent = init.wait_for(patience.left())?;
            Ok(store.take_if(|_| is_sent))
        }))
    }
}
