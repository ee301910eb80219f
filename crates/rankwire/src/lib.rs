//! Finds the ranks of a job, swaps their connection details, and names the cause when it cannot.
//!
//! ```
//! use rankwire::{Config, Group, UniqueId};
//!
//! // One process makes the id, and gives its bytes to the ranks. Here they are threads.
//! let config = Config::new();
//! let id = UniqueId::new(&config)?;
//! let rank = |rank: u32| -> rankwire::Result<[u8; 3]> {
//!     let group = Group::init(&config, &id, rank, 3)?;
//!     let mut all = [0; 3];
//!     all[rank as usize] = 10 + rank as u8;
//!     group.allgather(&mut all)?;
//!     group.close()?;
//!     Ok(all)
//! };
//! std::thread::scope(|scope| {
//!     for thread in [0, 1, 2].map(|number| scope.spawn(move || rank(number))) {
//!         assert_eq!(thread.join().unwrap(), Ok([10, 11, 12]));
//!     }
//! });
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! Under torchrun, Slurm or an MPI launcher, [`Group::from_launcher`] needs no id. The layers below
//! can be used alone: [`socket`] has the typed sockets, and [`iface`] the interface selector.

pub mod config;
mod driver;
mod engine;
mod group;
#[cfg(feature = "log")]
pub mod log;
pub mod proxy;
mod request;
mod root;
pub mod status;
pub mod store;
pub mod survey;
mod sys;

mod unique_id;

use rankwire_socket::thread;

pub use config::{Config, Settings};
pub use group::{Blocks, Envelope, Group, Link, OwnedBuffer};
pub use rankwire_iface as iface;
pub use rankwire_proto::group::limits;
pub use rankwire_proto::{Cause, Error, JobKey, RankSet, Result, SocketType, error, printable};
pub use rankwire_socket as socket;
pub use rankwire_socket::Cancel;
pub use request::Request;
pub use unique_id::UniqueId;
