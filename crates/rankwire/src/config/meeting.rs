//! Where the ranks of a job that has no unique id meet, and under which key.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use rankwire_iface::{Family, Host, Node, Target, is_link_local, route};
use rankwire_proto::{Cause, Error, JobKey, Result, error::Phase};

use super::addresses::resolve_within;
use super::launcher::{STEP_NODES, step_nodes};
use super::{Given, Launcher, Setting, Settings};

/// Below Kubernetes' NodePorts and the kernel's ephemeral ports.
const DERIVED_PORTS: RangeInclusive<u16> = 20000..=29999;
/// How many of them the root may take, and so how many a dialler tries.
const DERIVED_COUNT: usize = 4;
/// A job with no key waits this long to learn whether its root's name is another host's.
const NAME_PATIENCE: Duration = Duration::from_millis(500);

/// Where and under which key a job meets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Meeting {
    /// The key of this join: the job's, made particular to the join's name.
    pub key: JobKey,
    /// Where rank 0 listens. `None` if the ranks meet on this host alone, over Unix sockets.
    pub root: Option<RootAddress>,
    /// Tells this join from others that have the same key and ranks on this host. It belongs in the
    /// name of the host's Unix socket.
    pub label: String,
    /// Whether there is no secret, so that only this user's processes may be admitted.
    pub keyless: bool,
    /// What to tell the user if ranks are missing, when they may be on hosts that cannot join.
    pub advice: Option<String>,
}

/// The address of a root that is rank 0's to start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RootAddress {
    /// The host, and the port if one was written.
    pub target: Target,
    /// The written port alone, or a few of which the root takes the first that is free.
    pub ports: Vec<u16>,
    /// The setting that it came from.
    pub given: Given,
    /// The only family that a name may resolve to.
    pub family: Option<Family>,
}

impl Settings {
    /// `RANKWIRE_ROOT` or `NCCL_COMM_ID`. With one set, a unique id stands for that address and
    /// starts no root.
    pub fn written_root(&self) -> Option<&Target> {
        self.values.root.as_ref()
    }

    /// `RANKWIRE_JOB_KEY` alone, for two ends that may be started apart and so share no job identity.
    pub fn given_key(&self) -> Option<JobKey> {
        self.given(Setting::JobKey).map(|given| JobKey::from_text(given.value()))
    }

    /// `RANKWIRE_JOB_KEY`, or else the launcher's job identity.
    pub fn job_key(&self) -> Option<JobKey> {
        self.given_key().or_else(|| self.job_identity())
    }

    /// Where a job of `nranks` meets. It fails if the job is known to span hosts and lacks a root or
    /// a key, with the flag that its launcher needs.
    pub fn meeting(&self, nranks: u32) -> Result<Meeting> {
        self.meeting_for("join", nranks)
    }

    /// Where a store that has no group is served. Its clients need not be any launcher's ranks.
    pub(crate) fn store_meeting(&self) -> Result<Meeting> {
        self.meeting_for("store", 0)
    }

    /// Each `purpose` has its own key, and so its own derived ports and Unix names.
    fn meeting_for(&self, purpose: &str, nranks: u32) -> Result<Meeting> {
        // A broken launcher variable matters only to callers that take their rank from it.
        let launch = self.launcher().ok().flatten();
        let launcher = launch.map(|launch| launch.launcher);
        let whole_job = launch.filter(|launch| launch.nranks == nranks);
        let is_one_host = self.one_host || nranks == 1;
        let one_host = is_one_host.then_some(true).or(whole_job.and_then(|launch| launch.one_host));

        let root = match (&self.values.root, self.given(Setting::Root)) {
            (Some(target), Some(given)) => Some((target.clone(), given)),
            // The launcher's name for this host need not resolve, and is not needed.
            _ if one_host == Some(true) => None,
            _ => self.launchers_root(nranks)?,
        };
        let job_key = self.job_key();
        let keyless = job_key.is_none();
        let is_elsewhere = |(target, _): &(Target, _)| is_another_host(target);
        let spans_hosts =
            || one_host.map_or_else(|| root.as_ref().is_some_and(is_elsewhere), |one| !one);
        let advice = (keyless || root.is_none()).then(|| fix(launcher, root.is_none(), keyless));
        if let Some(advice) = advice.as_ref().filter(|_| spans_hosts()) {
            return Err(
                refusal(root.as_ref().map(|(_, given)| *given), keyless).with_advice(advice)
            );
        }

        // Two jobs of one Slurm step, or with no key at all, differ in their store's port.
        let store_port = self.sources.environment("MASTER_PORT").map_or("", Given::value);
        let port = root.as_ref().and_then(|(target, _)| target.port).map(|port| port.to_string());
        let port = port.as_deref().unwrap_or(store_port);
        let label = match root.as_ref().filter(|_| !keyless).map(|(target, _)| &target.node) {
            Some(Node::Ip { ip, .. }) => format!("{ip} {port}"),
            Some(Node::Name(name)) => format!("{name} {port}"),
            None => port.to_owned(),
        };
        // One key in nccl.conf may serve all of a user's jobs. Where one launch is known to hold
        // every rank, it keeps them apart.
        let launch_tag = match &root {
            Some((_, given)) if given.name() == STEP_NODES => self.launch_tag(None),
            None if one_host == Some(true) && !is_one_host => self.launch_tag(launcher),
            _ => 0,
        };
        let user = || JobKey::from_identity(&format!("user {}", nix::unistd::geteuid()));
        let key = job_key
            .unwrap_or_else(user)
            .derive(format!("{purpose} {launch_tag} {}", self.name).as_bytes());
        let root = root.filter(|_| !keyless).map(|(target, given)| {
            let range = self.port_range().unwrap_or(DERIVED_PORTS);
            let ports =
                target.port.map_or_else(|| derive_ports(&key, store_port, range), |p| vec![p]);
            RootAddress { target, ports, given: given.clone(), family: self.family() }
        });
        let advice = advice.filter(|_| one_host.is_none()).map(|fix| {
            format!("only ranks on this host could join; for a job across hosts, {fix}")
        });
        Ok(Meeting { key, root, label, keyless, advice })
    }

