//! Typed sockets with a keyed handshake, poll-based progress and diagnosed failures.
//!
//! A [`Listener`] and a [`Dial`] each give a [`Connection`] once the handshake has proven the other
//! end. All three can be used in two ways.
//!
//! **On their own**, with calls that sleep in the kernel until a [`Deadline`]:
//!
//! ```
//! use std::time::Duration;
//! use rankwire_socket::*;
//!
//! let credentials = Credentials::keyed(random_key());
//! let deadline = Deadline::after(Duration::from_secs(10));
//! let options = ListenOptions::new(credentials.clone(), SocketType::PROXY);
//! let mut listener = Listener::bind(&Bind::at("127.0.0.1:0".parse()?), &options)?;
//! let target = Target::tcp(listener.local_addr().expect("a TCP listener"));
//!
//! std::thread::scope(|scope| {
//!     scope.spawn(|| listener.accept(&deadline)?.send(b"ping", &deadline));
//!     let options = DialOptions::new(credentials, SocketType::PROXY);
//!     let mut word = [0; 4];
//!     Dial::new([target], &options).connect(&deadline)?.recv(&mut word, &deadline)
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A listener answers only inside its owner's calls. An [`Acceptor`] gives it a thread.
//!
//! Options follow the user's [settings](SocketSettings), such as `RANKWIRE_ENCRYPT`.
//!
//! **In an event loop**: `register` each with a [`Poller`] under a key, pass it the [`Event`]s that
//! carry its key, and call it again at its `deadline()`. Events are hints, so a stale one is
//! harmless, but none may be withheld.

mod acceptor;
mod cancel;
mod connection;
mod deadline;
mod dial;
mod failure;
mod host;
mod listener;
mod options;
mod poller;
mod random;
mod stdio;
mod stream;
mod sys;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
mod tls;

pub use rankwire_proto::handshake::{ANY_ID, Credentials, DEFAULT_MAGIC, NCCL_MAGIC};
pub use rankwire_proto::judge::{DialEvidence, LinkHealth, ListenerReport};
pub use rankwire_proto::{Cause, Endpoint, Error, JobKey, Result, SocketType};

pub use self::acceptor::Acceptor;
pub use self::cancel::Cancel;
pub use self::connection::{
    Connection, MAX_FDS, PeerProcess, Received, Transfer, complete, progress,
};
pub use self::deadline::Deadline;
pub use self::dial::{Dial, Target};
pub use self::listener::{Bind, Listener, Port};
pub use self::options::{DialOptions, ListenOptions, Retry, Tuning};
pub use self::poller::{Event, Events, MAX_KEY, Poller, Waker};
pub use self::random::random_key;
pub use self::settings::SocketSettings;

// What follows is shared with rankwire's other crates. It is no part of the API, and may change in
// any release.
#[doc(hidden)]
pub mod lookup;
#[doc(hidden)]
pub mod reactor;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod sync;
#[doc(hidden)]
pub mod thread;

#[doc(hidden)]
pub use rankwire_proto::{clock, memory};

#[doc(hidden)]
pub use self::{
    failure::os_error, listener::Strangers, random::random_bytes, stdio::sparing_stdio,
    sys::fork::Generation,
};
