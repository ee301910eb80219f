//! The settings that every listener and dial follows.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rankwire_iface::{Family, Needs, ParseError, Selector};
use rankwire_proto::handshake::{Credentials, DEFAULT_MAGIC};
use rankwire_proto::{Cause, Endpoint, Error, Result, SocketType};

use super::{Given, Setting, Sources, values};
use crate::{Connection, Dial, DialOptions, ListenOptions, Port, Retry, Target, Tuning, os_error};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// NCCL's defaults, for when only one of its two retry settings is given.
const NCCL_RETRY_COUNT: u32 = 34;
const NCCL_RETRY_SLEEP: Duration = Duration::from_millis(100);
/// A link timeout that no job outlasts.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

/// What the user has set for sockets. The default is that of a user who has set nothing.
///
/// [`ListenOptions::new`], [`DialOptions::new`] and [`Dial::to_endpoint`] load these each time. A
/// program that makes many sockets can load them once, and call the methods here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SocketSettings {
    /// `RANKWIRE_ENCRYPT`: a TCP connection uses TLS, or is refused.
    pub encrypt: bool,
    /// `RANKWIRE_PORT_RANGE`: what [`Port::Any`] chooses from.
    pub port_range: Option<RangeInclusive<u16>>,
    /// `NCCL_SOCKET_MAGIC`, which takes the place of [`DEFAULT_MAGIC`].
    pub magic: Option<u64>,
    /// `NCCL_SOCKET_RCVBUF`, `NCCL_SOCKET_SNDBUF` and `RANKWIRE_LINK_TIMEOUT`.
    pub tuning: Tuning,
    /// `NCCL_SOCKET_RETRY_CNT` and `NCCL_SOCKET_RETRY_SLEEP_MSEC`.
    pub retry: Retry,
    /// `RANKWIRE_TIMEOUT`, from which to make a [`Deadline`](crate::Deadline). `None` is for ever.
    pub timeout: Option<Duration>,
    /// `NCCL_SOCKET_IFNAME`, or one of its other names.
    pub interfaces: Option<Selector>,
    /// `NCCL_SOCKET_FAMILY`
    pub family: Option<Family>,
}

impl Default for SocketSettings {
    fn default() -> Self {
        Self {
            encrypt: false,
            port_range: None,
            magic: None,
            tuning: Tuning::default(),
            retry: Retry::default(),
            timeout: Some(DEFAULT_TIMEOUT),
            interfaces: None,
            family: None,
        }
    }
}

impl SocketSettings {
    /// Reads the environment and `nccl.conf` as they are now. A bad value or a misspelt name is
    /// `bad-setting`.
    pub fn load() -> Result<Self> {
        let sources = Sources::of_process()?;
        sources.check()?;
        let mut settings = Self::default();
        for &setting in Setting::ALL {
            if let Some(given) = sources.setting(setting) {
                settings.set(setting, given)?;
            }
        }
        Ok(settings)
    }

    /// Takes the value of one setting. One that is not about sockets changes nothing.
    #[doc(hidden)]
    pub fn set(&mut self, setting: Setting, given: &Given) -> Result<()> {
        self.parse(setting, given.value()).map_err(|why| given.refuse(why))
    }

    /// The options of a listener that takes one socket type.
    pub fn listen_options(&self, credentials: Credentials, kind: SocketType) -> ListenOptions {
        ListenOptions::under(Ok(self.clone()), credentials, kind)
    }

    /// The options of a dial.
    pub fn dial_options(&self, credentials: Credentials, kind: SocketType) -> DialOptions {
        DialOptions::under(Ok(self.clone()), credentials, kind)
    }

    /// A dial to the listener that made `endpoint`. If an interface is named, it is tried first.
    pub fn dial_endpoint(&self, endpoint: &Endpoint, kind: SocketType) -> Result<Dial> {
        let options = self.dial_options(Credentials::keyed(endpoint.key.clone()), kind);
        let by_routes = endpoint.addresses.iter().copied().map(Target::tcp);
        let targets = self.through_named_interface(endpoint)?.into_iter().chain(by_routes);
        Ok(Dial::new(targets, &DialOptions { wanted: endpoint.id, ..options }))
    }

