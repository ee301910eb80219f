//! The values in force, checked and typed.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use rankwire_iface::{Family, ParseError, Selector, Target};
use rankwire_proto::{Error, Result};
use rankwire_socket::{Cancel, SocketSettings};

use super::{Config, Given, Setting, Sources, values};
use rankwire_socket::settings::Environment;

/// What an agreed variable that is not set shows as.
const UNSET: &str = "(unset)";

/// Every setting from every source, as of [`Config::load`].
#[derive(Clone)]
pub struct Settings {
    pub(super) sources: Sources,
    pub(super) values: Values,
    pub(super) name: String,
    pub(super) one_host: bool,
    /// Whether code gave the variables. If so, the process's ancestors say nothing about them.
    pub(super) is_isolated: bool,
    agreed: Vec<(String, String)>,
    cancel: Option<Cancel>,
}

#[derive(Clone, Default)]
pub(super) struct Values {
    pub(super) selector: Selector,
    pub(super) root: Option<Target>,
    pub(super) advertise: Vec<Target>,
    pub(super) sockets: SocketSettings,
}

impl Settings {
    pub(super) fn new(config: &Config, sources: Sources) -> Result<Self> {
        for warning in sources.check()? {
            tracing::warn!("{warning}");
        }
        let mut values = Values::default();
        for &setting in Setting::ALL {
            if let Some(given) = sources.setting(setting) {
                values.take(setting, given)?;
            }
        }
        let agreed = config.agreed.iter().map(|(name, value)| {
            let variable = if value.is_none() { sources.variable(name) } else { None };
            if variable.is_some_and(Given::is_secret) || name == Setting::JobKey.name() {
                return Err(Error::invalid(format!(
                    "{name} is a secret, so ranks cannot compare it"
                )));
            }
            let value = value.as_deref().or(variable.map(Given::value)).unwrap_or(UNSET);
            Ok((name.clone(), value.to_owned()))
        });
        let mut agreed: BTreeMap<_, _> = agreed.collect::<Result<_>>()?;
        if values.sockets.encrypt {
            // Unix sockets stay clear, so their handshake cannot tell that a rank differs.
            agreed.insert(Setting::Encrypt.name().into(), "1".into());
        }
        Ok(Self {
            sources,
            values,
            name: config.name.clone(),
            one_host: config.one_host,
            is_isolated: matches!(config.environment, Environment::Isolated(_)),
            agreed: agreed.into_iter().collect(),
            cancel: config.cancel.clone(),
        })
    }

    /// How `setting` was given, unless it has its default.
    pub fn given(&self, setting: Setting) -> Option<&Given> {
        self.sources.setting(setting)
    }

    /// Every `NCCL_`, `GLOO_` and `RANKWIRE_` variable that is set, in the environment or a file,
    /// in the order of their names. Secrets are left out.
    pub fn variables(&self) -> impl Iterator<Item = &Given> {
        let is_shared =
            |name: &str| ["NCCL_", "GLOO_", "RANKWIRE_"].iter().any(|p| name.starts_with(p));
        self.sources.variables().filter(move |given| is_shared(given.name()) && !given.is_secret())
    }

    /// The names and values that every rank must agree on, in the order of their names.
    pub fn agreed(&self) -> &[(String, String)] {
        &self.agreed
    }

    /// Whether the join has a name.
    pub(crate) fn is_named(&self) -> bool {
        !self.name.is_empty()
    }

    /// The flag that ends waits.
    pub fn cancel(&self) -> Option<&Cancel> {
        self.cancel.as_ref()
    }

    /// How long a join or a call may wait. `None` is for ever.
    pub fn timeout(&self) -> Option<Duration> {
        self.values.sockets.timeout
    }

    /// How long a peer's kernel may be silent while a call waits on it. `None` is for ever.
    pub fn link_timeout(&self) -> Option<Duration> {
        self.values.sockets.link_timeout()
    }

    /// The only address family to use.
    pub fn family(&self) -> Option<Family> {
        self.values.sockets.family
    }

    /// The handshake's magic, unless it is the default.
    pub fn magic(&self) -> Option<u64> {
        self.values.sockets.magic
    }

    /// The ports that listeners may take.
    pub fn port_range(&self) -> Option<RangeInclusive<u16>> {
        self.values.sockets.port_range.clone()
    }

    /// Whether TCP links use TLS.
    pub fn encrypt(&self) -> bool {
        self.values.sockets.encrypt
    }
}

impl Values {
    pub(super) fn take(&mut self, setting: Setting, given: &Given) -> Result<()> {
        self.sockets.set(setting, given)?;
        self.parse(setting, given.value()).map_err(|why| given.refuse(why))
    }

    fn parse(&mut self, setting: Setting, text: &str) -> Result<(), String> {
        let why = |error: ParseError| error.to_string();
        match setting {
            Setting::Interfaces => self.selector = text.parse().map_err(why)?,
            Setting::Root => self.root = Some(text.parse().map_err(why)?),
            Setting::Advertise => self.advertise = values::advertised(text)?,
            // `SocketSettings` has parsed the rest, except the key (any text) and the log's filter.
            _ => {}
        }
        Ok(())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Settings ")?;
        f.debug_list().entries(Setting::ALL.iter().filter_map(|&s| self.given(s))).finish()
    }
}