    fn launchers_root(&self, nranks: u32) -> Result<Option<(Target, &Given)>> {
        let given = self.sources.environment("MASTER_ADDR").or(step_nodes(&self.sources, nranks));
        let Some(given) = given else { return Ok(None) };
        let target = Target::parse_host(given.value()).map_err(|why| given.refuse(why))?;
        Ok(Some((target, given)))
    }
}

impl RootAddress {
    /// The address, if it is a literal that this host holds in one place.
    pub(super) fn own_ip(&self) -> Option<IpAddr> {
        self.target.ip().filter(|&ip| !ip.is_unspecified() && holders(ip) == 1)
    }
}

/// A Unix name that only holders of `key` can work out.
pub(crate) fn unix_name(key: &JobKey, label: &str) -> Vec<u8> {
    format!("rankwire/{:032x}", u128::from_le_bytes(key.tag(label.as_bytes()))).into()
}

/// How often this host has `ip`. Only an fe80:: address can count twice, once for each link.
fn holders(ip: IpAddr) -> usize {
    if ip.is_ipv6() && is_link_local(ip) {
        let interfaces = Host::read().map(|host| host.interfaces).unwrap_or_default();
        return interfaces.iter().flat_map(|i| &i.addresses).filter(|a| a.ip == ip).count();
    }
    usize::from(ip.is_loopback() || ip.is_unspecified() || route(ip).is_ok_and(|route| route.local))
}

fn is_another_host(target: &Target) -> bool {
    resolve_within(target, NAME_PATIENCE)
        .is_ok_and(|ips| ips.into_iter().all(|ip| holders(ip) == 0))
}

/// Distinct ports that every rank works out alike, and that are never the store's own.
fn derive_ports(key: &JobKey, store_port: &str, range: RangeInclusive<u16>) -> Vec<u16> {
    let tag = u128::from_le_bytes(key.tag(format!("root port {store_port}").as_bytes()));
    let (first, len) = ((tag % range.len() as u128) as usize, range.len());
    // Ranks' own listeners keep off these ports, so a small range cannot spare many.
    let count = (len / 4).clamp(1, DERIVED_COUNT);
    let ports = range.cycle().skip(first).take(len);
    ports.filter(|&port| len == 1 || store_port.parse() != Ok(port)).take(count).collect()
}

fn refusal(root: Option<&Given>, keyless: bool) -> Error {
    let lacks = match (root, keyless) {
        (None, true) => "no root address and no job key",
        (None, false) => "no root address",
        (Some(_), _) => "no job key",
    };
    let error = Error::new(Cause::BadSetting, format!("this job spans hosts, and has {lacks}"))
        .with_phase(Phase::Setup);
    match root {
        Some(root) => error.with_note(format!("the root is {root}")).with_note(
            "neither RANKWIRE_JOB_KEY nor a launcher's job id is set, so anyone could join",
        ),
        None => error.with_note("none of RANKWIRE_ROOT, NCCL_COMM_ID and MASTER_ADDR is set"),
    }
}

/// The flags that give every rank what the job lacks.
fn fix(launcher: Option<Launcher>, needs_root: bool, needs_key: bool) -> String {
    const RANDOM: &str = "$(openssl rand -hex 16)";
    let root = needs_root.then(|| {
        let pass = launcher.unwrap_or(Launcher::Torch).how_to_pass("RANKWIRE_ROOT", "HOST");
        format!("{pass}, where HOST is rank 0's")
    });
    let key = needs_key.then(|| match launcher {
        Some(Launcher::Torch) => format!(
            "add --rdzv-id=NAME to torchrun, or export RANKWIRE_JOB_KEY, the same on every host \
             (make one with {RANDOM})"
        ),
        Some(launcher) => launcher.how_to_pass("RANKWIRE_JOB_KEY", RANDOM),
        None => format!("export RANKWIRE_JOB_KEY, the same on every host (make one with {RANDOM})"),
    });
    root.into_iter().chain(key).collect::<Vec<_>>().join(", and ")
}
