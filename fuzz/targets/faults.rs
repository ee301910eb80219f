//! The simulator's trials, with the fuzzer to pick the job and the moment of each fault: the right
//! bytes, or on every rank a cause that is true and names who is at fault.
#![no_main]

use std::time::Duration;

use rankwire_tests::sim::{Fault, Trial};

libfuzzer_sys::fuzz_target!(|input: (u32, u16, [Option<u16>; 2])| {
    let (seed, network_seed, moments) = input;
    let mut trial = Trial::new(seed.into());
    trial.scenario.seed ^= u64::from(network_seed) << 32;
    for ((at, fault), moment) in trial.scenario.faults.iter_mut().zip(moments) {
        match (fault, moment) {
            (Fault::Kill(_, writes @ 1..), Some(moment)) => *writes = usize::from(moment % 64) + 1,
            (_, Some(moment)) => *at = Duration::from_nanos(u64::from(moment) * 200),
            (_, None) => {}
        }
    }
    let run = trial.run();
    assert_eq!(trial.judge(&run), None, "an untrue cause in {trial:?}\n{run}");
});
