//! What rankwire sets out to reach, against `nccl-nospin` in the same run.

use crate::plan::{Layout, Operation};

/// The most that a split may cost, in allgathers of 64 bytes.
pub(crate) const ALLGATHERS_A_SPLIT: f64 = 3.0;

const LAYOUTS: [(usize, usize); 5] = [(2, 1), (64, 1), (8, 8), (32, 8), (128, 8)];
const NONE: f64 = 0.0;

#[rustfmt::skip]
const SPEED_UPS: [(&str, [f64; 5]); 8] = [
    ("init",            [1.0,  8.0,  10.0, 25.0, 60.0]),
    ("allgather:64",    [0.9,  20.0, 25.0, 60.0, NONE]),
    ("allgather:16384", [0.9,  2.0,  2.0,  2.0,  NONE]),
    ("barrier",         [3.0,  15.0, 18.0, 20.0, 20.0]),
    ("broadcast:1024",  [5.0,  6.0,  6.0,  6.0,  6.0]),
    ("pingpong:64",     [6.0,  6.0,  6.0,  6.0,  NONE]),
    ("alltoall:256",    [NONE, NONE, NONE, 20.0, NONE]),
    ("storm:256",       [1.0,  1.5,  1.5,  1.5,  NONE]),
];

/// How many times faster rankwire should be, however the ranks are placed.
pub(crate) fn speed_up(layout: &Layout, operation: &Operation) -> Option<f64> {
    let column = LAYOUTS.iter().position(|&shape| shape == (layout.hosts, layout.per_host))?;
    let (_, row) = SPEED_UPS.iter().find(|(label, _)| *label == operation.label())?;
    Some(row[column]).filter(|&target| target != NONE)
}
