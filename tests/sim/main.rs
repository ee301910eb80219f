//! The group's state machines, in the simulator.

mod collectives;

use std::ops::Range;

/// The seeds of a property test, unless `SEEDS=7` or `SEEDS=0..1000000` names others.
fn seeds(count: u64) -> Range<u64> {
    let Ok(given) = std::env::var("SEEDS") else { return 0..count };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is a number or a range");
    match given.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&given)..number(&given) + 1,
    }
}
