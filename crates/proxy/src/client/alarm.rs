//! A failure from outside that ends clients' calls.

use std::sync::{Arc, OnceLock};

use rankwire_socket::{Cancel, Error};

/// Fails the calls of every client that has it in its options, with one error and for good. Clones
/// share it. Raising it takes no lock of any client, so it is safe from anywhere.
#[derive(Clone, Debug, Default)]
pub struct Alarm {
    error: Arc<OnceLock<Error>>,
    pub(super) raised: Cancel,
}

impl Alarm {
    /// Raises it. Only the first error counts.
    pub fn raise(&self, error: Error) {
        self.error.get_or_init(|| error);
        self.raised.set();
    }

    /// The error, once it has been raised.
    pub fn error(&self) -> Option<&Error> {
        self.error.get()
    }
}
