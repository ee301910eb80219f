//! What torchrun, mpirun and srun tell the processes that they start.

use std::fmt;

use rankwire_proto::{Cause, Error, JobKey, Result, error::Phase};

use super::Sources;
use super::{Given, Settings};

pub(super) const STEP_NODES: &str = "SLURM_STEP_NODELIST";
/// How many wrapper scripts may stand between a launcher and a rank.
const MOST_ANCESTORS: usize = 8;

/// A program that starts the ranks of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// torchrun, or anything else that sets `RANK` and `WORLD_SIZE`, such as Kubeflow.
    Torch,
    /// Open MPI's mpirun.
    OpenMpi,
    /// MPICH's mpiexec, or another that speaks PMI.
    Hydra,
    /// Slurm's srun.
    Slurm,
}

/// This process's place in a job, according to its launcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// Who says so.
    pub launcher: Launcher,
    /// This process's rank.
    pub rank: u32,
    /// How many ranks the job has.
    pub nranks: u32,
    /// Whether they are all on this host, if the launcher tells.
    pub one_host: Option<bool>,
}

impl Launcher {
    /// Innermost first, since an outer launcher's variables leak into an inner one's processes.
    const ALL: [Self; 4] = [Self::Torch, Self::OpenMpi, Self::Hydra, Self::Slurm];

    /// What to add to this launcher's command so that every rank gets the variable `name`.
    pub fn how_to_pass(self, name: &str, value: &str) -> String {
        match self {
            Self::Torch => format!("export {name}={value} on every host"),
            Self::OpenMpi => format!("add -x {name}={value} to mpirun"),
            Self::Hydra => format!("add -genv {name} {value} to mpiexec"),
            Self::Slurm => format!("add --export=ALL,{name}={value} to srun"),
        }
    }

    /// The variables for the rank, the size, and the ranks on this host.
    fn variables(self) -> (&'static str, &'static str, Option<&'static str>) {
        match self {
            Self::Torch => ("RANK", "WORLD_SIZE", Some("LOCAL_WORLD_SIZE")),
            Self::OpenMpi => {
                ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", Some("OMPI_COMM_WORLD_LOCAL_SIZE"))
            }
            Self::Hydra => ("PMI_RANK", "PMI_SIZE", Some("MPI_LOCALNRANKS")),
            // A batch script has SLURM_PROCID and no step, and is not a rank.
            Self::Slurm => ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", None),
        }
    }

    fn launch(self, sources: &Sources) -> Option<Result<Launch>> {
        let (rank, size, local_size) = self.variables();
        let (rank, size) = (sources.environment(rank)?, sources.environment(size)?);
        let local_size = local_size.and_then(|name| sources.environment(name));
        let parse = || {
            let (nranks, index) = (count(size)?, count(rank)?);
            if index >= nranks {
                return Err(rank.refuse(format_args!("it must be less than {size}")));
            }
            let by_size = local_size.map(count).transpose()?.map(|local| local >= nranks);
            let by_step =
                || step_nodes(sources, nranks).map(|nodes| !nodes.value().contains([',', '[']));
            Ok(Launch { launcher: self, rank: index, nranks, one_host: by_size.or_else(by_step) })
        };
        Some(parse())
    }

    fn identity(self, sources: &Sources) -> Option<JobKey> {
        let value = |name| sources.environment(name).map(Given::value);
        match self {
            // TORCHELASTIC_RESTART_COUNT differs between nodes, so it stays out.
            Self::Torch => {
                let id = value("TORCHELASTIC_RUN_ID").filter(|&id| id != "none")?;
                Some(JobKey::from_identity(&format!("torchrun {id}")))
            }
            Self::OpenMpi => {
                value(self.variables().0)?;
                let random = value("OMPI_MCA_orte_precondition_transports").map(JobKey::from_text);
                random.or_else(|| {
                    Some(JobKey::from_identity(&format!("pmix {}", value("PMIX_NAMESPACE")?)))
                })
            }
            Self::Hydra => None,
            Self::Slurm => {
                let (job, step) = (value("SLURM_JOB_ID")?, value("SLURM_STEP_ID")?);
                let restarts = value("SLURM_RESTART_COUNT").unwrap_or("0");
                Some(JobKey::from_identity(&format!("slurm {job}.{step}.{restarts}")))
            }
        }
    }
}

impl Settings {
    /// What the innermost launcher says, if one started this process.
    pub fn launcher(&self) -> Result<Option<Launch>> {
        Launcher::ALL.iter().find_map(|launcher| launcher.launch(&self.sources)).transpose()
    }

    /// As [`launcher`](Self::launcher), for a caller that has no rank of its own to fall back on.
    pub fn launch(&self) -> Result<Launch> {
        self.launcher()?.ok_or_else(|| {
            let mut error =
                Error::new(Cause::BadSetting, "no launcher has given this process a rank")
                    .with_phase(Phase::Setup)
                    .with_advice(
                        "start it with srun, mpirun or torchrun, or give a rank and a size",
                    );
            for (rank, size, _) in Launcher::ALL.map(Launcher::variables) {
                for (set, unset) in [(rank, size), (size, rank)] {
                    if self.sources.environment(set).is_some() {
                        error = error.with_note(format!("{set} is set, but {unset} is not"));
                    }
                }
            }
            error
        })
    }

    /// How this launcher gives every rank the first of the settings that `mismatch` is about.
    pub(crate) fn mismatch_advice(&self, mismatch: &Error) -> Option<String> {
        let (launcher, name) =
            (self.launcher().ok()??.launcher, mismatch.evidence.settings.first()?);
        Some(format!("set it for every rank: {}", launcher.how_to_pass(name, "VALUE")))
    }

    /// The key from the innermost launcher that has an identity for its job.
    pub(super) fn job_identity(&self) -> Option<JobKey> {
        Launcher::ALL.iter().find_map(|launcher| launcher.identity(&self.sources))
    }

    /// Tells this launch from others. `on_one_host` is its launcher, if it has no other host.
    pub(super) fn launch_tag(&self, on_one_host: Option<Launcher>) -> u128 {
        let by_identity = || self.job_identity().map(|key| u128::from_le_bytes(key.tag(b"launch")));
        let by_proxy = (on_one_host == Some(Launcher::Hydra)).then(hydra_proxy).flatten();
        by_proxy.map(u128::from).or_else(by_identity).unwrap_or(0)
    }
}

/// The nodes of the Slurm step, if its tasks are the ranks. They are not when mpirun has used srun
/// to start its daemons, and they are when srun has set PMI's variables or a script `RANK`.
pub(super) fn step_nodes(sources: &Sources, nranks: u32) -> Option<&Given> {
    let tasks = count(sources.environment("SLURM_STEP_NUM_TASKS")?).ok()?;
    sources.environment(STEP_NODES).filter(|_| tasks == nranks)
}

/// MPICH names its job in no variable, but a host's ranks all descend from one proxy process.
fn hydra_proxy() -> Option<u32> {
    let mut pid = std::os::unix::process::parent_id();
    for _ in 0..MOST_ANCESTORS {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        if field("Name:")? == "hydra_pmi_proxy" {
            return Some(pid);
        }
        pid = field("PPid:")?.parse().ok()?;
    }
    None
}

fn count(given: &Given) -> Result<u32> {
    given.value().parse().map_err(|_| given.refuse("it is not a whole number from 0 up"))
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Torch => "torchrun",
            Self::OpenMpi => "mpirun",
            Self::Hydra => "mpiexec",
            Self::Slurm => "srun",
        })
    }
}
