//! Where the ranks of a job that has no unique id meet, and under which key.

use std::path::Path;

use rankwire_iface::{Node, Target};
use rankwire_proto::{Cause, Error, JobKey, Result, error::Phase};

use super::admission::{Admission, how_to_set_key};
use super::key_file::{self, Lookup};
use super::launcher::STEP_NODES;
use super::root_address::{DERIVED_PORTS, Starter, derive_ports, is_another_host, is_loopback};
use super::{Given, Launch, Launcher, RootAddress, Setting, Settings};

const JOIN: &str = "join";
const STORE: &str = "store";

/// Where and under which key a job meets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Meeting {
    /// The key of this join: the job's, made particular to the join's name.
    pub key: JobKey,
    /// Where the root listens. `None` if the ranks meet on this host alone, over Unix sockets.
    pub root: Option<RootAddress>,
    /// Tells this join from others that have the same key and ranks on this host. It belongs in the
    /// name of the host's Unix socket.
    pub label: String,
    /// Whether there is no secret, so that only this user's processes may be admitted.
    pub keyless: bool,
    /// What to tell the user if ranks are missing, when they may be on hosts that cannot join.
    pub advice: Option<String>,
    pub(crate) admission: Admission,
    /// What to tell the user if ranks' keys differ.
    pub(crate) key_advice: String,
    /// With no root, a Unix name that is the same for this job's ranks whatever their keys.
    pub(crate) public_name: Option<Vec<u8>>,
}

/// What is known of a job before its key is chosen. None of it is secret.
struct JobInfo<'a> {
    settings: &'a Settings,
    /// [`JOIN`] or [`STORE`]. Each has its own key, derived ports and Unix names.
    purpose: &'static str,
    launch: Option<Launch>,
    /// How many ranks the job has, or its launch if that has more.
    nranks: u32,
    /// Whether every process of the launch takes part, or may do so.
    is_whole_launch: bool,
    /// Whether all ranks are on this host, if that is known.
    one_host: Option<bool>,
    /// The root, and the setting that gave it.
    root: Option<(Target, &'a Given)>,
    /// The ports of PyTorch's store and of NCCL's root. They also tell two jobs at one host apart.
    foreign_ports: Vec<u16>,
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

    /// The port of PyTorch's own store, which our listeners keep off.
    pub(crate) fn master_port(&self) -> Option<u16> {
        self.sources.environment("MASTER_PORT")?.value().parse().ok()
    }

    /// Where a job of `nranks` meets. If it may span hosts and has been given no key, this reads the
    /// user's key file, or makes it. It fails if the job is known to span hosts and lacks a root or a
    /// key, with the flag that its launcher needs.
    pub fn meeting(&self, nranks: u32) -> Result<Meeting> {
        let mut job = JobInfo::new(self, JOIN, nranks);
        job.one_host = match job.launch {
            _ if self.one_host || nranks == 1 => Some(true),
            Some(launch) if job.is_whole_launch => launch.one_host,
            _ => None,
        };
        // The launcher's name for this host need not resolve, and is not needed.
        if job.root.is_none() && job.one_host != Some(true) {
            job.root = self.launchers_root(self.step_nodes(nranks))?;
        }
        job.meeting()
    }

    /// Where a store that has no group is served. Its clients need not be any launcher's ranks.
    pub(crate) fn store_meeting(&self) -> Result<Meeting> {
        self.store_job()?.meeting()
    }

    /// Where a client that has no key and calls the root `localhost` looks for that store.
    pub(crate) fn local_store_meeting(&self) -> Result<Meeting> {
        JobInfo { one_host: Some(true), ..self.store_job()? }.meeting()
    }

    fn store_job(&self) -> Result<JobInfo<'_>> {
        let mut job = JobInfo::new(self, STORE, 0);
        match &mut job.root {
            // A store stays at its port, which NCCL would then find taken.
            Some((target, given)) if given.name() == "NCCL_COMM_ID" => {
                job.foreign_ports.extend(target.port.take());
            }
            Some(_) => {}
            None if self.one_host => {}
            None => {
                let spread = job.launch.filter(|launch| launch.one_host == Some(false));
                let step = spread.and_then(|launch| self.step_nodes(launch.nranks));
                job.root = self.launchers_root(step)?;
            }
        }
        job.one_host = self.one_host.then_some(true);
        Ok(job)
    }

    /// The root that `MASTER_ADDR` gives, or else the first node of the Slurm `step`.
    fn launchers_root<'a>(
        &'a self,
        step: Option<&'a Given>,
    ) -> Result<Option<(Target, &'a Given)>> {
        let parse = |given: &'a Given| {
            let target = Target::parse_host(given.value()).map_err(|why| given.refuse(why))?;
            Ok::<_, Error>((target, given))
        };
        match (self.sources.environment("MASTER_ADDR").map(parse).transpose()?, step) {
            // A container's default must not hide the nodes that srun names.
            (Some((master, _)), Some(step)) if is_loopback(&master) => parse(step).map(Some),
            (None, Some(step)) => parse(step).map(Some),
            (master, _) => Ok(master),
        }
    }
}

