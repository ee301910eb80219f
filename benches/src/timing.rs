use std::hint::black_box;
use std::time::{Duration, Instant};

/// Long enough that reading the clock and one wake-up are lost in it.
const BATCH: Duration = Duration::from_millis(20);
const BATCHES: usize = 11;

/// How long one call of `work` takes.
pub fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    black_box(work());
    start.elapsed()
}

/// The median time a call of each rival, for work that can be repeated as often as needed.
pub fn time_in_turn<const N: usize>(rivals: [&mut dyn FnMut(); N]) -> [Duration; N] {
    let mut batches = rivals.map(|call| {
        let mut repeat = move |count: u32| time(|| (0..count).for_each(|_| call()));
        repeat(1);
        let mut count = 1;
        while repeat(count) < BATCH {
            count *= 2;
        }
        move || repeat(count) / count
    });
    sample_in_turn(BATCHES, batches.each_mut().map(|batch| batch as _))
}

/// The median of `runs` samples of each rival, for work that needs setting up and so times itself.
///
/// They take turns, so that a noisy moment hits all of them. One more run comes first, to warm up.
pub fn sample_in_turn<const N: usize>(
    runs: usize,
    mut rivals: [&mut dyn FnMut() -> Duration; N],
) -> [Duration; N] {
    let rounds: Vec<_> = (0..=runs).map(|_| rivals.each_mut().map(|sample| sample())).collect();
    std::array::from_fn(|rival| median(rounds[1..].iter().map(|round| round[rival])))
}

/// The middle sample. Panics if there is none.
pub fn median(samples: impl IntoIterator<Item = Duration>) -> Duration {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_unstable();
    samples[samples.len() / 2]
}

/// How many times as long `a` is as `b`.
pub fn ratio(a: Duration, b: Duration) -> f64 {
    a.div_duration_f64(b)
}
