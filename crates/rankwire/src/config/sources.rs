//! Where values come from, and which source wins.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rankwire_iface::unquote;
use rankwire_proto::{Cause, Error, Result, error::Phase, printable};

use super::names::{self, Likeness};
use super::{Config, Setting, conf_file};

const SYSTEM_FILE: &str = "/etc/nccl.conf";
/// The variables that are worth keeping from an environment that may hold hundreds.
const PREFIXES: &[&str] = &[
    names::OUR_PREFIX,
    "NCCL_",
    "GLOO_",
    "MASTER_",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_orte_precondition_transports",
    "PMIX_NAMESPACE",
    "PMI_",
    "MPI_LOCALNRANKS",
    "SLURM_",
    "HOME",
];
/// A message quotes this many characters of a value.
const SHOWN: usize = 200;

pub(super) type Variables = Vec<(String, String)>;

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A [`Config`] method.
    Code,
    /// A command's flag.
    CommandLine,
    /// An environment variable.
    Environment,
    /// A line of an `nccl.conf`.
    File {
        /// The file.
        path: PathBuf,
        /// The line, from 1.
        line: usize,
    },
}

/// A value as it was given. It displays as `NAME="value" (from the environment)`, and never shows a
/// key.
#[derive(Clone, PartialEq, Eq)]
pub struct Given {
    name: String,
    value: String,
    source: Source,
    secret: bool,
}

/// Every source as it was at one moment, strongest first.
#[derive(Clone)]
pub(super) struct Sources {
    code: BTreeMap<Setting, Given>,
    environment: Vec<Given>,
    files: Vec<Vec<Given>>,
    /// Why `$NCCL_CONF_FILE`, or a file that does exist, could not be read.
    unread: Vec<String>,
}

impl Given {
    pub(super) fn new(name: &str, value: &str, source: Source) -> Self {
        let secret = ["KEY", "SECRET", "TOKEN", "PASSW", "PSK"].iter().any(|w| name.contains(w));
        Self { name: name.to_owned(), value: unquote(value).to_owned(), source, secret }
    }

    pub(super) fn secret_if(self, secret: bool) -> Self {
        Self { secret: self.secret || secret, ..self }
    }

    /// The variable or flag.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text, less the spaces and quotes around it.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Where it came from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Whether it is, or by its name may be, a key that must not be shown or sent.
    pub fn is_secret(&self) -> bool {
        self.secret
    }

    /// The `bad-setting` error that quotes this value and says `why` it will not do.
    pub fn refuse(&self, why: impl fmt::Display) -> Error {
        Error::new(Cause::BadSetting, format!("{self} cannot be used: {why}"))
            .with_phase(Phase::Setup)
    }
}

impl Sources {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let is_wanted = |name: &str| {
            PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || config.agreed.contains_key(name)
        };
        let given = |name: &str, value: &str| Given::new(name, value, Source::Environment);
        let environment = match &config.environment {
            Some(variables) => variables.iter().map(|(name, value)| given(name, value)).collect(),
            None => (std::env::vars_os())
                .filter_map(|(name, value)| {
                    let name = name.to_str().filter(|name| is_wanted(name))?;
                    Some(given(name, &value.to_string_lossy()))
                })
                .collect(),
        };
        let mut sources =
            Self { code: config.given.clone(), environment, files: Vec::new(), unread: Vec::new() };

        let path = |name| sources.environment(name).map(|given| PathBuf::from(given.value()));
        match (path("NCCL_CONF_FILE"), path("HOME")) {
            (Some(named), _) => sources.read_file(&named, true)?,
            (None, Some(home)) => sources.read_file(&home.join(".nccl.conf"), false)?,
            (None, None) => {}
        }
        if config.environment.is_none() {
            sources.read_file(Path::new(SYSTEM_FILE), false)?;
        }
        Ok(sources)
    }

    fn read_file(&mut self, path: &Path, named: bool) -> Result<()> {
        match conf_file::read(path) {
            Ok(bytes) => self.files.push(conf_file::parse(&bytes, path)?),
            Err(error) if !named && error.kind() == std::io::ErrorKind::NotFound => {}
            // NCCL carries on without the file, and a job that runs there must run here.
            Err(error) => self.unread.push(format!("{} was not read: {error}", path.display())),
        }
        Ok(())
    }

    /// Refuses a misspelt name, and warns of whatever else was meant to count and does not.
    pub(super) fn check(&self) -> Result<()> {
        for given in self.layers().flatten().filter(|given| names::is_unknown(&given.name)) {
            let error = names::unknown(&given.name, &given.source);
            // Scripts and Kubernetes put names of their own in the environment, with our prefix.
            match (names::nearest(&given.name).0, &given.source) {
                (Likeness::Related, Source::Environment) => tracing::warn!("{error}"),
                (Likeness::Unrelated, Source::Environment) => {}
                _ => return Err(error),
            }
        }
        self.unread.iter().for_each(|why| tracing::warn!("{}", printable(why)));
        Ok(())
    }

    pub(super) fn setting(&self, setting: Setting) -> Option<&Given> {
        let in_layer = |layer| setting.names().iter().find_map(|name| find(layer, name));
        self.code.get(&setting).or_else(|| self.layers().find_map(in_layer))
    }

    pub(super) fn variable(&self, name: &str) -> Option<&Given> {
        self.layers().find_map(|layer| find(layer, name))
    }

    /// The value that wins, for each variable that is set.
    pub(super) fn variables(&self) -> impl Iterator<Item = &Given> {
        let mut winners = BTreeMap::new();
        for given in self.layers().flatten().filter(|given| !given.value.is_empty()) {
            winners.entry(given.name()).or_insert(given);
        }
        winners.into_values()
    }

    /// Launchers speak through the environment alone.
    pub(super) fn environment(&self, name: &str) -> Option<&Given> {
        find(&self.environment, name)
    }

    fn layers(&self) -> impl Iterator<Item = &[Given]> {
        std::iter::once(&self.environment).chain(&self.files).map(Vec::as_slice)
    }
}

/// The first definition wins, and an empty one is none.
fn find<'a>(layer: &'a [Given], name: &str) -> Option<&'a Given> {
    layer.iter().find(|given| given.name == name && !given.value.is_empty())
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code => f.write_str("the program's code"),
            Self::CommandLine => f.write_str("the command line"),
            Self::Environment => f.write_str("the environment"),
            Self::File { path, line } => write!(f, "{}:{line}", printable(&path.to_string_lossy())),
        }
    }
}

impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", printable(&self.name))?;
        if !self.secret {
            let shown: String = self.value.chars().take(SHOWN).collect();
            let more = if shown.len() < self.value.len() { "..." } else { "" };
            write!(f, "=\"{}{more}\"", printable(&shown))?;
        }
        write!(f, " (from {})", self.source)
    }
}

impl fmt::Debug for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
