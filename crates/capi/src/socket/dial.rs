//! Dials.

use std::ffi::{c_char, c_int};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire::socket::clock::{Stopwatch, tick};
use rankwire::socket::{Connection, Dial, DialOptions, Endpoint, Events, Poller};
use rankwire::{Cause, Error, Result, Settings, SocketType};

use super::{export, rankwire_endpoint, rankwire_socket, rankwire_socket_options};
use crate::argument::{required, text};
use crate::config::rankwire_config;
use crate::error::boundary;
use crate::growable::{self, Growable};
use crate::handle::{self, Slot};
use crate::wait::{patience, pause, rankwire_wakeup, write_wakeup};

const EVENTS_PER_CALL: usize = 16;

/// A connection in the making. It races the addresses that it has, and retries, inside
/// `rankwire_dial_progress`. After RANKWIRE_TIMEOUT it fails, with a diagnosis. Of the time between
/// two calls, or of a suspension, at most a second counts.
pub struct rankwire_dial {
    pub(crate) dialling: Slot<Dialling>,
    pub(crate) settings: Arc<Settings>,
}

pub(crate) struct Dialling {
    pub(crate) dial: Dial,
    stopwatch: Stopwatch,
    /// There once an event loop has asked for a descriptor.
    poller: Option<Poller>,
}

/// Makes a dial to the listener that gave `endpoint`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_dial_endpoint(
    config: *const rankwire_config,
    endpoint: Option<&rankwire_endpoint>,
    options: *const rankwire_socket_options,
    dial: Option<&mut *mut rankwire_dial>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe {
        rankwire_dial_endpoint_sized(
            rankwire_socket_options::FIRST_SIZE,
            config,
            endpoint,
            options,
            dial,
        )
    }
}

/// What the macro `rankwire_dial_endpoint` calls, with `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_dial_endpoint_sized(
    size: usize,
    config: *const rankwire_config,
    endpoint: Option<&rankwire_endpoint>,
    options: *const rankwire_socket_options,
    dial: Option<&mut *mut rankwire_dial>,
) -> c_int {
    // SAFETY: the caller passes a struct of that size.
    let options = unsafe { growable::read(options, size, "options") };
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
    options: *const rankwire_socket_options,
    dial: Option<&mut *mut rankwire_dial>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe {
        rankwire_dial_address_sized(
            rankwire_socket_options::FIRST_SIZE,
            config,
            address,
            options,
            dial,
        )
    }
}

/// What the macro `rankwire_dial_address` calls, with `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_dial_address_sized(
    size: usize,
    config: *const rankwire_config,
    address: *const c_char,
    options: *const rankwire_socket_options,
    dial: Option<&mut *mut rankwire_dial>,
) -> c_int {
    // SAFETY: the caller passes a struct of that size.
    let options = unsafe { growable::read(options, size, "options") };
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
        let object = handle::get(dial)?;
        let timeout = object.settings.timeout();
        object.dialling.with(|it| {
            let longest_sleep = it.time_left(timeout, tick(timeout)).min(tick(timeout));
            let next_reading = timeout.map(|_| Instant::now() + longest_sleep);
            let poller = match &mut it.poller {
                Some(poller) => poller,
                None => {
                    let poller = Poller::new()?;
                    it.dial.register(&poller, 0)?;
                    it.poller.insert(poller)
                }
            };
            let due = it.dial.deadline().into_iter().chain(next_reading).min();
            write_wakeup(wakeup, poller.as_fd(), due)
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
        let timeout = settings.timeout();
        let slice = self.time_left(timeout, tick(timeout)).min(patience.unwrap_or(Duration::MAX));
        let progress = self.dial.progress(&pause(settings, slice));
        let is_late = self.time_left(timeout, slice).is_zero();
        let connected = match progress? {
            None if is_late => return Err(self.dial.diagnosis(Instant::now())),
            connected => connected,
        };
        if let Some(finding) = self.dial.take_finding() {
            tracing::warn!("{finding}");
        }
        connected.map(|mut connection| connection.deregister().map(|()| connection)).transpose()
    }

    /// What is left of `timeout`. At most `gap` counts since this was last asked.
    fn time_left(&mut self, timeout: Option<Duration>, gap: Duration) -> Duration {
        let waited = self.stopwatch.read(Instant::now(), gap);
        timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(waited))
    }
}

fn open(
    config: *const rankwire_config,
    options: Result<rankwire_socket_options>,
    output: Option<&mut *mut rankwire_dial>,
    dial: impl FnOnce(&Settings, &rankwire_socket_options) -> Result<Dial>,
) -> c_int {
    boundary(|| {
        let (options, output) = (&options?, required(output, "dial")?);
        let settings = options.settings(config)?;
        let dial = dial(&settings, options)?;
        let dialling = Dialling { dial, stopwatch: Stopwatch::start(Instant::now()), poller: None };
        *output = handle::new(rankwire_dial { dialling: Slot::new(dialling), settings });
        Ok(())
    })
}

fn no_key() -> Error {
    Error::new(Cause::BadSetting, "a keyed dial to an address has no key")
        .with_advice("set RANKWIRE_JOB_KEY at both ends, or dial the listener's endpoint")
}
