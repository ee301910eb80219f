//! A proven peer's forged and mutated frames, at ranks in every phase and at the root: no panic, no
//! hang, bounded memory, and the same results however the bytes are split.
#![no_main]

use arbitrary::Arbitrary;
use rankwire_fuzz::job::{Job, MAX_OPERATIONS, Operation};
use rankwire_fuzz::peak_memory;
use rankwire_fuzz::tamper::Tampering;

/// What the buffers of one operation on all ranks take, with their copies on the links.
const MEMORY_PER_OPERATION: usize = 12 << 20;
/// Each link may reserve 1 MiB for a frame whose bytes have not come.
const MEMORY_FOR_LINKS: usize = 32 << 20;

#[derive(Arbitrary, Debug)]
enum Event {
    Operation(Operation),
    Tampering(Tampering),
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, Vec<Event>)| {
    let (layout, piece, events) = input;
    let events = &events[..events.len().min(MAX_OPERATIONS)];
    let run = |piece| {
        let mut job = Job::new(layout, piece);
        for event in events {
            match event {
                Event::Operation(operation) => job.apply(operation),
                Event::Tampering(tampering) => job.tamper(tampering),
            }
        }
        job.finish()
    };
    let peak = peak_memory(|| assert_eq!(run(usize::MAX), run(usize::from(piece) + 1)));
    let operations = events.iter().filter(|event| matches!(event, Event::Operation(_))).count();
    assert!(peak <= MEMORY_FOR_LINKS + operations * MEMORY_PER_OPERATION, "{peak} bytes");
});
