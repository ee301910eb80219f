//! What the fuzz targets share: checks that hold for any input, and a job whose links are in memory.

mod calls;
pub mod job;
mod mesh;
pub mod tamper;

use std::fmt::Display;

use peak_alloc::PeakAlloc;
use rankwire_proto::{Error, printable};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Runs `work`, and gives the most that it had allocated at any moment, in bytes.
pub fn peak_memory(work: impl FnOnce()) -> usize {
    let before = HEAP.current_usage();
    HEAP.reset_peak_usage();
    work();
    HEAP.peak_usage() - before
}

/// Panics if `text` could move a terminal's cursor or start a line.
#[track_caller]
pub fn assert_inert(text: impl Display) {
    let text = text.to_string();
    assert_eq!(printable(&text), text);
}

/// Panics unless `error` shows as inert text, on one line for each of its parts.
#[track_caller]
pub fn assert_readable(error: &Error) {
    let text = error.to_string();
    let extras = error.likely.iter().chain(&error.advice).count();
    assert_eq!(text.split('\n').count(), 1 + error.evidence.notes.len() + extras, "{text}");
    text.split('\n').for_each(assert_inert);
}

/// The item that a number from the fuzzer stands for, unless there are none.
pub fn pick<T>(items: &[T], number: u8) -> Option<&T> {
    items.get(usize::from(number) % items.len().max(1))
}
