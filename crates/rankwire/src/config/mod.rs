//! Settings from code, the environment, `nccl.conf` and the launcher.
//!
//! A [`Config`] holds only what code has said. [`Config::load`] adds the other sources, checks
//! every value, and gives [`Settings`], which answer what a join needs to know.

mod addresses;
mod admission;
mod key_file;
mod launcher;
mod meeting;
mod root_address;
mod settings;
mod sockets;
mod standalone;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use rankwire_iface::Family;
use rankwire_proto::Result;
use rankwire_socket::Cancel;
use rankwire_socket::settings::{Environment, Sources, unknown, values};
pub use rankwire_socket::settings::{Given, Setting, Source};

pub use self::addresses::Addresses;
pub(crate) use self::admission::Admission;
pub(crate) use self::launcher::STEP_NODES;
pub use self::launcher::{Launch, Launcher};
pub use self::meeting::Meeting;
pub(crate) use self::meeting::unix_name;
pub use self::root_address::RootAddress;
pub(crate) use self::root_address::is_loopback;
pub use self::settings::Settings;

/// What code says about a job. Whatever it leaves out comes from the environment, then
/// `$NCCL_CONF_FILE` or `~/.nccl.conf`, then `/etc/nccl.conf`.
///
/// The builder methods never fail: a bad value is reported when the config is used.
///
/// ```
/// use std::time::Duration;
///
/// let config = rankwire::Config::new()
///     .interfaces("ib,eth")
///     .timeout(Some(Duration::from_secs(30)))
///     .must_agree("model", "llama-70b");
/// assert_eq!(config.load()?.timeout(), Some(Duration::from_secs(30)));
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Config {
    given: BTreeMap<Setting, Given>,
    environment: Environment,
    name: String,
    one_host: bool,
    /// `None` stands for the value of the variable of that name.
    agreed: BTreeMap<String, Option<String>>,
    cancel: Option<Cancel>,
}

impl Config {
    /// A config that leaves everything to the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// A config that sees these variables in place of the process's, and no `/etc/nccl.conf`.
    pub fn isolated<N, V>(variables: impl IntoIterator<Item = (N, V)>) -> Self
    where
        N: Into<String>,
        V: Into<String>,
    {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self { environment: Environment::Isolated(variables.collect()), ..Self::default() }
    }

    /// Copies the process's environment now, so that other threads may change it while this is used.
    #[must_use]
    pub fn freeze_environment(self) -> Self {
        Self { environment: self.environment.frozen(), ..self }
    }

    /// Which interfaces to use, in the syntax of `NCCL_SOCKET_IFNAME`.
    #[must_use]
    pub fn interfaces(self, selector: &str) -> Self {
        self.with(Setting::Interfaces, selector)
    }

    /// Uses addresses of this family only.
    #[must_use]
    pub fn family(self, family: Family) -> Self {
        self.with(Setting::Family, family)
    }

    /// Where to meet when there is no unique id, such as `node0:29500`.
    #[must_use]
    pub fn root(self, address: &str) -> Self {
        self.with(Setting::Root, address)
    }

    /// The secret that admits a rank to a job that meets at an address.
    #[must_use]
    pub fn job_key(self, key: &str) -> Self {
        self.with(Setting::JobKey, key)
    }

    /// How long a join or a call may wait. `None` is for ever.
    #[must_use]
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        self.with(Setting::Timeout, values::show_timeout(timeout))
    }

    /// How long a peer's kernel may be silent before a waiting call counts the link as lost.
    #[must_use]
    pub fn link_timeout(self, timeout: Option<Duration>) -> Self {
        self.with(Setting::LinkTimeout, values::show_timeout(timeout))
    }

    /// The ports for every listener but a root whose port is written out.
    #[must_use]
    pub fn port_range(self, ports: RangeInclusive<u16>) -> Self {
        self.with(Setting::PortRange, format_args!("{}-{}", ports.start(), ports.end()))
    }

    /// The address that peers should dial, for a host behind NAT.
    #[must_use]
    pub fn advertise(self, address: &str) -> Self {
        self.with(Setting::Advertise, address)
    }

    /// Whether every TCP link uses TLS.
    #[must_use]
    pub fn encrypt(self, encrypt: bool) -> Self {
        self.with(Setting::Encrypt, encrypt)
    }

    /// Any setting, as the text that its variable would hold. An empty value hides the other
    /// sources, so that the setting has its default.
    #[must_use]
    pub fn with(self, setting: Setting, value: impl fmt::Display) -> Self {
        self.with_given(setting, Given::new(setting.name(), &value.to_string(), Source::Code))
    }

    /// As [`with`](Self::with), for a value from a command's `flag`, which messages then name.
    /// An empty one is left out, as when a script passes a shell variable that is not set.
    #[must_use]
    pub fn with_flag(self, setting: Setting, flag: &str, value: &str) -> Self {
        let given = Given::new(flag, value, Source::CommandLine);
        if given.value().is_empty() { self } else { self.with_given(setting, given) }
    }

    /// Sets a setting by the name of its variable, such as `NCCL_SOCKET_IFNAME`. An empty value
    /// unsets it, whatever the other sources say. A wrong name or value is refused at once, and
    /// changes nothing.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let setting = Setting::from_name(name).ok_or_else(|| unknown(name, &Source::Code))?;
        let given = Given::new(name, value, Source::Code);
        if !given.value().is_empty() {
            settings::Values::default().take(setting, &given)?;
        }
        *self = std::mem::take(self).with_given(setting, given);
        Ok(())
    }

    /// Names the join, to keep it apart from others that overlap with it at the same address.
    /// At a port that is written out they take turns, and rank 0 waits for its turn as it starts.
    #[must_use]
    pub fn name(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    /// Says that all ranks are on this host, whatever a launcher around them says.
    #[must_use]
    pub fn one_host(mut self) -> Self {
        self.one_host = true;
        self
    }

    /// Makes the join fail with `settings-mismatch` unless every rank gives `name` this value.
    #[must_use]
    pub fn must_agree(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.agreed.insert(name.to_owned(), Some(value.to_string()));
        self
    }

    /// As [`must_agree`](Self::must_agree), with the value that the variable `name` has in the
    /// environment or in `nccl.conf`. Being unset counts as a value.
    #[must_use]
    pub fn must_agree_on_variable(mut self, name: &str) -> Self {
        self.agreed.insert(name.to_owned(), None);
        self
    }

    /// A flag that ends this process's waits, a join included, for as long as it is set.
    #[must_use]
    pub fn cancel(mut self, cancel: Cancel) -> Self {
        self.cancel = Some(cancel);
        self
    }

    /// Reads the other sources as they are now, and checks every value.
    pub fn load(&self) -> Result<Settings> {
        let is_agreed = |name: &str| self.agreed.contains_key(name);
        let sources = Sources::read(self.given.clone(), &self.environment, is_agreed)?;
        #[cfg(feature = "log")]
        crate::log::start(sources.setting(Setting::Log))?;
        Settings::new(self, sources)
    }

    fn with_given(mut self, setting: Setting, given: Given) -> Self {
        self.given.insert(setting, given.secret_if(setting == Setting::JobKey));
        self
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("given", &self.given)
            .field("name", &self.name)
            .field("must_agree", &self.agreed.keys())
            .finish_non_exhaustive()
    }
}
