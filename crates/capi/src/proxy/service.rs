//! The service's end of a proxy.

use std::ffi::{c_char, c_int};
use std::os::fd::AsFd;
use std::time::Duration;

use rankwire::proxy::{Control, Service, ServiceThread};
use rankwire::{Cause, Error, Result};

use super::handler::{Foreign, rankwire_handler};
use crate::argument::{self, natural, required, write_if_wanted};
use crate::error::boundary;
use crate::group::rankwire_group;
use crate::growable::{self, Growable};
use crate::handle::{self, Slot};
use crate::socket::listener::rankwire_listener;
use crate::socket::rankwire_socket;
use crate::wait::{patience, rankwire_wakeup, write_wakeup};

/// Runs a handler for any number of clients, none of which can hold up another.
pub struct rankwire_proxy {
    control: Control,
    driver: Driver,
}

enum Driver {
    Caller(Box<Slot<Service<Foreign>>>),
    Thread(ServiceThread),
}

/// Makes a proxy that runs on a thread of its own. It has no client until it is told whom to serve.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_proxy_start(
    handler: *const rankwire_handler,
    proxy: Option<&mut *mut rankwire_proxy>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { rankwire_proxy_start_sized(rankwire_handler::FIRST_SIZE, handler, proxy) }
}

/// What the macro `rankwire_proxy_start` calls, with `sizeof *handler`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_proxy_start_sized(
    size: usize,
    handler: *const rankwire_handler,
    proxy: Option<&mut *mut rankwire_proxy>,
) -> c_int {
    // SAFETY: the caller keeps the handler usable until it has freed the proxy.
    unsafe { open(handler, size, proxy, |service| service.spawn().map(Driver::Thread)) }
}

/// Makes a proxy that runs only inside `rankwire_proxy_progress`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_proxy_new(
    handler: *const rankwire_handler,
    proxy: Option<&mut *mut rankwire_proxy>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { rankwire_proxy_new_sized(rankwire_handler::FIRST_SIZE, handler, proxy) }
}

/// What the macro `rankwire_proxy_new` calls, with `sizeof *handler`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_proxy_new_sized(
    size: usize,
    handler: *const rankwire_handler,
    proxy: Option<&mut *mut rankwire_proxy>,
) -> c_int {
    // SAFETY: the caller keeps the handler usable until it has freed the proxy.
    unsafe {
        open(handler, size, proxy, |service| Ok(Driver::Caller(Box::new(Slot::new(service)))))
    }
}

/// Makes it this rank's proxy, for `group` and every other group of its join. To change proxies,
/// first call `rankwire_accept_with` with RANKWIRE_SOCKET_PROXY and a NULL callback.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_serve_group(
    proxy: *mut rankwire_proxy,
    group: *mut rankwire_group,
) -> c_int {
    boundary(|| handle::get(group)?.0.serve_proxy(&handle::get(proxy)?.control))
}

/// Serves whoever `listener` admits. The proxy takes the listener, whose handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_serve_listener(
    proxy: *mut rankwire_proxy,
    listener: *mut rankwire_listener,
) -> c_int {
    boundary(|| {
        handle::get(proxy)?.control.listen(handle::consume(listener)?.acceptor.take_listener()?);
        Ok(())
    })
}

/// Serves the client on `socket`, whom the handler sees as `peer`. The proxy takes the socket,
/// whose handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_serve_socket(
    proxy: *mut rankwire_proxy,
    socket: *mut rankwire_socket,
    peer: u64,
) -> c_int {
    boundary(|| {
        handle::get(proxy)?.control.adopt(handle::consume(socket)?.connection.take()?, peer);
        Ok(())
    })
}

/// Sleeps until there is work or `timeout_ms` has passed, and does one round of it. `*running` (if
/// not NULL) says whether the proxy goes on. RANKWIRE_WAIT has no time limit here.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_progress(
    proxy: *mut rankwire_proxy,
    timeout_ms: c_int,
    running: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        let patience = patience(timeout_ms)?;
        let goes_on = handle::get(proxy)?.driven()?.with(|service| service.progress(patience))?;
        write_if_wanted(running, goes_on.into());
        Ok(())
    })
}

/// Tells an event loop when to call `rankwire_proxy_progress`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_get_wakeup(
    proxy: *mut rankwire_proxy,
    wakeup: Option<&mut rankwire_wakeup>,
) -> c_int {
    boundary(|| {
        handle::get(proxy)?
            .driven()?
            .with(|service| write_wakeup(wakeup, service.as_fd(), service.deadline()))
    })
}

/// Finishes what is in flight, releases every connection, and ends. If that takes longer than
/// `limit_ms`, it aborts and fails.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_stop(proxy: *mut rankwire_proxy, limit_ms: c_int) -> c_int {
    boundary(|| {
        let (proxy, limit) =
            (handle::get(proxy)?, Duration::from_millis(natural(limit_ms, "limit_ms")?.into()));
        // This wakes a thread that sleeps in `progress`.
        proxy.control.stop();
        match &proxy.driver {
            Driver::Caller(service) => service.with(|service| service.stop(limit)),
            Driver::Thread(thread) => thread.stop(limit),
        }
    })
}

/// Releases every connection and ends, with no wait for any peer. Calls in flight fail with
/// RANKWIRE_ABORTED and `reason`, which may be NULL. A proxy with its own thread is waited for no
/// longer than 100 ms: if its handler is still blocked, the status is RANKWIRE_PEER_STALLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_proxy_abort(
    proxy: *mut rankwire_proxy,
    reason: *const c_char,
) -> c_int {
    // SAFETY: the caller passes a C string.
    boundary(|| handle::get(proxy)?.abort(&unsafe { argument::reason(reason) }))
}

/// Aborts the proxy unless it has ended, waits for its handler to return, and frees it. The
/// handler is not called after that.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_proxy_free(proxy: *mut rankwire_proxy) -> c_int {
    boundary(|| {
        let Some(proxy) = handle::take(proxy)? else { return Ok(()) };
        match (proxy.abort("its owner freed it"), &proxy.driver) {
            (Err(_), Driver::Thread(thread)) => thread.stop(Duration::MAX),
            (result, _) => result,
        }
    })
}

impl rankwire_proxy {
    fn driven(&self) -> Result<&Slot<Service<Foreign>>> {
        match &self.driver {
            Driver::Caller(service) => Ok(service),
            Driver::Thread(_) => Err(Error::invalid("this proxy is driven by its own thread")),
        }
    }

    fn abort(&self, reason: &str) -> Result<()> {
        // This wakes a thread that sleeps in `progress`.
        self.control.abort(reason);
        match &self.driver {
            Driver::Caller(service) => {
                if let Some(service) = &mut *service.lock() {
                    service.abort(reason);
                }
            }
            Driver::Thread(thread) if thread.abort(reason) => {}
            Driver::Thread(_) => {
                return Err(Error::new(
                    Cause::PeerStalled,
                    "the proxy's handler is blocked, and its thread will end when that returns",
                ));
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`growable::read`] and [`Foreign::new`].
unsafe fn open(
    handler: *const rankwire_handler,
    size: usize,
    output: Option<&mut *mut rankwire_proxy>,
    drive: impl FnOnce(Service<Foreign>) -> Result<Driver>,
) -> c_int {
    boundary(|| {
        let output = required(output, "proxy")?;
        // SAFETY: this function's contract.
        let service =
            Service::new(unsafe { Foreign::new(growable::read(handler, size, "handler")?) }?)?;
        let control = service.control().clone();
        *output = handle::new(rankwire_proxy { control, driver: drive(service)? });
        Ok(())
    })
}
