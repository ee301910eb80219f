//! A deterministic simulator: the real handshake and group state machines, over byte pipes, in
//! virtual time. The same [`Scenario`] always runs the same way.
//!
//! ```
//! use rankwire_tests::sim::Scenario;
//!
//! let run = Scenario::new(7, [0, 0, 1, 1]).run(async |world| {
//!     let mut all = vec![0; 4];
//!     all[world.rank() as usize] = world.rank() as u8;
//!     assert_eq!(world.allgather(all).await?, [0, 1, 2, 3]);
//!     Ok(())
//! });
//! run.assert_ok();
//! ```

mod dial;
mod driver;
mod facts;
mod group;
mod network;
mod process;
mod run;
mod scenario;
mod script;
mod sockets;
mod trial;
mod truth;
mod verdict;
mod world;

pub use self::group::{Group, lend};
pub use self::run::{Ending, Run};
pub use self::scenario::{Block, Costs, Fault, Launch, Pipes, Root, Scenario};
pub use self::script::{Script, Step, pattern};
pub use self::trial::{Slip, Trial};
pub use self::verdict::{Excuse, Flaw, Verdict};

/// The seeds of a property test, unless `SEEDS=7` or `SEEDS=0..1000000` names others.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let Ok(given) = std::env::var("SEEDS") else { return 0..count };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is a number or a range");
    match given.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&given)..number(&given) + 1,
    }
}
