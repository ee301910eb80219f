//! The secret that the members of a job share.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

/// Text counts as a strong key from this many bits of estimated entropy.
const STRONG_BITS: f64 = 80.0;

/// What a MAC is for. It goes first into every MAC, so that none can stand in for another.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Hello = 1,
    Reply = 2,
    SubKey = 3,
    Tag = 4,
}

/// A job's secret. Clones share one HMAC key schedule, and `Debug` shows nothing of it.
#[derive(Clone)]
pub struct JobKey(Arc<Secret>);

struct Secret {
    bytes: Zeroizing<[u8; JobKey::LEN]>,
    hmac: Hmac<Sha256>,
    strong: bool,
}

impl JobKey {
    /// The length of a key in bytes.
    pub const LEN: usize = 16;

    /// A key of random bytes.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self::from_parts(bytes, true)
    }

    /// The key for a secret that a user typed. It is strong only if the text is long and varied.
    pub fn from_text(text: &str) -> Self {
        Self::from_parts(digest(text.as_bytes()), estimated_bits(text.as_bytes()) >= STRONG_BITS)
    }

    /// The key for something that others can guess, such as a launcher's job id. Never strong.
    pub fn from_identity(identity: &str) -> Self {
        Self::from_parts(digest(identity.as_bytes()), false)
    }

    /// Rebuilds a key from [`as_bytes`](Self::as_bytes) and [`is_strong`](Self::is_strong).
    pub fn from_parts(bytes: [u8; Self::LEN], strong: bool) -> Self {
        let hmac = Hmac::new_from_slice(&bytes).expect("HMAC takes a key of any length");
        Self(Arc::new(Secret { bytes: Zeroizing::new(bytes), hmac, strong }))
    }

    /// The secret itself.
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0.bytes
    }

    /// Whether the key is hard enough to guess that encryption may rest on it.
    pub fn is_strong(&self) -> bool {
        self.0.strong
    }

    /// An independent key for `label`, as strong as this one.
    pub fn derive(&self, label: &[u8]) -> JobKey {
        Self::from_parts(self.mac(Purpose::SubKey, &[label])[0], self.0.strong)
    }

    /// Bytes for `label` that may be shown in public, as in the name of a Unix socket.
    pub fn tag(&self, label: &[u8]) -> [u8; 16] {
        self.mac(Purpose::Tag, &[label])[0]
    }

    /// HMAC-SHA-256, in two halves. Neither half tells anything about the other.
    pub(crate) fn mac(&self, purpose: Purpose, parts: &[&[u8]]) -> [[u8; 16]; 2] {
        let mut hmac = self.0.hmac.clone();
        hmac.update(&[purpose as u8]);
        parts.iter().for_each(|part| hmac.update(part));
        zerocopy::transmute!(<[u8; 32]>::from(hmac.finalize().into_bytes()))
    }
}

impl PartialEq for JobKey {
    fn eq(&self, other: &Self) -> bool {
        same_secret(self.as_bytes(), other.as_bytes())
    }
}

impl Eq for JobKey {}

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobKey(hidden)")
    }
}

/// Compares whole words, so that the time taken does not tell how long a prefix matched.
pub(crate) fn same_secret(a: &[u8; 16], b: &[u8; 16]) -> bool {
    std::hint::black_box(u128::from_ne_bytes(*a) ^ u128::from_ne_bytes(*b)) == 0
}

fn digest(text: &[u8]) -> [u8; JobKey::LEN] {
    let hash = Sha256::new().chain_update("rankwire job key\0").chain_update(text).finalize();
    std::array::from_fn(|i| hash[i])
}

/// A rough estimate that discounts runs (`aaaa`, `1234`), repeats and a small alphabet.
fn estimated_bits(text: &[u8]) -> f64 {
    let distinct = |mut items: Vec<&[u8]>| {
        items.sort_unstable();
        items.dedup();
        items.len() as f64
    };
    let is_run = |w: &[u8]| w[1].abs_diff(w[0]) <= 1 && w[2].abs_diff(w[1]) <= 1;
    let surprises = distinct(text.windows(3).filter(|w| !is_run(w)).collect());
    (surprises + 2.0) * distinct(text.chunks(1).collect()).max(1.0).log2()
}

#[cfg(test)]
mod tests {
    use super::JobKey;

    #[test]
    fn only_long_varied_text_is_strong() {
        for weak in ["", "hunter2", "my-training-job-17", &"ab".repeat(40), &"password".repeat(8)] {
            assert!(!JobKey::from_text(weak).is_strong(), "{weak}");
        }
        assert!(!JobKey::from_text("abcdefghijklmnopqrstuvwxyz0123456789").is_strong());
        for strong in ["9f86d081884c7d659a2feaa0c55ad015", "n4bQgYhMfWWaL+qgxVrQFQ=="] {
            assert!(JobKey::from_text(strong).is_strong(), "{strong}");
            assert!(!JobKey::from_identity(strong).is_strong());
        }
    }

    #[test]
    fn a_tag_does_not_reveal_the_sub_key_of_its_label() {
        let key = JobKey::from_bytes([7; 16]);
        assert_ne!(&key.tag(b"x"), key.derive(b"x").as_bytes());
        assert_ne!(key.derive(b"x"), key.derive(b"y"));
        assert_eq!(format!("{key:?}"), "JobKey(hidden)");
    }
}
