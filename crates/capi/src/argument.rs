//! Checks on what a C caller passes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::os::fd::BorrowedFd;

use rankwire::limits::MAX_MESSAGE;
use rankwire::socket::memory;
use rankwire::{Cause, Error, Result, printable};

/// The most bytes of a name, a value or a reason. Text is copied, so its length needs a bound.
const MAX_TEXT: usize = 1 << 20;

/// A pointer argument that must not be NULL.
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("{name} is NULL")))
}

/// An `int` that must not be negative.
pub(crate) fn natural(value: c_int, name: &str) -> Result<u32> {
    value.try_into().map_err(|_| Error::invalid(format!("{name} is {value}, which is negative")))
}

/// Writes an output that the caller may have passed as NULL.
pub(crate) fn write_if_wanted<T>(output: Option<&mut T>, value: T) {
    if let Some(output) = output {
        *output = value;
    }
}

/// Text that may be NULL.
///
/// # Safety
/// `text` is NULL, or ends in a NUL and lasts for `'a`.
pub(crate) unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: this function's contract.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    if let Some(len) = text.map(CStr::count_bytes).filter(|&len| len > MAX_TEXT) {
        let summary = format!("{name} has {len} bytes, and the limit is {MAX_TEXT}");
        return Err(Error::new(Cause::LimitExceeded, summary));
    }
    text.map(CStr::to_str).transpose().map_err(|_| Error::invalid(format!("{name} is not UTF-8")))
}

/// Text that must not be NULL.
///
/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: this function's contract.
    required(unsafe { optional_text(text, name) }?, name)
}

/// The reason for an abort or a failure, which must go through whatever the text is like.
///
/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn reason(text: *const c_char) -> String {
    // SAFETY: this function's contract.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    let bytes = text.unwrap_or(c"no reason was given").to_bytes();
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT)]).into_owned()
}

/// An array to read.
///
/// # Safety
/// Unless it is NULL, `start` points to `count` items that last for `'a`.
pub(crate) unsafe fn items<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: this function's contract.
    Ok(unsafe { std::slice::from_raw_parts(checked(start.cast_mut(), count, name)?, count) })
}

/// An array to write.
///
/// # Safety
/// As for [`items`], and nothing else uses them meanwhile.
pub(crate) unsafe fn items_mut<'a, T>(
    start: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [T]> {
    // SAFETY: this function's contract.
    Ok(unsafe { std::slice::from_raw_parts_mut(checked(start, count, name)?, count) })
}

/// Writes as many of `list` as `room` holds, and gives the length of the whole list.
pub(crate) fn write_list<T>(room: &mut [T], list: impl Iterator<Item = T>) -> usize {
    list.enumerate().map(|(i, item)| write_if_wanted(room.get_mut(i), item)).count()
}

/// A descriptor that the caller has open.
///
/// # Safety
/// If `fd` is open, it stays so for `'a`.
pub(crate) unsafe fn descriptor<'a>(fd: c_int) -> Result<BorrowedFd<'a>> {
    // SAFETY: F_GETFD only reads, and any number may be asked about.
    if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
        return Err(Error::invalid(format!("{fd} is not an open descriptor")));
    }
    // SAFETY: it is open, and stays so by this function's contract.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// `text` in an array of a struct: escaped, cut to fit, and empty for `None`.
pub(crate) fn inline_text<const N: usize>(text: Option<impl Display>) -> [c_char; N] {
    let text = text.map(|text| printable(&text.to_string()).into_owned()).unwrap_or_default();
    let bytes = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|i| bytes.get(i).map_or(0, |&byte| byte as c_char))
}

/// A copy of `bytes` for the caller to free(3), or NULL if there are none.
pub(crate) fn malloc_copy(bytes: &[u8]) -> Result<*mut c_void> {
    if bytes.is_empty() {
        return Ok(std::ptr::null_mut());
    }
    // SAFETY: any size may be asked for.
    let copy = unsafe { libc::malloc(bytes.len()) };
    if copy.is_null() {
        return Err(memory::exhausted(bytes.len()));
    }
    // SAFETY: the block is new, and that long.
    unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()) };
    Ok(copy)
}

fn checked<T>(start: *mut T, count: usize, name: &str) -> Result<*mut T> {
    let bytes = count.saturating_mul(size_of::<T>());
    if bytes as u64 > MAX_MESSAGE {
        let summary = format!("{name} has {bytes} bytes or more, and the limit is {MAX_MESSAGE}");
        return Err(Error::new(Cause::LimitExceeded, summary));
    }
    match (count, start.is_null()) {
        (0, _) => Ok(std::ptr::dangling_mut()),
        (_, true) => Err(Error::invalid(format!("{name} is NULL, with a length of {count}"))),
        (_, false) => Ok(start),
    }
}

/// The pointer that a caller's callbacks are given.
#[derive(Clone, Copy, Default)]
pub(crate) struct Context(*mut c_void);

// SAFETY: it is never read here, and the header says on which threads each callback runs.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

/// An output that a request writes when it ends, unless it is NULL.
pub(crate) struct Later<T>(*mut T);

// SAFETY: whoever made it lent the place to one request, on whichever thread that is waited for.
unsafe impl<T> Send for Later<T> {}

impl<T> Later<T> {
    /// # Safety
    /// `place` is NULL, or stays writable while this lives.
    pub(crate) unsafe fn new(place: *mut T) -> Self {
        Self(place)
    }

    /// # Safety
    /// As for `new`.
    pub(crate) unsafe fn required(place: *mut T, name: &str) -> Result<Self> {
        required((!place.is_null()).then_some(Self(place)), name)
    }

    pub(crate) fn is_wanted(&self) -> bool {
        !self.0.is_null()
    }

    pub(crate) fn write(&self, value: T) {
        if self.is_wanted() {
            // SAFETY: the contract of `new`.
            unsafe { self.0.write(value) }
        }
    }
}

/// The caller's memory, used in place.
pub(crate) struct Memory {
    start: *mut u8,
    len: usize,
}

// SAFETY: whoever made it lent the memory to one call or request, on whichever thread that runs.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    /// Unless it is NULL, `start` points to `len` bytes that nothing else changes while this lives.
    /// If `as_mut` is called they are writable, and nothing else reads them either.
    pub(crate) unsafe fn new(start: *const c_void, len: usize, name: &str) -> Result<Self> {
        Ok(Self { start: checked(start.cast_mut().cast(), len, name)?, len })
    }

    /// Fills it from `source`, which is as long and may overlap it.
    pub(crate) fn copy_from(&mut self, source: &Self) {
        // SAFETY: both are valid for their lengths by the contract of `new`.
        unsafe { self.start.copy_from(source.start, source.len.min(self.len)) }
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the contract of `new`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the contract of `new`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
