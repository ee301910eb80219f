//! `rankwire.Group`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use rankwire::{Cause, Config, Request, Result, UniqueId};

use crate::arguments::{self, Int};
use crate::buffer::{NewBytes, Readable, Writable, bytes_of, collect};
use crate::config::Options;
use crate::error::{self, Outcome, Raised};
use crate::wait::{call_configured, close_unused, wait, wait_configured, wait_on_thread};

/// The room that `recv` starts with.
const SHORT_MESSAGE: usize = 4096;

/// Ranks that have found each other. Any thread may make any call.
///
/// As a context manager it closes at the end, and first aborts if an exception is passing through.
#[pyclass(frozen, weakref, module = "rankwire")]
pub(crate) struct Group {
    pub(crate) inner: rankwire::Group,
    closed: AtomicBool,
}

/// Starts a root in this process, and returns the 128 bytes with which ranks join it, once.
/// The process must live until they have. Whoever has the bytes can join.
#[pyfunction]
#[pyo3(signature = (**options))]
pub(crate) fn unique_id<'py>(
    py: Python<'py>,
    options: Option<&Options>,
) -> Outcome<Bound<'py, PyBytes>> {
    let id = call_configured(py, options, |config| UniqueId::new(&config))?;
    Ok(PyBytes::new(py, id.as_bytes()))
}

#[pymethods]
impl Group {
    /// Joins with the rank, size and root that torchrun, Slurm or an MPI launcher gave this process.
    #[staticmethod]
    #[pyo3(signature = (**options))]
    fn from_launcher(py: Python<'_>, options: Option<&Options>) -> Outcome<Self> {
        Self::joined(py, options, rankwire::Group::ifrom_launcher)
    }

    /// Joins at `root`, or at the root in the environment, or else on this host alone.
    #[staticmethod]
    #[pyo3(signature = (rank, size, **options))]
    fn join(
        py: Python<'_>,
        rank: Int<u32>,
        size: Int<u32>,
        options: Option<&Options>,
    ) -> Outcome<Self> {
        Self::joined(py, options, |config| rankwire::Group::ijoin(config, rank.0, size.0))
    }

    /// Joins the job that `unique_id()` made this id for.
    #[staticmethod]
    #[pyo3(signature = (id, rank, size, **options))]
    fn from_id(
        py: Python<'_>,
        id: Readable,
        rank: Int<u32>,
        size: Int<u32>,
        options: Option<&Options>,
    ) -> Outcome<Self> {
        let id = UniqueId::try_from(id.lend().as_ref())?;
        Self::joined(py, options, |config| rankwire::Group::iinit(config, &id, rank.0, size.0))
    }

    /// This process's rank.
    #[getter]
    fn rank(&self) -> u32 {
        self.inner.rank()
    }

    /// How many ranks there are.
    #[getter]
    fn size(&self) -> u32 {
        self.inner.size()
    }

    /// This rank's place among the ranks of its host.
    #[getter]
    fn local_rank(&self) -> u32 {
        self.inner.local_rank()
    }

    /// The ranks of this host.
    #[getter]
    fn local_ranks(&self) -> &[u32] {
        self.inner.local_ranks()
    }

    /// This host's place in `hosts`.
    #[getter]
    fn host_index(&self) -> usize {
        self.inner.host_index()
    }

    /// Each host's ranks. Hosts are told apart by their network namespaces, never by their names.
    #[getter]
    fn hosts(&self) -> Outcome<Vec<&[u32]>> {
        let hosts = (0..self.inner.host_count()).map(|host| self.inner.host_ranks(host));
        Ok(hosts.collect::<Result<_>>()?)
    }

