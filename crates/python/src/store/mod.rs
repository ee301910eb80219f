//! The key-value store, which `rankwire.torch.Store` presents to PyTorch.

mod bridge;
mod client;
mod tcpstore;

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankwire::store::Store as Inner;
use rankwire::{Error, Request, Result};

pub(crate) use self::bridge::Bridge;
use crate::arguments::{Text, Texts};
use crate::buffer::bytes_of;
use crate::config::Options;
use crate::error::Outcome;
use crate::group::Group;
use crate::wait::{wait, wait_configured};

/// How long Ctrl-C may go unnoticed while a call waits for the bridge.
const SETTLE_SLICE: Duration = Duration::from_millis(50);
/// PyTorch's word for it.
const NO_LIMIT: Duration = Duration::ZERO;
/// A century. PyTorch cannot hold every timeout that we can.
const LONGEST_TIMEOUT: Duration = Duration::from_hours(100 * 365 * 24);

/// The calls of `torch.distributed.Store`, for Python. Each takes the timeout, which PyTorch keeps.
/// PyTorch's C++ side goes through the bridge.
#[pyclass(frozen, module = "rankwire._native")]
pub(crate) struct Store(pub(crate) Arc<Bridge>);

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, group: Py<Group>) -> Outcome<Self> {
        let store = wait(py, || Inner::iopen(&group.get().inner))?;
        let close = move |store: &Inner| {
            close_unused(store);
            let _ = group.get().inner.close();
        };
        Ok(Self(Bridge::start(store, Box::new(close))?))
    }

    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn serve(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        Self::bridged(wait_configured(py, options, |config| Inner::iserve(&config))?)
    }

    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn connect(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        Self::bridged(wait_configured(py, options, |config| Inner::iconnect(&config))?)
    }

    /// The host and the port at which a `TCPStore` client in this process reaches the store.
    #[getter]
    fn bridge(&self) -> (String, u16) {
        (self.0.address().ip().to_string(), self.0.address().port())
    }

    /// Whether the store has closed because PyTorch has freed its last client.
    fn is_released(&self, py: Python<'_>) -> Outcome<bool> {
        self.settle(py).map(|()| self.0.is_released())
    }

    /// The timeout of the settings, as PyTorch can hold it.
    #[getter]
    fn timeout(&self) -> Duration {
        match self.0.store().timeout() {
            timeout if timeout > LONGEST_TIMEOUT => NO_LIMIT,
            timeout => timeout.max(Duration::from_millis(1)),
        }
    }

    fn set(&self, py: Python<'_>, key: Text, value: Text, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iset(&key, &value))
    }

    fn get(&self, py: Python<'_>, key: Text, timeout: Duration) -> Outcome<Py<PyBytes>> {
        self.bytes(py, self.call(py, timeout, |store| store.iget(&key))?)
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
        self.bytes(py, value)
    }

    fn append(&self, py: Python<'_>, key: Text, value: Text, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iappend(&key, &value))
    }

    fn multi_get(
        &self,
        py: Python<'_>,
        keys: Texts,
        timeout: Duration,
    ) -> Outcome<Vec<Py<PyBytes>>> {
        let values = self.call(py, timeout, |store| store.imulti_get(&keys.0))?;
        values.into_iter().map(|value| self.bytes(py, value)).collect()
    }

    fn multi_set(
        &self,
        py: Python<'_>,
        keys: Texts,
        values: Texts,
        timeout: Duration,
    ) -> Outcome<()> {
        let (keys, values) = (keys.0, values.0);
        if keys.len() != values.len() {
            Err(Error::invalid(format!("{} keys came with {} values", keys.len(), values.len())))?;
        }
        let entries: Vec<_> = keys.iter().zip(&values).collect();
        self.call(py, timeout, |store| store.imulti_set(&entries))
    }

    fn check(&self, py: Python<'_>, keys: Texts, timeout: Duration) -> Outcome<bool> {
        self.call(py, timeout, |store| store.icheck(&keys.0))
    }

    fn wait(&self, py: Python<'_>, keys: Texts, timeout: Duration) -> Outcome<()> {
        self.call(py, timeout, |store| store.iwait(&keys.0))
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
        item.map(|item| self.bytes(py, item)).transpose()
    }

    fn queue_len(&self, py: Python<'_>, key: Text, timeout: Duration) -> Outcome<u64> {
        self.call(py, timeout, |store| store.iqueue_len(&key))
    }

    fn close(&self, py: Python<'_>, linger: Duration) -> Outcome<()> {
        self.settle(py)?;
        wait(py, || Ok(self.0.store().iclose(linger)))
    }
}

impl Store {
    fn bridged(store: Inner) -> Outcome<Self> {
        Ok(Self(Bridge::start(store, Box::new(close_unused))?))
    }

    /// A store that its job closes. Python frees the last client as it exits, and rank 0 must go on
    /// serving slower ranks after that.
    pub(crate) fn of_job(store: Inner) -> Outcome<Self> {
        Ok(Self(Bridge::start(store, Box::new(|_| ()))?))
    }

    /// Each write that it waits for has the store's own deadline.
    fn settle(&self, py: Python<'_>) -> Outcome<()> {
        if !self.0.settle(Duration::ZERO) {
            while !py.detach(|| self.0.settle(SETTLE_SLICE)) {
                py.check_signals()?;
            }
        }
        Ok(())
    }

    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Duration,
        start: impl FnOnce(&Inner) -> Result<Request<T>> + Send,
    ) -> Outcome<T> {
        let timeout = if timeout == NO_LIMIT { Duration::MAX } else { timeout };
        self.settle(py)?;
        wait(py, || start(&self.0.store().with_timeout(timeout)))
    }

    fn bytes(&self, py: Python<'_>, value: Vec<u8>) -> Outcome<Py<PyBytes>> {
        let bytes = bytes_of(py, &value)?.unbind();
        self.0.store().recycle(value);
        Ok(bytes)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.0.stop_if_unused();
    }
}

/// Closes a store that nothing refers to, so nobody is left to hear of a failure.
fn close_unused(store: &Inner) {
    let _ = store.close(Duration::ZERO);
}
