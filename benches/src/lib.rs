//! Timing and tables, for every benchmark in `src/bin`.
//!
//! A figure means most beside another from the same run, so things are timed in turn and reported as ratios.
//!
//! ```no_run
//! use rankwire_benches::{Cell, Report, Table, ratio, time_in_turn};
//! # let (ping_bare, ping_ours) = (|| (), || ());
//!
//! let [bare, ours] = time_in_turn([&mut || ping_bare(), &mut || ping_ours()]);
//! let mut table = Table::new("Round trips", ["case", "bare", "rankwire", "cost"]);
//! table.row(["64 B".into(), bare.into(), ours.into(), Cell::AtMost(ratio(ours, bare), 1.3)]);
//! Report::new("round-trip").add(table);
//! ```

mod report;
mod table;
mod timing;

pub use report::{Report, output_folder};
pub use table::{Cell, Table};
pub use timing::{median, ratio, sample_in_turn, time, time_in_turn};
