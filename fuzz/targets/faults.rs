//! The simulator's trials, with the fuzzer to pick the job and the moment of each fault: the right
//! bytes, or on every rank a cause that is true and names who is at fault.
#![no_main]

use rankwire_tests::sim::Trial;

libfuzzer_sys::fuzz_target!(|input: (u32, u16, [Option<u16>; 2], bool)| {
    let (seed, network_seed, moments, is_relayed) = input;
    let make = if is_relayed { Trial::with_lost_relay } else { Trial::new };
    let trial = make(seed.into()).vary(network_seed, moments);
    let run = trial.run();
    assert_eq!(trial.judge(&run), None, "an untrue cause in {trial:?}\n{run}");
});
