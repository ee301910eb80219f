//! Dials.

use std::ffi::{c_char, c_int};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire::socket::{Connection, Deadline, Dial, DialOptions, Endpoint, Events, Poller};
use rankwire::{Cause, Error, Result, Settings, SocketType};

use super::{export, rankwire_endpoint, rankwire_socket, rankwire_socket_options};
use crate::argument::{required, text};
use crate::config::rankwire_config;
use crate::error::boundary;
use crate::handle::{self, Slot};
use crate::wait::{patience, pause, rankwire_wakeup, write_wakeup};

const EVENTS_PER_CALL: usize = 16;

/// A connection in the making. It races the addresses that it has, and retries, inside
/// `rankwire_dial_progress`. RANKWIRE_TIMEOUT after it was made it fails, with a diagnosis.
pub struct rankwire_dial {
    pub(crate) dialling: Slot<Dialling>,
    pub(crate) settings: Arc<Settings>,
}

pub(crate) struct Dialling {
    pub(crate) dial: Dial,
    limit: Deadline,
    /// There once an event loop has asked for a descriptor.
    poller: Option<Poller>,
}

/// Makes a dial to the listener that gave `endpoint`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_dial_endpoint(
    config: *const rankwire_config,
    endpoint: Option<&rankwire_endpoint>,
    options: Option<&rankwire_socket_options>,
    dial: Option<&mut *mut rankwire_dial>,
) -> c_int {
    open(config, options, dial, |settings, options| {
        let endpoint =
            Endpoint::from_bytes(&required(endpoint, "endpoint")?.bytes.map(|byte| byte as u8))?;
        let credentials = options.credentials(settings, || Ok(endpoint.key))?;
        let options = settings.dial_options(credentials, SocketType(options.socket_type));
        Ok(Dial::new(
            settings.targets_among(&endpoint.addresses)?,
            &DialOptions { wanted: endpoint.id, ..options },
        ))
    })
}

/// Makes a dial to `address`, such as "192.0.2.7:29500" or "node0:29500".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_dial_address(
    config: *const rankwire_config,
    address: *const c_char,
    options: Option<&rankwire_socket_options>,
    dial: Option<&mut *mut rankwire_dial>,
) -> c_int {
    open(config, options, dial, |settings, options| {
        // SAFETY: the caller passes a C string.
        let targets = settings.targets_at(unsafe { text(address, "address") }?)?;
        let credentials =
            options.credentials(settings, || settings.given_key().ok_or_else(no_key))?;
        Ok(Dial::new(targets, &settings.dial_options(credentials, SocketType(options.socket_type))))
    })
}

/// Goes on for up to `timeout_ms`, and gives the socket, or NULL if it has not connected yet. The
/// dial must be freed either way.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_dial_progress(
    dial: *mut rankwire_dial,
    timeout_ms: c_int,
    socket: Option<&mut *mut rankwire_socket>,
) -> c_int {
    boundary(|| {
        let (object, socket) = (handle::get(dial)?, required(socket, "socket")?);
        let (settings, patience) = (&object.settings, patience(timeout_ms)?);
        let connected = object.dialling.with(|it| it.progress(settings, patience))?;
        *socket = connected.map_or(std::ptr::null_mut(), |connection| export(connection, settings));
        Ok(())
    })
}

/// Returns why the dial has not connected so far, as a failure. The dial goes on.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_dial_diagnose(dial: *const rankwire_dial) -> c_int {
    boundary(|| handle::get(dial)?.dialling.with(|it| Err(it.dial.diagnosis(Instant::now()))))
}

/// Tells an event loop when to call `rankwire_dial_progress`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_dial_get_wakeup(
    dial: *mut rankwire_dial,
    wakeup: Option<&mut rankwire_wakeup>,
) -> c_int {
    boundary(|| {
        handle::get(dial)?.dialling.with(|Dialling { dial, limit, poller }| {
            let poller = super::poller_of(poller, |poller| dial.register(poller, 0))?;
            write_wakeup(
                wakeup,
                poller.as_fd(),
                dial.deadline().into_iter().chain(limit.instant()).min(),
            )
        })
    })
}

/// Frees a dial, and gives it up if it has not connected.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_dial_free(dial: *mut rankwire_dial) -> c_int {
    handle::free(dial)
}

impl Dialling {
    fn progress(
        &mut self,
        settings: &Settings,
        patience: Option<Duration>,
    ) -> Result<Option<Connection>> {
        // The events only wake the caller's loop: `progress` looks at every socket itself.
        if let Some(poller) = &self.poller {
            poller.wait(&mut Events::with_capacity(EVENTS_PER_CALL), Some(Duration::ZERO))?;
        }
        let now = Instant::now();
        let connected = match patience.filter(|&patience| !self.limit.has_passed(now + patience)) {
            Some(patience) => self.dial.progress(&pause(settings, patience))?,
            None => Some(self.dial.connect(&self.limit)?),
        };
        self.dial.take_finding().into_iter().for_each(|finding| tracing::warn!("{finding}"));
        connected.map(|mut connection| connection.deregister().map(|()| connection)).transpose()
    }
}

fn open(
    config: *const rankwire_config,
    options: Option<&rankwire_socket_options>,
    output: Option<&mut *mut rankwire_dial>,
    dial: impl FnOnce(&Settings, &rankwire_socket_options) -> Result<Dial>,
) -> c_int {
    boundary(|| {
        let (options, output) = (required(options, "options")?, required(output, "dial")?);
        let settings = options.settings(config)?;
        let dialling =
            Dialling { dial: dial(&settings, options)?, limit: settings.deadline(), poller: None };
        *output = handle::new(rankwire_dial { dialling: Slot::new(dialling), settings });
        Ok(())
    })
}

fn no_key() -> Error {
    Error::new(Cause::BadSetting, "a keyed dial to an address has no key")
        .with_advice("set RANKWIRE_JOB_KEY at both ends, or dial the listener's endpoint")
}
