//! The key-value store, which `rankwire.torch.Store` presents to PyTorch.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use rankwire::Error;

use crate::arguments::Text;
use crate::config::{Options, config};
use crate::error::Outcome;
use crate::group::Group;
use crate::wait::wait;

/// A century. PyTorch cannot hold every timeout that we can.
const LONGEST_TIMEOUT: Duration = Duration::from_hours(100 * 365 * 24);

/// The calls of `torch.distributed.Store`. Those that wait take the store's timeout.
#[pyclass(frozen, module = "rankwire._native")]
pub(crate) struct Store(rankwire::store::Store);

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, group: &Group) -> Outcome<Self> {
        wait(py, || rankwire::store::Store::iopen(&group.inner)).map(Self)
    }

    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn serve(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        let config = config(py, options)?;
        wait(py, || rankwire::store::Store::iserve(&config)).map(Self)
    }

    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn connect(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        let config = config(py, options)?;
        wait(py, || rankwire::store::Store::iconnect(&config)).map(Self)
    }

    /// To PyTorch, a timeout of zero is no limit.
    #[getter]
    fn timeout(&self) -> Duration {
        Some(self.0.timeout()).filter(|&timeout| timeout <= LONGEST_TIMEOUT).unwrap_or_default()
    }

    fn set(&self, py: Python<'_>, key: Text, value: Text) -> Outcome<()> {
        wait(py, || self.0.iset(&key, &value))
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        key: Text,
        timeout: Duration,
    ) -> Outcome<Bound<'py, PyBytes>> {
        Ok(self.bytes(py, wait(py, || self.within(timeout).iget(&key))?))
    }

    fn add(&self, py: Python<'_>, key: Text, amount: i64) -> Outcome<i64> {
        wait(py, || self.0.iadd(&key, amount))
    }

    fn compare_set<'py>(
        &self,
        py: Python<'py>,
        key: Text,
        expected: Text,
        desired: Text,
    ) -> Outcome<Bound<'py, PyBytes>> {
        Ok(self.bytes(py, wait(py, || self.0.icompare_set(&key, &expected, &desired))?))
    }

    fn append(&self, py: Python<'_>, key: Text, value: Text) -> Outcome<()> {
        wait(py, || self.0.iappend(&key, &value))
    }

    fn multi_get<'py>(
        &self,
        py: Python<'py>,
        keys: Vec<Text>,
        timeout: Duration,
    ) -> Outcome<Bound<'py, PyList>> {
        let values = wait(py, || self.within(timeout).imulti_get(&keys))?;
        Ok(PyList::new(py, values.iter().map(|value| PyBytes::new(py, value)))?)
    }

    fn multi_set(&self, py: Python<'_>, keys: Vec<Text>, values: Vec<Text>) -> Outcome<()> {
        if keys.len() != values.len() {
            Err(Error::invalid(format!("{} keys came with {} values", keys.len(), values.len())))?;
        }
        wait(py, || self.0.imulti_set(&keys.iter().zip(&values).collect::<Vec<_>>()))
    }

    fn check(&self, py: Python<'_>, keys: Vec<Text>) -> Outcome<bool> {
        wait(py, || self.0.icheck(&keys))
    }

    fn wait(&self, py: Python<'_>, keys: Vec<Text>, timeout: Duration) -> Outcome<()> {
        wait(py, || self.within(timeout).iwait(&keys))
    }

    fn barrier(&self, py: Python<'_>, key: Text, count: i64, timeout: Duration) -> Outcome<()> {
        wait(py, || self.within(timeout).ibarrier(&key, count))
    }

    fn delete_key(&self, py: Python<'_>, key: Text) -> Outcome<bool> {
        wait(py, || self.0.idelete_key(&key))
    }

    fn num_keys(&self, py: Python<'_>) -> Outcome<u64> {
        wait(py, || self.0.inum_keys())
    }

    fn list_keys(&self, py: Python<'_>) -> Outcome<Vec<String>> {
        let keys = wait(py, || self.0.ikeys())?;
        Ok(keys.iter().map(|key| String::from_utf8_lossy(key).into_owned()).collect())
    }

    fn queue_push(&self, py: Python<'_>, key: Text, item: Text) -> Outcome<()> {
        wait(py, || self.0.iqueue_push(&key, &item))
    }

    /// With no timeout it does not wait, and gives `None` for an empty queue.
    fn queue_pop<'py>(
        &self,
        py: Python<'py>,
        key: Text,
        timeout: Option<Duration>,
    ) -> Outcome<Option<Bound<'py, PyBytes>>> {
        let item = match timeout {
            Some(timeout) => Some(wait(py, || self.within(timeout).iqueue_pop(&key))?),
            None => wait(py, || self.0.iqueue_try_pop(&key))?,
        };
        Ok(item.map(|item| self.bytes(py, item)))
    }

    fn queue_len(&self, py: Python<'_>, key: Text) -> Outcome<u64> {
        wait(py, || self.0.iqueue_len(&key))
    }

    fn close(&self, py: Python<'_>, linger: Duration) -> Outcome<()> {
        wait(py, || Ok(self.0.iclose(linger)))
    }
}

impl Store {
    fn bytes<'py>(&self, py: Python<'py>, value: Vec<u8>) -> Bound<'py, PyBytes> {
        let bytes = PyBytes::new(py, &value);
        self.0.recycle(value);
        bytes
    }

    /// To PyTorch, a timeout of zero is no limit.
    fn within(&self, timeout: Duration) -> rankwire::store::Store {
        self.0.with_timeout(if timeout.is_zero() { Duration::MAX } else { timeout })
    }
}
