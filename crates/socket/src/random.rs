//! Random bytes for nonces, keys and jitter, with one system call for many draws.

use std::cell::RefCell;
use std::time::Duration;

use rankwire_proto::JobKey;

use crate::Generation;

const POOL_LEN: usize = 256;

struct Pool {
    bytes: [u8; POOL_LEN],
    left: usize,
    /// A child must not draw the same bytes as its parent.
    generation: Option<Generation>,
}

thread_local! {
    static POOL: RefCell<Pool> =
        const { RefCell::new(Pool { bytes: [0; POOL_LEN], left: 0, generation: None }) };
}

/// Up to 256 bytes from the kernel's random generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    const { assert!(N <= POOL_LEN) };
    POOL.with_borrow_mut(|pool| {
        if pool.left < N || pool.generation.is_none_or(Generation::is_inherited) {
            crate::sys::io::fill_random(&mut pool.bytes).expect("Linux has a random generator");
            pool.left = POOL_LEN;
            pool.generation = Some(Generation::current());
        }
        pool.left -= N;
        std::array::from_fn(|i| std::mem::take(&mut pool.bytes[pool.left + i]))
    })
}

/// A new random key.
pub fn random_key() -> JobKey {
    JobKey::from_bytes(random_bytes())
}

/// Between half of `delay` and all of it, so that ranks that failed together do not retry together.
pub(crate) fn jittered(delay: Duration) -> Duration {
    let [share] = random_bytes();
    delay / 2 + delay / 512 * u32::from(share)
}