impl Meeting {
    /// Adds where this process's key is from, and how to give every process the same.
    pub(crate) fn explain_key(&self, error: Error) -> Error {
        error.with_note(self.admission.to_string()).with_advice(&self.key_advice)
    }
}

impl<'a> JobInfo<'a> {
    fn new(settings: &'a Settings, purpose: &'static str, nranks: u32) -> Self {
        // A broken launcher variable matters only to callers that take their rank from it.
        let launch = settings.launcher().ok().flatten();
        Self {
            settings,
            purpose,
            launch,
            nranks: nranks.max(launch.map_or(0, |launch| launch.nranks)),
            is_whole_launch: purpose == STORE || launch.is_some_and(|it| it.nranks == nranks),
            one_host: None,
            root: settings.values.root.clone().zip(settings.given(Setting::Root)),
            foreign_ports: Vec::from_iter(settings.master_port()),
        }
    }

    fn meeting(&self) -> Result<Meeting> {
        if self.root.is_none() && self.one_host == Some(false) {
            let summary = "this job spans hosts, and has no root address";
            return Err(Error::new(Cause::BadSetting, summary)
                .with_phase(Phase::Setup)
                .with_note("none of RANKWIRE_ROOT, NCCL_COMM_ID and MASTER_ADDR is set")
                .with_advice(self.how_to_set_root()));
        }
        let identity = match &self.root {
            // A store's own port tells it from others, so its clients may come from any launch.
            Some((Target { port: Some(_), .. }, _)) if self.purpose == STORE => String::new(),
            _ => self.settings.job_identity(self.launch, self.min_launch_size()),
        };
        let (admission, secret, no_key_file) = self.admission(&identity)?;
        let keyless = matches!(admission, Admission::SameUser);

        let scope = match admission {
            // Ranks that are given a key may come from several launches, unless one is known to hold
            // them all. Then its identity keeps apart two jobs that have one key from nccl.conf.
            Admission::Given(_) if !self.is_placed_by_launcher() => "",
            _ => &identity,
        };
        let mut key = secret.derive(self.context(scope).as_bytes());
        if let Some((Target { port: None, .. }, _)) = self.root {
            // Two jobs that differ only in MASTER_PORT may still derive one port.
            key = key.derive(self.port_label().as_bytes());
        }
        let root = if keyless { None } else { self.root_address(&identity, &key) };
        let label = match root.as_ref().map(|root| &root.target.node) {
            Some(Node::Ip { ip, .. }) => format!("{ip} {}", self.port_label()),
            Some(Node::Name(name)) => format!("{name} {}", self.port_label()),
            None => self.port_label(),
        };
        let public_name = (root.is_none() && !self.settings.one_host).then(|| {
            let public = format!("{} {label}", self.context(&identity));
            unix_name(&Admission::same_user().1, &public)
        });
        let advice = if root.is_none() { self.advice_for_other_hosts(no_key_file) } else { None };
        let key_advice = self.key_advice(&admission);
        Ok(Meeting { key, root, label, keyless, advice, admission, key_advice, public_name })
    }

    /// What admits a process, its secret, and why there is no key file if one was wanted.
    fn admission(&self, identity: &str) -> Result<(Admission, JobKey, Option<String>)> {
        let given = Admission::given(self.settings, self.launch, self.min_launch_size());
        if let Some((admission, secret)) = given {
            return Ok((admission, secret, None));
        }
        let mut no_key_file = None;
        if let Some((target, given)) = self.root_for_other_hosts() {
            let home = self.settings.sources.environment("HOME");
            match key_file::read_or_create(home.map(|home| Path::new(home.value())))? {
                Lookup::Found { key, path } => {
                    return Ok((Admission::KeyFile { path, identity: identity.into() }, key, None));
                }
                Lookup::Unavailable(why)
                    if self.one_host == Some(false) || is_another_host(target) =>
                {
                    let summary = "this job spans hosts, and has no job key";
                    return Err(Error::new(Cause::BadSetting, summary)
                        .with_phase(Phase::Setup)
                        .with_note(format!("the root is {given}"))
                        .with_note(why)
                        .with_advice(how_to_set_key(self.launcher())));
                }
                Lookup::Unavailable(why) => no_key_file = Some(why),
            }
        }
        let (admission, public) = Admission::same_user();
        Ok((admission, public, no_key_file))
    }

