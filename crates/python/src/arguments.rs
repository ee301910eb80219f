//! Arguments that fail as `invalid-argument` does, where Python would only say "overflow".

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use rankwire::Error;

use crate::error::Raised;

/// A rank, a count or a tag.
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

/// The numbers in any iterable.
pub(crate) fn ranks(iterable: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    iterable.try_iter()?.map(|rank| Ok(rank?.extract::<Int<u32>>()?.0)).collect()
}
