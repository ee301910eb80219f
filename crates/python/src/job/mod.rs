//! The group beside a PyTorch job, which surveys the network and then watches the ranks.

mod invitation;
mod member;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankwire::config::Setting;
use rankwire::error::Phase;
use rankwire::iface::{Host, Target};
use rankwire::survey::{self, Library, Survey, UserValues};
use rankwire::{Cancel, Cause, Config, Error, Group, RankSet, UniqueId};

use self::member::Member;
use crate::arguments::Int;
use crate::config::Options;
use crate::error::{self, Outcome};
use crate::store::Store;
use crate::wait::{call_configured, wait, wait_configured, wait_on_thread};

/// The line that says what was chosen, the variables to set, and by library why it cannot connect.
type Findings<'py> = (String, Vec<(&'static str, String)>, BTreeMap<String, Bound<'py, PyAny>>);

/// This process's part in a PyTorch job.
#[pyclass(frozen, module = "rankwire._native")]
pub(crate) struct Job(Arc<Member>);

#[pymethods]
impl Job {
    /// Joins by `invitation`, or else as `Group.join` does. Ranks must agree on NCCL's settings.
    #[new]
    #[pyo3(signature = (rank, size, invitation = None, **options))]
    fn new(
        py: Python<'_>,
        rank: Int<u32>,
        size: Int<u32>,
        invitation: Option<&[u8]>,
        options: Option<&Options>,
    ) -> Outcome<Self> {
        let invitation = invitation.map(UniqueId::try_from).transpose()?;
        let group = wait_configured(py, options, move |config| {
            let config = survey::must_agree(config)?;
            let Some(invitation) = invitation else { return Group::ijoin(&config, rank.0, size.0) };
            let (config, id) = invitation::accept(config, &invitation)?;
            Group::iinit(&config, &id, rank.0, size.0)
        })?;
        Ok(Self(Member::new(group)))
    }

    /// Starts a root, for ranks that have reached a store at `store_host`, or with `None` are all here.
    #[staticmethod]
    #[pyo3(signature = (store_host, **options))]
    fn invite<'py>(
        py: Python<'py>,
        store_host: Option<&str>,
        options: Option<&Options>,
    ) -> Outcome<Bound<'py, PyBytes>> {
        let invite = |config| invitation::invite(config, store_host.map(resolve).as_deref());
        let invitation = call_configured(py, options, invite)?;
        Ok(PyBytes::new(py, invitation.as_bytes()))
    }

    /// Every rank calls it. On one host any interface works, so it gives `None`.
    fn survey<'py>(&self, py: Python<'py>) -> Outcome<Option<Findings<'py>>> {
        if self.0.group.host_count() == 1 {
            return Ok(None);
        }
        // They are read while we are attached, so no Python thread is changing the environment.
        let values = UserValues::read();
        let survey =
            wait_on_thread(py, &self.cancel(), || Survey::take_with(&self.0.group, &values))?;
        if self.0.group.rank() == 0 {
            for finding in survey.findings() {
                tracing::warn!("{finding}");
            }
        }
        let mut failures = BTreeMap::new();
        for library in Library::ALL {
            if let Err(failure) = survey.verdict(library) {
                failures.insert(library.to_string(), error::exception(py, &failure)?);
            }
        }
        Ok(Some((survey.summary(), survey.exports().to_vec(), failures)))
    }

    /// A store that rank 0 serves, and that closes when this rank leaves.
    fn open_store(&self, py: Python<'_>) -> Outcome<Store> {
        let store = Store::of_job(wait(py, || rankwire::store::Store::iopen(&self.0.group))?)?;
        self.0.bridge.get_or_init(|| store.0.clone());
        Ok(store)
    }

    /// Every rank calls it. A rank that dies is then named on stderr, and this one leaves at exit.
    fn watch(&self, py: Python<'_>) -> Outcome<()> {
        wait_on_thread(py, &self.cancel(), || self.0.watch())
    }

    fn stop_watching(&self, py: Python<'_>) {
        py.detach(|| self.0.end_watch(None));
    }

    /// Leaves. The others report a `reason`, unless another rank's failure comes within `patience`.
    #[pyo3(signature = (reason = None, patience = Duration::ZERO))]
    fn close(&self, py: Python<'_>, reason: Option<&str>, patience: Duration) -> Outcome<()> {
        wait_on_thread(py, &self.cancel(), || {
            self.0.leave(reason, patience);
            Ok(())
        })
    }
}

impl Job {
    fn cancel(&self) -> Cancel {
        self.0.group.settings().cancel().cloned().unwrap_or_default()
    }
}

/// The timeout of the settings, and whether they say where to meet or on which ports.
#[pyfunction]
pub(crate) fn meeting_settings() -> Outcome<(Option<Duration>, bool)> {
    let settings = Config::new().load()?;
    let is_arranged =
        settings.written_root().is_some() || settings.given(Setting::PortRange).is_some();
    Ok((settings.timeout(), is_arranged))
}

/// Whether the name or address `host` means this host.
#[pyfunction]
pub(crate) fn is_this_host(py: Python<'_>, host: &str) -> bool {
    let (addresses, own) = py.detach(|| (resolve(host), Host::read()));
    let is_held = |ip| own.as_ref().is_ok_and(|own| own.interface_of(ip).is_some());
    addresses
        .iter()
        .map(SocketAddr::ip)
        .any(|ip| ip.is_loopback() || ip.is_unspecified() || is_held(ip))
}

/// The error for `ranks` that have not come to the roll call in PyTorch's store.
#[pyfunction]
pub(crate) fn missing_ranks<'py>(
    py: Python<'py>,
    ranks: Vec<u32>,
    size: u32,
    waited: Duration,
    note: &str,
) -> PyResult<Bound<'py, PyAny>> {
    let ranks = RankSet::from_iter(ranks);
    let (named, seconds) = (ranks.named(), waited.as_secs_f64());
    let summary = format!("{named} of {size} did not reach PyTorch's rendezvous in {seconds:.0} s");
    let mut error = Error::new(Cause::MissingRanks, summary)
        .with_phase(Phase::Join)
        .with_ranks(ranks)
        .with_note(note)
        .with_likely("a process has not started, has crashed or is slow, or cannot reach the store")
        .with_advice("read the missing ranks' logs, and compare their MASTER_ADDR and WORLD_SIZE");
    error.evidence.elapsed = Some(waited);
    error::exception(py, &error)
}

/// The addresses of `host`, or none if it has none.
fn resolve(host: &str) -> Vec<SocketAddr> {
    Target::parse_host(host).ok().and_then(|target| target.resolve().ok()).unwrap_or_default()
}
