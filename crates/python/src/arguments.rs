//! Kinds of argument.

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyString;
use rankwire::Error;

use crate::buffer::{Loan, Readable, collect};
use crate::error::{Outcome, Raised};

/// A rank, a count or a tag. One that does not fit is an `invalid-argument`, like any other bad one.
#[derive(Clone, Copy)]
pub(crate) struct Int<T>(pub(crate) T);

impl<'py, T: TryFrom<i64>> FromPyObject<'_, 'py> for Int<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let fitting = match value.extract::<i64>() {
            Ok(number) => number.try_into().ok(),
            Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => None,
            Err(error) => return Err(error),
        };
        let refusal = || Raised::from(Error::invalid(format!("{} is out of range", *value))).into();
        fitting.map(Self).ok_or_else(refusal)
    }
}

/// A store's key or value: a `str`, as UTF-8, or a buffer.
pub(crate) enum Text {
    Str(PyBackedStr),
    Bytes(Loan<false>),
}

impl<'py> FromPyObject<'_, 'py> for Text {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match value.is_instance_of::<PyString>() {
            true => value.extract().map(Self::Str),
            false => value.extract().map(|bytes: Readable| Self::Bytes(bytes.lend())),
        }
    }
}

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Str(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes.as_ref(),
        }
    }
}

/// Several keys or values.
pub(crate) struct Texts(pub(crate) Vec<Text>);

impl<'py> FromPyObject<'_, 'py> for Texts {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyString>() {
            return Err(PyTypeError::new_err("this takes a list, not one str"));
        }
        Ok(Self(collect(&value)?))
    }
}

/// The numbers in any iterable.
pub(crate) fn ranks(iterable: &Bound<'_, PyAny>) -> Outcome<Vec<u32>> {
    Ok(collect::<Int<u32>>(iterable)?.into_iter().map(|rank| rank.0).collect())
}