    /// Takes over a connected TCP or Unix stream, with no handshake. There is then no key to
    /// encrypt with, so TCP is refused if encryption is set.
    pub fn adopt(&self, fd: OwnedFd, kind: SocketType) -> Result<Connection> {
        let connection = Connection::of_stream(fd, kind, &self.tuning)?;
        if self.encrypt && !connection.is_unix() {
            let summary = "an adopted TCP socket cannot be encrypted, and RANKWIRE_ENCRYPT is set";
            return Err(Error::new(Cause::BadSetting, summary)
                .with_advice("make the connection with a listener and a dial"));
        }
        Ok(connection)
    }

    /// The longest that a peer's kernel may be silent while a call waits. `None` is for ever.
    pub fn link_timeout(&self) -> Option<Duration> {
        Some(self.tuning.link_timeout).filter(|&timeout| timeout != FOR_EVER)
    }

    pub(crate) fn with_magic(&self, credentials: Credentials) -> Credentials {
        match self.magic {
            Some(magic) if credentials.magic() == DEFAULT_MAGIC => credentials.with_magic(magic),
            _ => credentials,
        }
    }

    /// What a TCP socket uses in place of `credentials`.
    pub(crate) fn for_tcp(&self, credentials: &Credentials) -> Result<Credentials> {
        let credentials = credentials.clone();
        if !self.encrypt {
            return Ok(credentials);
        }
        credentials.encrypted().map_err(|error| error.with_note("RANKWIRE_ENCRYPT is set"))
    }

    /// What a listener that asks for `port` may take.
    #[doc(hidden)]
    pub fn narrow(&self, port: Port) -> Port {
        match (port, &self.port_range) {
            (Port::Any | Port::Exact(0), Some(range)) => Port::Range(range.clone()),
            (port, _) => port,
        }
    }

    fn through_named_interface(&self, endpoint: &Endpoint) -> Result<Option<Target>> {
        let (Some(selector), Some(&best)) = (&self.interfaces, endpoint.addresses.first()) else {
            return Ok(None);
        };
        if !selector.names_interfaces() || best.ip().is_loopback() {
            return Ok(None);
        }
        let host = selector.read_host().map_err(|e| os_error("list this host's interfaces", e))?;
        let needs = Needs { family: self.family, route: rankwire_iface::route(best.ip()).ok() };
        let selected = selector.select(&host, &needs).selected;
        if selected.is_empty() {
            let summary = "the interface setting selects no usable interface of this host";
            return Err(Error::new(Cause::NoInterface, summary)
                .with_advice("`rankwire ifaces` shows the setting, and what this host has"));
        }
        let nic = selected.iter().find(|nic| !nic.address.is_loopback());
        Ok(nic.map(|nic| Target::tcp(best).via(&nic.name).with_source(nic.address)))
    }

    fn parse(&mut self, setting: Setting, text: &str) -> Result<(), String> {
        let (count, sleep) = match self.retry {
            Retry::Counted { count, sleep } => (count, sleep),
            _ => (NCCL_RETRY_COUNT, NCCL_RETRY_SLEEP),
        };
        match setting {
            Setting::Interfaces => {
                self.interfaces = Some(text.parse().map_err(|why: ParseError| why.to_string())?);
            }
            Setting::Family => self.family = Some(values::family(text)?),
            Setting::Magic => self.magic = Some(values::integer(text)?),
            Setting::ReceiveBuffer => self.tuning.receive_buffer = values::buffer_size(text)?,
            Setting::SendBuffer => self.tuning.send_buffer = values::buffer_size(text)?,
            Setting::RetryCount => {
                self.retry = Retry::Counted { count: values::integer(text)?, sleep };
            }
            Setting::RetrySleep => {
                let sleep = Duration::from_millis(values::integer::<u32>(text)?.into());
                self.retry = Retry::Counted { count, sleep };
            }
            Setting::Timeout => self.timeout = values::timeout(text)?,
            Setting::LinkTimeout => {
                self.tuning.link_timeout = values::timeout(text)?.unwrap_or(FOR_EVER);
            }
            Setting::PortRange => self.port_range = Some(values::port_range(text)?),
            Setting::Encrypt => self.encrypt = values::switch(text)?,
            _ => {}
        }
        Ok(())
    }
}
