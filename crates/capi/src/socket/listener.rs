//! Listeners.

use std::ffi::{c_char, c_int, c_void};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rankwire::error::Party;
use rankwire::socket::{Acceptor, ListenOptions, Listener, random_key};
use rankwire::{Result, Settings, SocketType};

use super::{copy, export, rankwire_endpoint, rankwire_socket, rankwire_socket_options};
use crate::argument::{descriptor, optional_text, required};
use crate::config::rankwire_config;
use crate::diagnosis::{rankwire_finding_callback, rankwire_party, show};
use crate::error::boundary;
use crate::growable::{self, Growable};
use crate::handle;
use crate::wait::{patience, pause, rankwire_wakeup, write_wakeup};

/// Takes sockets of one type. A thread of its own answers callers, so a dial to it succeeds before
/// anyone accepts, as in NCCL. Nothing that a stranger does can fail or stall it.
pub struct rankwire_listener {
    pub(crate) acceptor: Acceptor,
    settings: Arc<Settings>,
}

/// Listens at `address`, such as "192.0.2.7:29500", with port 0 for any. With NULL it takes any
/// port, on the interfaces that the settings select.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_listener_new(
    config: *const rankwire_config,
    address: *const c_char,
    options: *const rankwire_socket_options,
    listener: Option<&mut *mut rankwire_listener>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe {
        rankwire_listener_new_sized(
            rankwire_socket_options::FIRST_SIZE,
            config,
            address,
            options,
            listener,
        )
    }
}

/// What the macro `rankwire_listener_new` calls, with `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_listener_new_sized(
    size: usize,
    config: *const rankwire_config,
    address: *const c_char,
    options: *const rankwire_socket_options,
    listener: Option<&mut *mut rankwire_listener>,
) -> c_int {
    // SAFETY: the caller passes a struct of that size.
    let options = unsafe { growable::read(options, size, "options") };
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
    options: *const rankwire_socket_options,
    listener: Option<&mut *mut rankwire_listener>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe {
        rankwire_listener_adopt_sized(
            rankwire_socket_options::FIRST_SIZE,
            config,
            fd,
            options,
            listener,
        )
    }
}

/// What the macro `rankwire_listener_adopt` calls, with `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_listener_adopt_sized(
    size: usize,
    config: *const rankwire_config,
    fd: c_int,
    options: *const rankwire_socket_options,
    listener: Option<&mut *mut rankwire_listener>,
) -> c_int {
    // SAFETY: the caller passes a struct of that size.
    let options = unsafe { growable::read(options, size, "options") };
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
        let output = required(endpoint, "endpoint")?;
        let endpoint = handle::get(listener)?.acceptor.endpoint()?;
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
        let address = handle::get(listener)?.acceptor.address();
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
        let accepted = match patience {
            Some(patience) => object.acceptor.progress(&pause(settings, patience))?,
            None => Some(object.acceptor.accept(&settings.deadline())?),
        };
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
    boundary(|| write_wakeup(wakeup, handle::get(listener)?.acceptor.as_fd(), None))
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
        let next = || object.acceptor.take_finding();
        // SAFETY: the caller gave the callback for this.
        unsafe { show(std::iter::from_fn(next), callback, context) }
    })
}

/// Closes a listener. The sockets that it gave stay open.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_listener_close(listener: *mut rankwire_listener) -> c_int {
    handle::free(listener)
}

/// `listen` gives the listener, and its addresses if it has chosen them.
fn open(
    config: *const rankwire_config,
    options: Result<rankwire_socket_options>,
    output: Option<&mut *mut rankwire_listener>,
    listen: impl FnOnce(&Settings, &ListenOptions) -> Result<(Listener, Option<Vec<IpAddr>>)>,
) -> c_int {
    boundary(|| {
        let (options, output) = (options?, required(output, "listener")?);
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
        *output =
            handle::new(rankwire_listener { acceptor: Acceptor::new(listener, ips)?, settings });
        Ok(())
    })
}
