//! Any calls, in any order, with bytes delayed and ranks killed: every request ends, with the right
//! bytes or with a cause that something explains.
#![no_main]

use rankwire_fuzz::job::{Job, MAX_OPERATIONS, Operation};

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Operation>)| {
    let (layout, operations) = input;
    let mut job = Job::new(layout, usize::MAX);
    operations.iter().take(MAX_OPERATIONS).for_each(|operation| job.apply(operation));
    job.finish();
});
