//! Storing into memory that a GPU is polling.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU64};

/// Copies so that no byte becomes visible before the bytes ahead of it.
///
/// `memcpy` stores in any order, often the tail first, and its unaligned stores can part an LL flag
/// from its data. The GPU would then take stale data for new.
pub(crate) fn copy_in_order(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: atomic integers have the size of their bytes and take any bits, and `to` is ours alone.
    let (head, words, tail) = unsafe { to.align_to_mut::<AtomicU64>() };
    let (for_head, rest) = from.split_at(head.len());
    let (for_words, for_tail) = rest.split_at(size_of_val(words));
    store_bytes(for_head, head);
    for (word, bytes) in words.iter().zip(for_words.as_chunks().0) {
        word.store(u64::from_ne_bytes(*bytes), Release);
    }
    store_bytes(for_tail, tail);
}

fn store_bytes(from: &[u8], to: &mut [u8]) {
    for (place, &byte) in to.iter_mut().zip(from) {
        // SAFETY: the byte is ours alone for as long as the reference lasts.
        unsafe { AtomicU8::from_ptr(place) }.store(byte, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Acquire;

    use super::*;

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=40).collect();
        for start in 0..8 {
            for len in 0..=from.len() {
                let mut to = [0; 56];
                copy_in_order(&from[..len], &mut to[start..start + len]);
                assert_eq!(
                    to[..],
                    [&[0; 8][..start], &from[..len], &vec![0; 56 - start - len]].concat()
                );
            }
        }
    }

    /// A thread plays the GPU: once a word has its new value, so must the word before it.
    #[test]
    fn an_observer_never_sees_a_later_word_before_an_earlier_one() {
        const WORDS: usize = 512;
        const ROUNDS: u64 = 20_000;
        let shared: &[AtomicU64] = Vec::leak((0..WORDS).map(|_| AtomicU64::new(0)).collect());
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for round in 1..=ROUNDS {
                    let to = shared.as_ptr().cast::<u8>().cast_mut();
                    // SAFETY: the words are writable, and the other thread only loads them
                    // atomically, as a GPU does.
                    let to = unsafe { std::slice::from_raw_parts_mut(to, WORDS * 8) };
                    copy_in_order(zerocopy::IntoBytes::as_bytes(&[round; WORDS]), to);
                }
            });
            while !writer.is_finished() {
                for earlier in (0..WORDS - 8).step_by(8) {
                    let later = shared[earlier + 8].load(Acquire);
                    assert!(shared[earlier].load(Acquire) >= later);
                }
            }
        });
    }
}