    /// The host name, process id and address of `rank`, and the rank that it joined as.
    fn party<'py>(&self, py: Python<'py>, rank: Int<u32>) -> Outcome<Bound<'py, PyAny>> {
        Ok(error::party(py, &self.inner.party(rank.0)?)?)
    }

    /// What this rank has found wrong, and worked around.
    fn findings<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let findings = py.detach(|| self.inner.findings());
        findings.iter().map(|finding| error::exception(py, finding)).collect()
    }

    /// Returns once every rank has called it.
    fn barrier(&self, py: Python<'_>) -> Outcome<()> {
        self.collective(py, rankwire::Group::ibarrier)
    }

    /// Returns `root`'s data on every rank. The others need pass none.
    #[pyo3(signature = (data = None, root = Int(0)), text_signature = "($self, data=None, root=0)")]
    fn broadcast<'py>(
        &self,
        py: Python<'py>,
        data: Option<Readable>,
        root: Int<u32>,
    ) -> Outcome<Bound<'py, PyBytes>> {
        let own = match (data, root.0 == self.rank()) {
            (None, true) => Err(rankwire::Error::invalid("the root passed no data to broadcast"))?,
            (data, is_root) => data.filter(|_| is_root).map(|data| data.lend()),
        };
        let own_len = own.as_ref().map_or(0, |own| own.as_ref().len()) as u64;
        let len = self.collective(py, |group| group.ibroadcast(root.0, own_len.to_le_bytes()))?;
        let len = u64::from_le_bytes(len) as usize;
        // The other ranks are in the second step already, so this one cannot just try again.
        let no_memory = |_: &Raised| self.abort(py, "it has no memory for a broadcast");
        let all = NewBytes::zeroed(py, len).inspect_err(no_memory)?;
        let mut loan = all.buffer.lend();
        self.collective(py, |group| {
            own.iter().for_each(|own| loan.as_mut().copy_from_slice(own.as_ref()));
            group.ibroadcast(root.0, loan)
        })?;
        all.finish(len)
    }

    /// Returns every rank's data, by rank. Their sizes may differ.
    fn allgather<'py>(&self, py: Python<'py>, data: Readable) -> Outcome<Bound<'py, PyList>> {
        let blocks = self.collective(py, |group| group.iallgather_each(data.lend()))?;
        let copies = blocks.iter().map(|block| bytes_of(py, block));
        Ok(PyList::new(py, copies.collect::<Outcome<Vec<_>>>()?)?)
    }

    /// Copies `root`'s buffer into every rank's, which has the same size.
    #[pyo3(signature = (buffer, root = Int(0)), text_signature = "($self, buffer, root=0)")]
    fn broadcast_into(&self, py: Python<'_>, buffer: Writable, root: Int<u32>) -> Outcome<()> {
        self.collective(py, |group| group.ibroadcast(root.0, buffer.lend())).map(drop)
    }

    /// The buffer has a block for each rank: equal ones, or of these `sizes` in bytes. Each rank
    /// fills its own, and gets the others.
    #[pyo3(signature = (buffer, sizes = None))]
    fn allgather_into(
        &self,
        py: Python<'_>,
        buffer: Writable,
        sizes: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<()> {
        let sizes = sizes.map(collect::<Int<usize>>).transpose()?;
        let sizes = sizes.map(|sizes| sizes.into_iter().map(|size| size.0).collect::<Vec<_>>());
        let start = |group: &rankwire::Group| match &sizes {
            Some(sizes) => group.iallgatherv(buffer.lend(), sizes),
            None => group.iallgather(buffer.lend()),
        };
        self.collective(py, start).map(drop)
    }

    /// The buffer has an equal block for each rank. Block `j` goes to rank `j`, and is replaced by
    /// the block that rank `j` had for this one.
    fn alltoall_into(&self, py: Python<'_>, buffer: Writable) -> Outcome<()> {
        self.collective(py, |group| group.ialltoall(buffer.lend())).map(drop)
    }

    /// Sends a message, and returns once it is buffered. Order holds for each peer and tag.
    #[pyo3(signature = (data, peer, tag = Int(0)), text_signature = "($self, data, peer, tag=0)")]
    fn send(&self, py: Python<'_>, data: Readable, peer: Int<u32>, tag: Int<i32>) -> Outcome<()> {
        wait(py, || self.inner.isend(peer.0, tag.0, data.lend())).map(drop)
    }

    /// Returns the next message with `tag` from `peer`, or from anyone, and its sender.
    #[pyo3(signature = (peer = None, tag = Int(0)), text_signature = "($self, peer=None, tag=0)")]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        peer: Option<Int<u32>>,
        tag: Int<i32>,
    ) -> Outcome<(Bound<'py, PyBytes>, u32)> {
        // A long message says how long it is, and is then received in place.
        let (peer, mut room) = (peer.map(|peer| peer.0), SHORT_MESSAGE);
        loop {
            let message = NewBytes::zeroed(py, room)?;
            let loan = message.buffer.lend();
            match wait(py, || self.inner.irecv(peer, tag.0, loan)) {
                Ok((envelope, _)) => return Ok((message.finish(envelope.len)?, envelope.from)),
                Err(Raised::Rankwire(error)) if error.cause == Cause::InvalidArgument => {
                    let length = error.evidence.length.map(|length| length as usize);
                    room = length.filter(|&length| length > room).ok_or(error)?;
                }
                Err(raised) => return Err(raised),
            }
        }
    }

    /// Like `recv`, into `buffer`. Returns the length and the sender. A message that does not fit
    /// raises `invalid-argument` with its `evidence.length`, and can still be received.
    #[pyo3(signature = (buffer, peer = None, tag = Int(0)))]
    #[pyo3(text_signature = "($self, buffer, peer=None, tag=0)")]
    fn recv_into(
        &self,
        py: Python<'_>,
        buffer: Writable,
        peer: Option<Int<u32>>,
        tag: Int<i32>,
    ) -> Outcome<(usize, u32)> {
        let peer = peer.map(|peer| peer.0);
        let (envelope, _) = wait(py, || self.inner.irecv(peer, tag.0, buffer.lend()))?;
        Ok((envelope.len, envelope.from))
    }

    /// The group of the ranks that pass the same colour, ordered by `key` and then by rank. Every
    /// rank calls it, and one that passes `None` gets `None`.
    #[pyo3(signature = (colour, key = Int(0)), text_signature = "($self, colour, key=0)")]
    fn split(
        &self,
        py: Python<'_>,
        colour: Option<Int<i32>>,
        key: Int<i32>,
    ) -> Outcome<Option<Self>> {
        let colour = colour.map(|colour| colour.0);
        Ok(self.collective(py, |group| group.isplit(colour, key.0))?.map(Self::new))
    }

    /// The group of these ranks, in this order. Only they call it, and it sends nothing.
    fn among(&self, py: Python<'_>, ranks: &Bound<'_, PyAny>) -> Outcome<Self> {
        let ranks = arguments::ranks(ranks)?;
        Ok(Self::new(py.detach(|| self.inner.among(&ranks))?))
    }

    /// A group without these ranks. Only those that stay call it. It works after a failure.
    fn shrink(&self, py: Python<'_>, excluded: &Bound<'_, PyAny>) -> Outcome<Self> {
        let excluded = arguments::ranks(excluded)?;
        Ok(Self::new(self.collective(py, |group| group.ishrink(&excluded))?))
    }

    /// A group of `size`, in which these ranks keep their numbers. Each calls it, and one or more
    /// pass the new id, with which the new ranks call `from_id`.
    #[pyo3(signature = (size, id = None))]
    fn grow(&self, py: Python<'_>, size: Int<u32>, id: Option<Readable>) -> Outcome<Self> {
        let id = id.map(|id| UniqueId::try_from(id.lend().as_ref())).transpose()?;
        Ok(Self::new(self.collective(py, |group| group.igrow(id.as_ref(), size.0))?))
    }

    /// Raises the group's first failure, if it has had one. It never waits.
    fn check(&self, py: Python<'_>) -> Outcome<()> {
        Ok(py.detach(|| self.inner.check())?)
    }

    /// Fails the group on every rank, with `reason`.
    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.inner.abort(reason));
    }

    /// Leaves the group, once what it has sent is delivered. Closing again does nothing.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        if self.closed.swap(true, Relaxed) {
            return Ok(());
        }
        let cancel = self.inner.settings().cancel().cloned().unwrap_or_default();
        wait_on_thread(py, &cancel, || self.inner.close())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (kind, exception, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        kind: Option<Bound<'_, PyAny>>,
        exception: Bound<'_, PyAny>,
        _traceback: Bound<'_, PyAny>,
    ) -> Outcome<()> {
        let reason = match kind {
            Some(_) => error::abort_reason(&exception)?,
            None => None,
        };
        let Some(reason) = reason else { return self.close(py) };
        self.abort(py, &reason);
        match self.close(py) {
            // It would only hide the exception that is passing through.
            Err(Raised::Rankwire(_)) => Ok(()),
            closed => closed,
        }
    }

    fn __repr__(&self) -> String {
        format!("<rankwire.Group: rank {} of {}>", self.rank(), self.size())
    }
}

impl Group {
    fn new(inner: rankwire::Group) -> Self {
        Self { inner, closed: AtomicBool::new(false) }
    }

    fn joined(
        py: Python<'_>,
        options: Option<&Options>,
        start: impl FnOnce(&Config) -> Result<Request<rankwire::Group>> + Send,
    ) -> Outcome<Self> {
        wait_configured(py, options, |config| start(&config)).map(Self::new)
    }

    /// A rank that is interrupted in a collective is out of step for good, so the others are told.
    fn collective<T: Send>(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&rankwire::Group) -> Result<Request<T>> + Send,
    ) -> Outcome<T> {
        let outcome = wait(py, || start(&self.inner));
        if let Err(Raised::Python(interruption)) = &outcome {
            self.abort(
                py,
                &format!("{} interrupted a collective", interruption.get_type(py).name()?),
            );
        }
        outcome
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        close_unused(|py| self.close(py));
    }
}
