//! A connection manager for collective libraries that no peer can wedge.
//!
//! A [`Service`] runs a library's [`Handler`] for any number of [`Client`]s. A client opens logical
//! connections on its one socket, and makes calls on them that are answered in any order.
//!
//! ```
//! use rankwire_proxy::*;
//! use rankwire_socket::*;
//!
//! /// Counts the calls on each connection.
//! struct Counter;
//!
//! impl Handler for Counter {
//!     type State = u8;
//!
//!     fn call(&mut self, calls: &mut u8, _: &mut Call) -> Result<Step, HandlerError> {
//!         *calls += 1;
//!         Ok(Step::done(vec![*calls]))
//!     }
//! }
//!
//! let credentials = Credentials::keyed(random_key());
//! let options = ListenOptions::new(credentials.clone(), SocketType::PROXY);
//! let listener = Listener::bind(&Bind::at("127.0.0.1:0".parse()?), &options)?;
//! let target = Target::tcp(listener.local_addr().expect("a TCP listener"));
//! let service = Service::new(Counter)?.spawn()?;
//! service.control().listen(listener);
//!
//! let dial = Dial::new([target], &DialOptions::new(credentials, SocketType::PROXY));
//! let client = Client::dial(dial, ClientOptions::default())?;
//! let handle = client.call(Request::init(b""))?.handle;
//! assert_eq!(client.call(Request::new(handle, Op::SETUP, b""))?.bytes, [2]);
//! client.call(Request::close(handle))?;
//! service.stop(std::time::Duration::from_secs(10))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod client;
mod handler;
mod service;
mod transport;

pub use rankwire_proto::proxy::{
    Handle, MAX_CONNECTIONS, MAX_FDS, MAX_HELD, MAX_MESSAGE, MAX_UNFINISHED, Op, Reason,
};

// Only rankwire's groups make these. They are no part of the API.
#[doc(hidden)]
pub use self::client::{Alarm, Connector};
pub use self::client::{Client, ClientOptions, Pending, Reply, Request, Sending};
pub use self::handler::{Call, Handler, HandlerError, Message, Peer, Release, Responder, Step};
pub use self::service::{Control, Service, ServiceThread};