    /// How many ranks a launch must have to stand for the whole job. With no root, the launch is all
    /// that tells the job's processes from another's.
    fn min_launch_size(&self) -> u32 {
        if self.root.is_some() { self.nranks.max(2) } else { 0 }
    }

    /// The root, unless no other host is expected to dial it.
    fn root_for_other_hosts(&self) -> Option<&(Target, &'a Given)> {
        let root @ (target, given) = self.root.as_ref()?;
        let launch_is_local = self.launch.is_some_and(|launch| launch.one_host == Some(true));
        let is_expected = match self.one_host {
            Some(true) => false,
            // The root listens everywhere for a name, and other hosts may have a better one.
            Some(false) => !is_loopback(target) || target.ip().is_none(),
            None if self.purpose == STORE && launch_is_local => {
                given.name() != "MASTER_ADDR" && !is_loopback(target)
            }
            None => !is_loopback(target),
        };
        is_expected.then_some(root)
    }

    /// Whether the launcher has decided where the job meets, and so holds all of its ranks.
    fn is_placed_by_launcher(&self) -> bool {
        match &self.root {
            Some((_, given)) => given.name() == STEP_NODES,
            None => self.one_host == Some(true) && !self.settings.one_host,
        }
    }

    fn root_address(&self, identity: &str, key: &JobKey) -> Option<RootAddress> {
        let (target, given) = self.root.clone()?;
        let ports = match target.port {
            Some(port) => vec![port],
            None => {
                let scope = if self.is_placed_by_launcher() { identity } else { "" };
                let public = JobKey::from_identity(&self.context(scope));
                let range = self.settings.port_range().unwrap_or(DERIVED_PORTS);
                derive_ports(&public, key, &self.foreign_ports, range)
            }
        };
        let starter = self.first_task_at(&target).unwrap_or(Starter::RankZero);
        let (given, family) = (given.clone(), self.settings.family());
        Some(RootAddress { target, ports, given, family, starter })
    }

    /// Has the first task of a Slurm step's first node start the root, if `root` names that node.
    /// Slurm need not put rank 0 there, and scripts also take that node for `MASTER_ADDR`.
    fn first_task_at(&self, root: &Target) -> Option<Starter> {
        if self.settings.written_root().is_some() || !self.is_whole_launch {
            return None;
        }
        let first_node = Target::parse_host(self.settings.step_nodes(self.nranks)?.value()).ok()?;
        let launch = self.launch?;
        let (node, task) = self.settings.place_in_step(launch)?;
        (first_node.node == root.node).then_some(Starter::FirstTask {
            node,
            task,
            rank: launch.rank,
        })
    }

    /// What to do if the job is to span hosts after all, though it has met on this one alone.
    fn advice_for_other_hosts(&self, no_key_file: Option<String>) -> Option<String> {
        let fix = match (&self.root, no_key_file) {
            _ if self.one_host == Some(true) => return None,
            (None, _) => self.how_to_set_root(),
            (Some(_), Some(why)) => format!("{} ({why})", how_to_set_key(self.launcher())),
            (Some((_, given)), None) => {
                format!("give the real address of rank 0's host, since {given} means this host")
            }
        };
        Some(format!("only ranks on this host could join; for a job across hosts, {fix}"))
    }

    fn key_advice(&self, admission: &Admission) -> String {
        let set_key = how_to_set_key(self.launcher());
        match admission {
            Admission::KeyFile { path, .. } => format!(
                "if the hosts share no home, copy {} from one host to all the others; or {set_key}",
                path.display()
            ),
            _ => format!("give each job its own root port or name, and {set_key}"),
        }
    }

    fn how_to_set_root(&self) -> String {
        let launcher = self.launcher().unwrap_or(Launcher::Torch);
        format!("{}, where HOST is rank 0's", launcher.how_to_pass("RANKWIRE_ROOT", "HOST"))
    }

    fn launcher(&self) -> Option<Launcher> {
        self.launch.map(|launch| launch.launcher)
    }

    /// The text from which this join's key, ports and Unix names are derived.
    fn context(&self, identity: &str) -> String {
        format!("{} {identity:?} {}", self.purpose, self.settings.name)
    }

    fn port_label(&self) -> String {
        match self.root.as_ref().and_then(|(target, _)| target.port) {
            Some(port) => format!("{:?}", [port]),
            None => format!("{:?}", self.foreign_ports),
        }
    }
}

/// A Unix name that only holders of `key` can work out.
pub(crate) fn unix_name(key: &JobKey, label: &str) -> Vec<u8> {
    format!("rankwire/{:032x}", u128::from_le_bytes(key.tag(label.as_bytes()))).into()
}
