//! One report for the job, which its first rank prints. What is wrong comes first.

mod group;
mod matrix;
mod network;

pub(super) use self::group::{own_part, whole_job};
pub(super) use self::network::{network, verdicts};

/// A table has at most this many rows for one thing. The JSON has them all.
const MOST_ROWS: usize = 32;

fn capped<const N: usize>(
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> impl Iterator<Item = [String; N]> {
    let more = rows.len().checked_sub(MOST_ROWS).filter(|&more| more > 0).map(|more| {
        std::array::from_fn(
            |column| if column == 0 { format!("and {more} more") } else { String::new() },
        )
    });
    rows.take(MOST_ROWS).chain(more)
}
