//! Python's buffers, which the sockets read and write in place.
//!
//! As with `socket.recv_into`, a program that changes a buffer from another thread during the call
//! gets a mix of both. The memory itself stays put: an exporter may not move it while it is viewed.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankwire::socket::memory;

use crate::error::{Outcome, Raised};

/// An argument's contiguous memory. It outlives its loans, so that the caller's thread is the one
/// that takes the interpreter to release it, and never a thread that holds the engine's lock.
pub(crate) struct Buffer<const WRITABLE: bool>(Arc<View>);

pub(crate) type Readable = Buffer<false>;
pub(crate) type Writable = Buffer<true>;

/// What a request owns of a [`Buffer`].
pub(crate) struct Loan<const WRITABLE: bool>(Arc<View>);

struct View(ffi::Py_buffer);

// SAFETY: the fields are only read until `drop`, which attaches to the interpreter.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

impl<const WRITABLE: bool> Buffer<WRITABLE> {
    /// Lends the memory to one call.
    pub(crate) fn lend(&self) -> Loan<WRITABLE> {
        Loan(self.0.clone())
    }
}

/// A `bytes` object that Python has not seen yet, so that a call can still fill it.
pub(crate) struct NewBytes<'py> {
    bytes: Bound<'py, PyBytes>,
    pub(crate) buffer: Writable,
}

impl<'py> NewBytes<'py> {
    /// `len` zeros. Python makes a new object for each length but 0, which has nothing to fill.
    pub(crate) fn zeroed(py: Python<'py>, len: usize) -> Outcome<Self> {
        let bytes = py.get_type::<PyBytes>().call1((len,)).map_err(|e| as_limit(py, e, len))?;
        let bytes: Bound<PyBytes> = bytes.cast_into().map_err(PyErr::from)?;
        Ok(Self { buffer: Buffer(bytes.extract::<Readable>()?.0), bytes })
    }

    /// The first `len` bytes.
    pub(crate) fn finish(self, len: usize) -> Outcome<Bound<'py, PyBytes>> {
        match self.bytes.as_bytes() {
            all if all.len() == len => Ok(self.bytes),
            all => bytes_of(self.bytes.py(), &all[..len]),
        }
    }
}

/// A copy of `bytes` for Python. `PyBytes::new` panics when there is no memory for it.
pub(crate) fn bytes_of<'py>(py: Python<'py>, bytes: &[u8]) -> Outcome<Bound<'py, PyBytes>> {
    // SAFETY: we are attached, and the call reads only the slice. It gives a new reference to a
    // `bytes`, or NULL with an exception set.
    unsafe {
        let copy = ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as isize);
        let copy = Bound::from_owned_ptr_or_err(py, copy).map_err(|e| as_limit(py, e, bytes.len()));
        Ok(copy?.cast_into_unchecked())
    }
}

/// The items of any iterable. pyo3's own `Vec` aborts the process when there is no memory for them.
pub(crate) fn collect<'py, T>(iterable: &Bound<'py, PyAny>) -> Outcome<Vec<T>>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    let mut items = Vec::new();
    for item in iterable.try_iter()? {
        memory::reserve(&mut items, 1)?;
        items.push(item?.extract()?);
    }
    Ok(items)
}

fn as_limit(py: Python<'_>, error: PyErr, len: usize) -> Raised {
    if error.is_instance_of::<PyMemoryError>(py) {
        memory::exhausted(len).into()
    } else {
        error.into()
    }
}

impl<'py, const WRITABLE: bool> FromPyObject<'_, 'py> for Buffer<WRITABLE> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let flags = if WRITABLE { ffi::PyBUF_WRITABLE } else { ffi::PyBUF_SIMPLE };
        let mut view = MaybeUninit::uninit();
        // SAFETY: we are attached, and the call fills `view` when it returns 0. A view with no
        // shape does not point into itself, so it may move.
        unsafe {
            match ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) {
                0 => Ok(Self(Arc::new(View(view.assume_init())))),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }
}

impl View {
    fn memory(&self) -> NonNull<[u8]> {
        // An empty buffer may have no address.
        let start = NonNull::new(self.0.buf.cast()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.0.len as usize)
    }
}

impl<const WRITABLE: bool> AsRef<[u8]> for Loan<WRITABLE> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the view keeps this many bytes alive and in place.
        unsafe { self.0.memory().as_ref() }
    }
}

impl AsMut<[u8]> for Loan<true> {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`. The exporter allows writing, or the object is a `NewBytes`'s own,
        // and a call makes one loan at a time.
        unsafe { self.0.memory().as_mut() }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: we are attached, and this is the view's only release.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.0) });
    }
}
