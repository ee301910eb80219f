//! The NICs that NCCL should use, for both plugins.

use std::net::IpAddr;
use std::time::Duration;

use rankwire_iface::{Candidate, Needs, Route, Selection, Target, is_link_local};
use rankwire_proto::error::Phase;
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::lookup::resolve_within;
use rankwire_socket::settings::{Setting, Sources};
use rankwire_socket::{SocketSettings, os_error};

/// NCCL's `MAX_IFS`.
const MAX_NICS: usize = 16;
/// The root is only a hint, so a slow name server may not hold the job up for long.
const NAME_PATIENCE: Duration = Duration::from_secs(5);

/// The selector's choice, and the other NICs that NCCL may spread its channels over.
#[derive(Debug)]
pub(crate) struct Nics {
    /// Best first, and never empty.
    pub(crate) all: Vec<Candidate>,
    /// The user named them, so bytes belong on them whatever the routing table says.
    pub(crate) are_named: bool,
    /// An address for peers that cannot reach a NIC's own: the one that reaches the root.
    pub(crate) last_resort: IpAddr,
}

impl Nics {
    pub(crate) fn choose(settings: &SocketSettings, sources: &Sources) -> Result<Self> {
        let selector = settings.interfaces.clone().unwrap_or_default();
        let host = selector.read_host().map_err(|e| os_error("list this host's interfaces", e))?;
        let route = route_to_root(sources);
        let selection = selector.select(&host, &Needs { family: settings.family, route });
        let Some(best) = selection.selected.first().cloned() else {
            return Err(no_interface(sources, &selection));
        };
        let are_named = selector.names_interfaces();
        let source = route
            .and_then(|route| route.source)
            .filter(|&source| are_named && !selector.excludes_interfaces() && best.is_like(source));
        let mut all = selection.like_the_best(&host, are_named);
        all.truncate(MAX_NICS);
        Ok(Self { all, are_named, last_resort: source.unwrap_or(best.address) })
    }
}

/// The RDMA port that NCCL would use. To see one that NCCL cannot open costs a job only this plugin,
/// and to miss one would cost most of its bandwidth.
pub(crate) fn rdma_port() -> Option<String> {
    // NCCL has put its conf files into the environment, so this is just what it reads itself.
    rankwire_iface::nccl_rdma_port(|name| std::env::var(name).unwrap_or_default())
}

fn route_to_root(sources: &Sources) -> Option<Route> {
    let root: Target = match sources.setting(Setting::Root) {
        Some(root) => root.value().parse().ok()?,
        None => {
            let by_launchers = ["MASTER_ADDR", "SLURM_STEP_NODELIST"];
            let root = by_launchers.iter().find_map(|name| sources.environment(name))?;
            Target::parse_host(root.value()).ok()?
        }
    };
    // Every link has a route to fe80::/64, so the kernel's choice among them means nothing.
    let ips = resolve_within(&root, NAME_PATIENCE).ok()?;
    let mut ips = ips.into_iter().filter(|&ip| ip.is_ipv4() || !is_link_local(ip));
    ips.find_map(|ip| rankwire_iface::route(ip).ok())
}

fn no_interface(sources: &Sources, selection: &Selection) -> Error {
    let summary = match sources.setting(Setting::Interfaces) {
        Some(given) => format!("{given} selects no usable interface"),
        None => "this host has no usable interface".to_owned(),
    };
    let mut skipped: Vec<_> = selection.skipped.iter().collect();
    skipped.sort_by_key(|nic| !nic.reason.is_fault());
    let mut error = Error::new(Cause::NoInterface, summary)
        .with_phase(Phase::Setup)
        .with_advice("`rankwire ifaces` shows what this host has");
    let notes = skipped.iter().take(MAX_NICS).map(|nic| format!("{} {}", nic.name, nic.reason));
    error.evidence.notes = notes.collect();
    error
}
