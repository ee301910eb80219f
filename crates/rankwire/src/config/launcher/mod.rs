//! What torchrun, mpirun and srun tell the processes that they start.

mod ancestors;
mod claim;

use std::fmt;

use rankwire_proto::{Cause, Error, Result, error::Phase};

use self::claim::Claim;
use super::{Given, Settings};

pub(crate) const STEP_NODES: &str = "SLURM_STEP_NODELIST";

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
    /// In the order that they usually nest, innermost first.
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

    /// The same for a variable that is exported already. Its value stays off the command line,
    /// where `ps` would show it.
    pub(super) fn how_to_pass_secret(self, name: &str) -> Option<String> {
        (self == Self::OpenMpi).then(|| format!("add -x {name} to mpirun"))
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
}

impl Settings {
    /// What the launcher that started this process says, if one did. It fails if two launchers'
    /// variables disagree, and nothing shows which have leaked in.
    pub fn launcher(&self) -> Result<Option<Launch>> {
        let mut real: Option<Claim> = None;
        for launcher in Launcher::ALL {
            real = match (real, Claim::read(launcher, self)) {
                (None, claim) => claim?,
                (Some(real), Ok(Some(other))) => Some(real.choose_real(other, !self.is_isolated)?),
                // A pair that makes no sense cannot be the real one.
                (Some(real), _) => Some(real),
            };
        }
        let Some(real) = real else { return Ok(None) };
        let Claim { launcher, rank, nranks, .. } = real;
        Ok(Some(Launch { launcher, rank, nranks, one_host: self.is_on_one_host(&real)? }))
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

    /// What tells a job of `nranks` from its user's others. It is public, and the same on every rank:
    /// a launch with fewer ranks is only a part of the job, as with one srun for each node.
    pub(super) fn job_identity(&self, launch: Option<Launch>, nranks: u32) -> String {
        let launchers = launch.map(|launch| launch.launcher).into_iter().chain(Launcher::ALL);
        let mut whole_launches = launchers
            .filter(|&launcher| self.claim(launcher).is_some_and(|claim| claim.nranks >= nranks));
        let identity = whole_launches.find_map(|launcher| self.launch_identity(launcher));
        identity.or_else(|| self.slurm_job()).unwrap_or_default()
    }

    /// Open MPI 4's random key, if one mpirun has started all `nranks`, or their torchrun agents.
    /// It reaches them in the environment, and is on no command line.
    pub(super) fn open_mpi_key(&self, launch: Option<Launch>, nranks: u32) -> Option<&Given> {
        let size = self.claim(Launcher::OpenMpi)?.nranks;
        let has_agents = size > 1 && launch.is_some_and(|it| it.launcher == Launcher::Torch);
        if size < nranks && !has_agents {
            return None;
        }
        self.sources.environment("OMPI_MCA_orte_precondition_transports")
    }

    /// The nodes of the Slurm step, if it has `nranks` tasks. It has not when mpirun has used srun to
    /// start its daemons, and it has when srun has set PMI's variables or a script `RANK`.
    pub(super) fn step_nodes(&self, nranks: u32) -> Option<&Given> {
        self.claim(Launcher::Slurm).filter(|step| step.nranks == nranks)?;
        self.sources.environment(STEP_NODES)
    }

    /// The numbers of this task's node in the step and of this task on its node, if the step's tasks
    /// are the ranks of `launch`.
    pub(super) fn place_in_step(&self, launch: Launch) -> Option<(u32, u32)> {
        let step = self.claim(Launcher::Slurm)?;
        let number = |name| parse_count(self.sources.environment(name)?).ok();
        if (step.rank, step.nranks) != (launch.rank, launch.nranks) {
            return None;
        }
        number("SLURM_NODEID").zip(number("SLURM_LOCALID"))
    }

    fn claim(&self, launcher: Launcher) -> Option<Claim<'_>> {
        Claim::read(launcher, self).ok().flatten()
    }

    /// Also asks the launchers that agree with `real`, because a script that copies a launcher's rank
    /// to `RANK` seldom copies its count of local ranks.
    fn is_on_one_host(&self, real: &Claim) -> Result<Option<bool>> {
        let claims = Launcher::ALL.into_iter().filter_map(|launcher| self.claim(launcher));
        let local_size = std::iter::once(*real)
            .chain(claims.filter(|claim| claim.agrees_with(real)))
            .find_map(|claim| self.sources.environment(claim.launcher.variables().2?));
        Ok(match local_size {
            Some(local_size) => Some(parse_count(local_size)? >= real.nranks),
            None => self.step_nodes(real.nranks).map(|nodes| !nodes.value().contains([',', '['])),
        })
    }

    fn launch_identity(&self, launcher: Launcher) -> Option<String> {
        match launcher {
            // An id of `none` will do: the agents hold MASTER_PORT, which tells their job from others,
            // and they may come from several Slurm jobs. TORCHELASTIC_RESTART_COUNT differs between
            // nodes, so it stays out.
            Launcher::Torch => {
                Some(format!("torchrun {}", self.launcher_value("TORCHELASTIC_RUN_ID")?))
            }
            Launcher::OpenMpi => Some(format!("mpirun {}", self.launcher_value("PMIX_NAMESPACE")?)),
            Launcher::Hydra if self.is_isolated => None,
            Launcher::Hydra => Some(format!("mpiexec {}", ancestors::hydra_control_port()?)),
            Launcher::Slurm => Some(format!(
                "{} step {}",
                self.slurm_job()?,
                self.launcher_value("SLURM_STEP_ID")?
            )),
        }
    }

    /// The Slurm job's identity, for a step's tasks only: a batch script may start ranks by ssh.
    fn slurm_job(&self) -> Option<String> {
        self.claim(Launcher::Slurm)?;
        let restarts = self.launcher_value("SLURM_RESTART_COUNT").unwrap_or("0");
        Some(format!("Slurm job {} restart {restarts}", self.launcher_value("SLURM_JOB_ID")?))
    }

    fn launcher_value(&self, name: &str) -> Option<&str> {
        self.sources.environment(name).map(Given::value)
    }
}

fn parse_count(given: &Given) -> Result<u32> {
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
