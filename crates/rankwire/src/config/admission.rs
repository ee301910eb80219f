//! What admits a process to a job that has no unique id.

use std::fmt;
use std::path::PathBuf;

use rankwire_proto::JobKey;

use super::{Given, Launch, Launcher, Setting, Settings};

/// Where a job's key comes from. It displays as a note for a message.
#[derive(Clone, Debug)]
pub(crate) enum Admission {
    /// `RANKWIRE_JOB_KEY`, which several users may share.
    Given(Given),
    /// The random key that Open MPI 4 gives each job.
    OpenMpi,
    /// The user's key file, together with the job's identity.
    KeyFile { path: PathBuf, identity: String },
    /// No secret: the kernel tells which user is at the other end of a Unix socket.
    SameUser,
}

impl Admission {
    /// The secret that the job has been given, if it has one.
    pub(super) fn given(
        settings: &Settings,
        launch: Option<Launch>,
        nranks: u32,
    ) -> Option<(Self, JobKey)> {
        let (admission, secret) = match settings.given(Setting::JobKey) {
            Some(given) => (Self::Given(given.clone()), given),
            None => (Self::OpenMpi, settings.open_mpi_key(launch, nranks)?),
        };
        Some((admission, JobKey::from_text(secret.value())))
    }

    /// Its key is no secret, and only keeps two users' Unix names apart.
    pub(super) fn same_user() -> (Self, JobKey) {
        (Self::SameUser, JobKey::from_identity(&format!("user {}", nix::unistd::geteuid())))
    }
}

impl fmt::Display for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(given) => write!(f, "this process's key is {given}"),
            Self::OpenMpi => f.write_str("this process's key is the one that mpirun gave its job"),
            Self::KeyFile { path, identity } => {
                write!(f, "this process's key is from {}", path.display())?;
                if identity.is_empty() { Ok(()) } else { write!(f, ", for {identity}") }
            }
            Self::SameUser => f.write_str("there is no key, so only this host was tried"),
        }
    }
}

/// How to give every rank `RANKWIRE_JOB_KEY`, with the key on no command line.
pub(super) fn how_to_set_key(launcher: Option<Launcher>) -> String {
    let pass = launcher.and_then(|launcher| launcher.how_to_pass_secret(Setting::JobKey.name()));
    format!(
        "export RANKWIRE_JOB_KEY, the same for every rank (make one with `openssl rand -hex 32`){}",
        pass.map(|pass| format!(", and {pass}")).unwrap_or_default()
    )
}
