//! The library's version.

use std::ffi::{c_char, c_int};

/// The version of this header: its major number, which is also the SONAME's.
pub const RANKWIRE_VERSION_MAJOR: c_int = 0;
/// Its minor number.
pub const RANKWIRE_VERSION_MINOR: c_int = 1;
/// Its patch number.
pub const RANKWIRE_VERSION_PATCH: c_int = 0;

/// The release of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The header can only be given literals.
    #[test]
    fn the_macros_are_the_crates_version() {
        let macros =
            format!("{RANKWIRE_VERSION_MAJOR}.{RANKWIRE_VERSION_MINOR}.{RANKWIRE_VERSION_PATCH}");
        assert_eq!(macros, env!("CARGO_PKG_VERSION"));
    }
}
