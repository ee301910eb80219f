//! The simulator's trials, with the fuzzer to pick the job and the moment of each fault: the right
//! bytes, or on every rank a cause that is true and names who is at fault.
#![no_main]

use rankwire_tests::sim::Trial;

libfuzzer_sys::fuzz_target!(|input: (u32, u16, [Option<u16>; 2])| {
    let (seed, network_seed, moments) = input;
    let trial = Trial::variant(seed, network_seed, moments);
    let run = trial.run();
    assert_eq!(trial.judge(&run), None, "an untrue cause in {trial:?}\n{run}");
});
