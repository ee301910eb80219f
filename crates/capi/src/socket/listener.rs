//! Listeners.

use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire::error::Party;
use rankwire::socket::{Events, ListenOptions, Listener, Poller, random_key};
use rankwire::{Result, Settings, SocketType};

use super::{copy, export, rankwire_endpoint, rankwire_socket, rankwire_socket_options};
use crate::argument::{descriptor, optional_text, required};
use crate::config::rankwire_config;
use crate::diagnosis::{rankwire_finding_callback, rankwire_party, show};
use crate::error::boundary;
use crate::handle::{self, Slot};
use crate::wait::{patience, pause, rankwire_wakeup, write_wakeup};

const EVENTS_PER_CALL: usize = 64;

/// Takes sockets of one type. Handshakes run side by side, inside `rankwire_listener_accept`, and
/// nothing that a stranger does can fail or stall it. Calls on one listener take turns.
pub struct rankwire_listener {
    pub(crate) listening: Slot<Listening>,
    settings: Arc<Settings>,
    /// Where others reach it, best first.
    ips: Vec<IpAddr>,
}

pub(crate) struct Listening {
    pub(crate) listener: Listener,
    /// There once an event loop has asked for a descriptor.
    poller: Option<Poller>,
}

/// Listens at `address`, such as "192.0.2.7:29500", with port 0 for any. With NULL it takes any
/// port, on the interfaces that the settings select.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_listener_new(
    config: *const rankwire_config,
    address: *const c_char,
    options: Option<&rankwire_socket_options>,
    listener: Option<&mut *mut rankwire_listener>,
) -> c_int {
    open(config, options, listener, |settings, options| {
        // SAFETY: the caller passes a C string.
        match unsafe { optional_text(address, "address") }? {
            Some(address) => Ok((Listener::bind(&settings.bind_at(address)?, options)?, None)),
            None => {
                let addresses = settings.addresses(&[])?;
                Ok((
                    Listener::bind(&addresses.bind(settings.port()), options)?,
                    Some(addresses.advertised),
                ))
            }
        }
    })
}

/// Makes a listener of a copy of `fd`, a TCP or Unix stream socket that is bound.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_listener_adopt(
    config: *const rankwire_config,
    fd: c_int,
    options: Option<&rankwire_socket_options>,
    listener: Option<&mut *mut rankwire_listener>,
) -> c_int {
    open(config, options, listener, |_, options| {
        // SAFETY: the caller keeps it open during the call.
        Ok((Listener::adopt(copy(unsafe { descriptor(fd) }?)?, options)?, None))
    })
}

/// Tells all that `rankwire_dial_endpoint` needs. It holds the key, so pass it on with care.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_listener_get_endpoint(
    listener: *const rankwire_listener,
    endpoint: Option<&mut rankwire_endpoint>,
) -> c_int {
    boundary(|| {
        let (object, output) = (handle::get(listener)?, required(endpoint, "endpoint")?);
        let endpoint =
            object.listening.with(|it| it.listener.endpoint(object.ips.iter().copied()))?;
        output.bytes = endpoint.to_bytes().map(|byte| byte as c_char);
        Ok(())
    })
}

/// Tells, in `party->address`, the best address at which the listener is reached.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_listener_get_address(
    listener: *const rankwire_listener,
    party: Option<&mut rankwire_party>,
) -> c_int {
    boundary(|| {
        let object = handle::get(listener)?;
        let port = object.listening.with(|it| Ok(it.listener.port()))?;
        let address = object.ips.first().map(|&ip| SocketAddr::new(ip, port));
        *required(party, "party")? = (&Party { address, ..Party::default() }).into();
        Ok(())
    })
}

/// Waits for up to `timeout_ms` for a caller that passes the handshake, and gives its socket, or
/// NULL if none has come. It fails at once if a caller proves the key and wants another type. The
/// listener goes on after any failure.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_listener_accept(
    listener: *mut rankwire_listener,
    timeout_ms: c_int,
    socket: Option<&mut *mut rankwire_socket>,
) -> c_int {
    boundary(|| {
        let (object, socket) = (handle::get(listener)?, required(socket, "socket")?);
        let (settings, patience) = (&object.settings, patience(timeout_ms)?);
        let accepted = object.listening.with(|it| {
            it.take_events()?;
            match patience {
                Some(patience) => it.listener.progress(&pause(settings, patience)),
                None => it.listener.accept(&settings.deadline()).map(Some),
            }
        })?;
        *socket = accepted.map_or(std::ptr::null_mut(), |connection| export(connection, settings));
        Ok(())
    })
}

/// Tells an event loop when to call `rankwire_listener_accept`. Call that until it gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_listener_get_wakeup(
    listener: *mut rankwire_listener,
    wakeup: Option<&mut rankwire_wakeup>,
) -> c_int {
    boundary(|| {
        handle::get(listener)?.listening.with(|Listening { listener, poller }| {
            let poller = super::poller_of(poller, |poller| listener.register(poller, 0))?;
            write_wakeup(wakeup, poller.as_fd(), listener.deadline())
        })
    })
}

/// Shows `callback` the listener's new findings: strangers, refused callers, overflows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_listener_take_findings(
    listener: *mut rankwire_listener,
    callback: rankwire_finding_callback,
    context: *mut c_void,
) -> c_int {
    boundary(|| {
        let object = handle::get(listener)?;
        let next = || object.listening.lock().as_mut()?.listener.take_finding();
        // SAFETY: the caller gave the callback for this.
        unsafe { show(std::iter::from_fn(next), callback, context) }
    })
}

/// Closes a listener. The sockets that it gave stay open.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_listener_close(listener: *mut rankwire_listener) -> c_int {
    handle::free(listener)
}

impl Listening {
    fn take_events(&mut self) -> Result<()> {
        let Some(poller) = &self.poller else { return Ok(()) };
        let mut events = Events::with_capacity(EVENTS_PER_CALL);
        poller.wait(&mut events, Some(Duration::ZERO))?;
        events.iter().for_each(|event| self.listener.advance(Some(&event), Instant::now()));
        Ok(())
    }
}

/// `listen` gives the listener, and its addresses if it has chosen them.
fn open(
    config: *const rankwire_config,
    options: Option<&rankwire_socket_options>,
    output: Option<&mut *mut rankwire_listener>,
    listen: impl FnOnce(&Settings, &ListenOptions) -> Result<(Listener, Option<Vec<IpAddr>>)>,
) -> c_int {
    boundary(|| {
        let (options, output) = (required(options, "options")?, required(output, "listener")?);
        let settings = options.settings(config)?;
        let credentials = options
            .credentials(&settings, || Ok(settings.given_key().unwrap_or_else(random_key)))?;
        let (listener, ips) = listen(
            &settings,
            &settings.listen_options(credentials, SocketType(options.socket_type)),
        )?;
        let ips = match (ips, listener.local_addr()) {
            (Some(ips), _) => ips,
            (None, None) => Vec::new(),
            (None, Some(bound)) if !bound.ip().is_unspecified() => vec![bound.ip()],
            (None, Some(_)) => settings.addresses(&[])?.advertised,
        };
        let listening = Slot::new(Listening { listener, poller: None });
        *output = handle::new(rankwire_listener { listening, settings, ips });
        Ok(())
    })
}
