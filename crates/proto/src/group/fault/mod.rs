//! What can go wrong in a group, as types, and in one place how each is put into words.
//!
//! A component says what it has seen, as a fault. The error that this becomes keeps its cause and its
//! summary for good: other layers and other ranks may only add evidence and advice.

mod call;
mod join;
mod misuse;
mod path;

pub(super) use self::call::CallFault;
pub(super) use self::join::{Camp, JoinFault};
pub(super) use self::misuse::Misuse;
pub(super) use self::path::{Ending, PathFault};
use super::directory::Directory;
use crate::Error;

/// Something that has gone wrong, before it is put into words.
pub(super) trait Fault {
    /// The directory gives ranks their hosts, process ids and addresses.
    fn into_error(self, directory: &Directory) -> Error;
}

/// A failure in one line, for a rank that is only told of it in passing.
pub(super) fn in_brief(error: &Error) -> String {
    format!("{} [{}]", error.summary, error.cause)
}
