//! The key-value store, which `rankwire.torch.Store` presents to PyTorch.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankwire::store::Store as Inner;
use rankwire::{Error, Request, Result};

use crate::arguments::Text;
use crate::config::Options;
use crate::error::Outcome;
use crate::group::Group;
use crate::wait::{wait, wait_configured};

/// PyTorch's word for it.
const NO_LIMIT: Duration = Duration::ZERO;
/// A century. PyTorch cannot hold every timeout that we can.
const LONGEST_TIMEOUT: Duration = Duration::from_hours(100 * 365 * 24);

/// The calls of `torch.distributed.Store`. Each takes the timeout, which PyTorch keeps.
#[pyclass(frozen, module = "rankwire._native")]
pub(crate) struct Store(Inner);

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, group: &Group) -> Outcome<Self> {
        wait(py, || Inner::iopen(&group.inner)).map(Self)
    }

    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn serve(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        wait_configured(py, options, |config| Inner::iserve(&config)).map(Self)
    }

    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn connect(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        wait_configured(py, options, |config| Inner::iconnect(&config)).map(Self)
    }

    /// The timeout of the settings, as PyTorch can hold it.
    #[getter]
    fn timeout(&self) -> Duration {
        match self.0.timeout() {
            timeout if timeout > LONGEST_TIMEOUT => NO_LIMIT,
            timeout => timeout.max(Duration::from_millis(1)),
        }
    }

    fn set(&self, py: Python<'_>, key: Text, value: Text, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iset(&key, &value))
    }

    fn get(&self, py: Python<'_>, key: Text, timeout: Duration) -> Outcome<Py<PyBytes>> {
        Ok(self.bytes(py, self.call(py, timeout, |store| store.iget(&key))?))
    }

    fn add(&self, py: Python<'_>, key: Text, amount: i64, timeout: Duration) -> Outcome<i64> {
        self.call(py, timeout, |store| store.iadd(&key, amount))
    }

    fn compare_set(
        &self,
        py: Python<'_>,
        key: Text,
        expected: Text,
        desired: Text,
        timeout: Duration,
    ) -> Outcome<Py<PyBytes>> {
        let value =
            self.call(py, timeout, |store| store.icompare_set(&key, &expected, &desired))?;
        Ok(self.bytes(py, value))
    }

    fn append(&self, py: Python<'_>, key: Text, value: Text, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iappend(&key, &value))
    }

    fn multi_get(
        &self,
        py: Python<'_>,
        keys: Vec<Text>,
        timeout: Duration,
    ) -> Outcome<Vec<Py<PyBytes>>> {
        let values = self.call(py, timeout, |store| store.imulti_get(&keys))?;
        Ok(values.iter().map(|value| PyBytes::new(py, value).unbind()).collect())
    }

    fn multi_set(
        &self,
        py: Python<'_>,
        keys: Vec<Text>,
        values: Vec<Text>,
        timeout: Duration,
    ) -> Outcome<()> {
        if keys.len() != values.len() {
            Err(Error::invalid(format!("{} keys came with {} values", keys.len(), values.len())))?;
        }
        let entries: Vec<_> = keys.iter().zip(&values).collect();
        self.call(py, timeout, |store| store.imulti_set(&entries))
    }

    fn check(&self, py: Python<'_>, keys: Vec<Text>, timeout: Duration) -> Outcome<bool> {
        self.call(py, timeout, |store| store.icheck(&keys))
    }

    fn wait(&self, py: Python<'_>, keys: Vec<Text>, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iwait(&keys))
    }

    fn barrier(&self, py: Python<'_>, key: Text, count: i64, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.ibarrier(&key, count))
    }

    fn delete_key(&self, py: Python<'_>, key: Text, timeout: Duration) -> Outcome<bool> {
        self.call(py, timeout, |store| store.idelete_key(&key))
    }

    fn num_keys(&self, py: Python<'_>, timeout: Duration) -> Outcome<u64> {
        self.call(py, timeout, Inner::inum_keys)
    }

    fn list_keys(&self, py: Python<'_>, timeout: Duration) -> Outcome<Vec<String>> {
        let keys = self.call(py, timeout, Inner::ikeys)?;
        Ok(keys.iter().map(|key| String::from_utf8_lossy(key).into_owned()).collect())
    }

    fn queue_push(&self, py: Python<'_>, key: Text, item: Text, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iqueue_push(&key, &item))
    }

    /// Unless it is to `block`, it gives `None` for an empty queue.
    fn queue_pop(
        &self,
        py: Python<'_>,
        key: Text,
        block: bool,
        timeout: Duration,
    ) -> Outcome<Option<Py<PyBytes>>> {
        let item = match block {
            true => Some(self.call(py, timeout, |store| store.iqueue_pop(&key))?),
            false => self.call(py, timeout, |store| store.iqueue_try_pop(&key))?,
        };
        Ok(item.map(|item| self.bytes(py, item)))
    }

    fn queue_len(&self, py: Python<'_>, key: Text, timeout: Duration) -> Outcome<u64> {
        self.call(py, timeout, |store| store.iqueue_len(&key))
    }

    fn close(&self, py: Python<'_>, linger: Duration) -> Outcome<()> {
        wait(py, || Ok(self.0.iclose(linger)))
    }
}

impl Store {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Duration,
        start: impl FnOnce(&Inner) -> Result<Request<T>> + Send,
    ) -> Outcome<T> {
        let timeout = if timeout == NO_LIMIT { Duration::MAX } else { timeout };
        wait(py, || start(&self.0.with_timeout(timeout)))
    }

    fn bytes(&self, py: Python<'_>, value: Vec<u8>) -> Py<PyBytes> {
        let bytes = PyBytes::new(py, &value).unbind();
        self.0.recycle(value);
        bytes
    }
}
