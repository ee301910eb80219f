//! Where values come from, and which source wins.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rankwire_iface::unquote;
use rankwire_proto::{Cause, Error, Result, error::Phase, printable};

use super::names::{self, Likeness};
use super::{Setting, conf_file};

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

/// Where variables are read.
#[derive(Clone, Default)]
pub enum Environment {
    /// In the process's environment, as it is at that time.
    #[default]
    Process,
    /// In this copy of the process's environment.
    Copy(Vec<(String, String)>),
    /// Among these alone, and with no `/etc/nccl.conf`.
    Isolated(Vec<(String, String)>),
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A method of `rankwire::Config`.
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
pub struct Sources {
    code: BTreeMap<Setting, Given>,
    environment: Vec<Given>,
    files: Vec<Vec<Given>>,
    /// Why `$NCCL_CONF_FILE`, or a file that does exist, could not be read.
    unread: Vec<String>,
}

impl Given {
    /// `value`, as `source` gave it for the variable or flag `name`.
    pub fn new(name: &str, value: &str, source: Source) -> Self {
        let secret = ["KEY", "SECRET", "TOKEN", "PASSW", "PSK"].iter().any(|w| name.contains(w));
        Self { name: name.to_owned(), value: unquote(value).to_owned(), source, secret }
    }

    /// Marks it as a key if `secret`, whatever its name.
    #[must_use]
    pub fn secret_if(self, secret: bool) -> Self {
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

impl Environment {
    /// The same variables, safe from later changes to the process's environment.
    #[must_use]
    pub fn frozen(self) -> Self {
        match self {
            Self::Process => Self::Copy(process_variables(|_| true)),
            fixed => fixed,
        }
    }
}

impl Sources {
    /// The process's environment and its `nccl.conf` files, as they are now.
    pub fn of_process() -> Result<Self> {
        Self::read(BTreeMap::new(), &Environment::Process, |_| false)
    }

    /// What `code` says, over `environment` and the files that it leads to. Variables that have
    /// nothing to do with a job's start are kept only if `is_needed`.
    pub fn read(
        code: BTreeMap<Setting, Given>,
        environment: &Environment,
        is_needed: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let is_wanted =
            |name: &str| PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || is_needed(name);
        let variables = match environment {
            Environment::Process => &process_variables(is_wanted),
            Environment::Copy(variables) | Environment::Isolated(variables) => variables,
        };
        let given = |(name, value): &(String, String)| Given::new(name, value, Source::Environment);
        let mut sources = Self {
            code,
            environment: variables.iter().map(given).collect(),
            files: Vec::new(),
            unread: Vec::new(),
        };

        let path = |name| sources.environment(name).map(|given| PathBuf::from(given.value()));
        match (path("NCCL_CONF_FILE"), path("HOME")) {
            (Some(named), _) => sources.read_file(&named, true)?,
            (None, Some(home)) => sources.read_file(&home.join(".nccl.conf"), false)?,
            (None, None) => {}
        }
        if !matches!(environment, Environment::Isolated(_)) {
            sources.read_file(Path::new(SYSTEM_FILE), false)?;
        }
        Ok(sources)
    }

    fn read_file(&mut self, path: &Path, named: bool) -> Result<()> {
        match conf_file::read(path) {
            Ok(bytes) => {
                let definitions = conf_file::parse(&bytes, path)?;
                self.drop_nccls_copies(&bytes, &definitions);
                self.files.push(definitions);
            }
            Err(error) if !named && error.kind() == std::io::ErrorKind::NotFound => {}
            // NCCL carries on without the file, and a job that runs there must run here.
            Err(error) => self.unread.push(format!("{} was not read: {error}", path.display())),
        }
        Ok(())
    }

    /// NCCL copies each line of the file into the environment, with any comment, and any spaces
    /// before the `=`. Such a copy must not beat the line as we read it.
    fn drop_nccls_copies(&mut self, file: &[u8], definitions: &[Given]) {
        for line in String::from_utf8_lossy(file).lines() {
            let Some((name, value)) = line.split_once('=') else { continue };
            let is_copy = |given: &Given| given.name == name && given.value == unquote(value);
            if self.environment.iter().any(is_copy) && !definitions.iter().any(is_copy) {
                self.environment.retain(|given| !is_copy(given));
            }
        }
    }

    /// Refuses a misspelt name. Gives warnings of whatever else was meant to count and does not.
    pub fn check(&self) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for given in
            self.layers().flatten().filter(|given| names::is_unknown(&given.name, &given.source))
        {
            let error = names::unknown(&given.name, &given.source);
            // Scripts and Kubernetes put names of their own in the environment, with our prefix.
            match (names::nearest(&given.name).0, &given.source) {
                (Likeness::Related, Source::Environment) => warnings.push(error.to_string()),
                (Likeness::Unrelated, Source::Environment) => {}
                _ => return Err(error),
            }
        }
        warnings.extend(self.unread.iter().map(|why| printable(why).into_owned()));
        Ok(warnings)
    }

    /// The value that wins for `setting`, under any of its names.
    pub fn setting(&self, setting: Setting) -> Option<&Given> {
        let in_layer = |layer| setting.names().iter().find_map(|name| find(layer, name));
        match self.code.get(&setting) {
            // An empty value from code hides the other sources.
            Some(given) => Some(given).filter(|given| !given.value.is_empty()),
            None => self.layers().find_map(in_layer),
        }
    }

    /// The value that wins for one variable.
    pub fn variable(&self, name: &str) -> Option<&Given> {
        self.layers().find_map(|layer| find(layer, name))
    }

    /// The value that wins, for each variable that is set.
    pub fn variables(&self) -> impl Iterator<Item = &Given> {
        let mut winners = BTreeMap::new();
        for given in self.layers().flatten().filter(|given| !given.value.is_empty()) {
            winners.entry(given.name()).or_insert(given);
        }
        winners.into_values()
    }

    /// Launchers speak through the environment alone.
    pub fn environment(&self, name: &str) -> Option<&Given> {
        find(&self.environment, name)
    }

    fn layers(&self) -> impl Iterator<Item = &[Given]> {
        std::iter::once(&self.environment).chain(&self.files).map(Vec::as_slice)
    }
}

fn process_variables(is_wanted: impl Fn(&str) -> bool) -> Vec<(String, String)> {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|name| is_wanted(name))?;
        Some((name, value.to_string_lossy().into_owned()))
    });
    variables.collect()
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
