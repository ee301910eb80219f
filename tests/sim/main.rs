//! The group's state machines, in the simulator.

mod closing;
mod collectives;
mod faults;
mod join;
mod judge;
mod limits;
mod messages;
mod networks;
mod recovery;
mod requests;
mod subgroups;
mod time;

use std::time::Duration;

use rankwire_proto::{Cause, Error, Result};
use rankwire_tests::sim::{Run, seeds};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Ranks in blocks, so many to a host.
fn blocks(hosts: u32, each: u32) -> impl Iterator<Item = u32> {
    (0..hosts * each).map(move |rank| rank / each)
}

/// The error of a call that must fail with `cause`.
#[track_caller]
fn failure<T>(result: Result<T>, cause: Cause) -> Error {
    let Err(error) = result else { panic!("it succeeded, in place of {cause}") };
    assert_eq!(error.cause, cause, "{error}");
    error
}

/// Every survivor has failed by this time, with this cause, naming just these ranks.
#[track_caller]
fn assert_all_fail(run: &Run, cause: Cause, ranks: &str, by: Duration) {
    for (process, ending) in run.survivors() {
        let named = ending.error.as_ref().map(|error| (error.cause, error.ranks.to_string()));
        assert_eq!(named, Some((cause, ranks.into())), "process {process}, in {run}");
        assert!(ending.finished_at <= Some(by), "process {process} was slow, in {run}");
    }
}
