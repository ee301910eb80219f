//! Typed sockets: a listener and a dial each give an established socket.

pub mod dial;
pub mod listener;
pub mod transfer;

use std::ffi::{c_char, c_int, c_void};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use rankwire::config::Setting;
use rankwire::socket::{Connection, Credentials, os_error};
use rankwire::{Error, JobKey, Result, Settings, SocketType};

use crate::argument::{Context, Later, descriptor, natural, required};
use crate::config::{config_of, rankwire_config};
use crate::error::boundary;
use crate::group::{rankwire_group, rankwire_link};
use crate::handle::{self, Slot};
use crate::request::{rankwire_request, start, step};

/// A socket type: finding ranks. The named types have NCCL's numbers, and a library may use others.
pub const RANKWIRE_SOCKET_BOOTSTRAP: u32 = 1;
/// A socket type: calls to a proxy.
pub const RANKWIRE_SOCKET_PROXY: u32 = 2;
/// A socket type: a TCP data plane.
pub const RANKWIRE_SOCKET_NET_SOCKET: u32 = 3;
/// A socket type: setting up an InfiniBand data plane.
pub const RANKWIRE_SOCKET_NET_IB: u32 = 4;
/// A socket type: health and status.
pub const RANKWIRE_SOCKET_RAS: u32 = 5;

/// A handshake in which both ends prove a key: an endpoint's, or RANKWIRE_JOB_KEY. With none set, a
/// listener makes a random one, and is dialled by its endpoint.
pub const RANKWIRE_HANDSHAKE_KEYED: c_int = 0;
/// Our handshake with no secret: whoever knows the magic is admitted.
pub const RANKWIRE_HANDSHAKE_MAGIC: c_int = 1;
/// NCCL's bare 12-byte handshake, to talk to real NCCL sockets.
pub const RANKWIRE_HANDSHAKE_NCCL: c_int = 2;

/// What both ends of a socket must agree on. Zero is the default of every field.
#[repr(C)]
pub struct rankwire_socket_options {
    /// What the connection is for.
    pub socket_type: u32,
    /// One of RANKWIRE_HANDSHAKE_.
    pub handshake: c_int,
    /// The number that the handshake starts with. 0 is NCCL_SOCKET_MAGIC, or else the handshake's own.
    pub magic: u64,
}

/// A listener's addresses and key. It leaves 32 bytes of a 128-byte handle free.
#[repr(C)]
pub struct rankwire_endpoint {
    /// Copy all of them: they are not text.
    pub bytes: [c_char; 96],
}

/// A stream whose other end has passed the handshake. Calls on one socket take turns, so to send
/// and receive at once, use one `rankwire_transfer` and not two threads.
pub struct rankwire_socket {
    pub(crate) connection: Slot<Connection>,
    pub(crate) settings: Arc<Settings>,
}

/// Is given a socket to keep, and the rank that opened it, by the number that it joined as. It runs
/// on any thread while the group's sockets wait, so it must return quickly, and call no group.
pub type rankwire_accept_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, socket: *mut rankwire_socket, rank: c_int)>;

/// Opens a new socket to `rank`, which takes it in `rankwire_accept_with`. On one host it is a Unix
/// socket. A dial that fails is diagnosed with that rank's help.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_connect(
    group: *mut rankwire_group,
    rank: c_int,
    socket_type: u32,
    socket: Option<&mut *mut rankwire_socket>,
) -> c_int {
    boundary(|| {
        let (group, socket) = (&handle::get(group)?.0, required(socket, "socket")?);
        let connection = group.connect(natural(rank, "rank")?, SocketType(socket_type))?;
        *socket = export(connection, &Arc::new(group.settings().clone()));
        Ok(())
    })
}

/// Starts `rankwire_connect`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_iconnect(
    group: *mut rankwire_group,
    rank: c_int,
    socket_type: u32,
    socket: *mut *mut rankwire_socket,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        // SAFETY: the caller lends the output to the request.
        let (group, socket) =
            (&handle::get(group)?.0, unsafe { Later::required(socket, "socket") }?);
        let dial = group.iconnect(natural(rank, "rank")?, SocketType(socket_type))?;
        let settings = Arc::new(group.settings().clone());
        Ok(step(dial, move |connection| socket.write(export(connection, &settings))))
    })
}

/// Gives `callback` every socket of this type that a rank opens to this one, starting with those
/// that have come already. With a NULL callback, later ones wait for the next callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_accept_with(
    group: *mut rankwire_group,
    socket_type: u32,
    callback: rankwire_accept_callback,
    context: *mut c_void,
) -> c_int {
    boundary(|| {
        let (group, socket_type) = (&handle::get(group)?.0, SocketType(socket_type));
        let Some(callback) = callback else { return group.stop_accepting(socket_type) };
        let (settings, context) = (Arc::new(group.settings().clone()), Context::new(context));
        group.accept_with(socket_type, move |connection, rank| {
            // SAFETY: the caller gave the callback for this.
            unsafe { callback(context.get(), export(connection, &settings), rank as c_int) }
        })
    })
}

/// Makes a socket of a copy of `fd`, a connected TCP or Unix stream, with no handshake. Under
/// RANKWIRE_ENCRYPT, TCP is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_socket_adopt(
    config: *const rankwire_config,
    fd: c_int,
    socket_type: u32,
    socket: Option<&mut *mut rankwire_socket>,
) -> c_int {
    boundary(|| {
        let (socket, settings) = (required(socket, "socket")?, config_of(config)?.load()?);
        // SAFETY: the caller keeps it open during the call.
        let fd = copy(unsafe { descriptor(fd) }?)?;
        let connection = settings.sockets().adopt(fd, SocketType(socket_type))?;
        *socket = export(connection, &Arc::new(settings));
        Ok(())
    })
}

/// Tells the addresses and the interface that a socket really uses.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_socket_get_link(
    socket: *const rankwire_socket,
    link: Option<&mut rankwire_link>,
) -> c_int {
    boundary(|| {
        let link = required(link, "link")?;
        *link = handle::get(socket)?.connection.with(|connection| {
            Ok(rankwire_link {
                local: (&connection.local_party()).into(),
                peer: (&connection.peer_party()).into(),
                encrypted: connection.is_encrypted().into(),
            })
        })?;
        Ok(())
    })
}

/// Tells the socket's descriptor, to poll. It stays the library's. Poll only after a progress call
/// has stopped short, since TLS may hold bytes that the descriptor does not show.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_socket_get_fd(
    socket: *const rankwire_socket,
    fd: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        let fd = required(fd, "fd")?;
        *fd = handle::get(socket)?
            .connection
            .with(|connection| Ok(connection.as_fd().as_raw_fd()))?;
        Ok(())
    })
}

/// Frees the handle, and gives the caller the descriptor. An encrypted socket is refused, and stays.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_socket_into_fd(
    socket: *mut rankwire_socket,
    fd: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        let (object, fd) = (handle::get(socket)?, required(fd, "fd")?);
        if object.connection.with(|connection| Ok(connection.is_encrypted()))? {
            return Err(Error::invalid("an encrypted socket has no bare descriptor to give"));
        }
        handle::take(socket)?;
        *fd = object.connection.take()?.into_fd()?.into_raw_fd();
        Ok(())
    })
}

/// Shuts down one direction or both. `how` is SHUT_RD, SHUT_WR or SHUT_RDWR.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_socket_shutdown(socket: *mut rankwire_socket, how: c_int) -> c_int {
    boundary(|| {
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return Err(Error::invalid(format!("how is {how}, which is no SHUT_ value"))),
        };
        handle::get(socket)?.connection.with(|connection| connection.shutdown(how))
    })
}

/// Closes a socket. A call that another thread is in goes on to its end: the cancel flag ends that.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_socket_close(socket: *mut rankwire_socket) -> c_int {
    handle::free(socket)
}

impl rankwire_socket_options {
    fn settings(&self, config: *const rankwire_config) -> Result<Arc<Settings>> {
        let config = config_of(config)?;
        let config = if self.magic == 0 {
            config
        } else {
            config.with(Setting::Magic, format_args!("{:#x}", self.magic))
        };
        config.load().map(Arc::new)
    }

    /// `key` is asked for only by a keyed handshake.
    fn credentials(
        &self,
        settings: &Settings,
        key: impl FnOnce() -> Result<JobKey>,
    ) -> Result<Credentials> {
        match self.handshake {
            RANKWIRE_HANDSHAKE_KEYED => settings.credentials(key()?),
            RANKWIRE_HANDSHAKE_MAGIC => settings.magic_credentials(),
            RANKWIRE_HANDSHAKE_NCCL => settings.nccl_credentials(),
            other => Err(Error::invalid(format!(
                "handshake is {other}, which is no RANKWIRE_HANDSHAKE_ value"
            ))),
        }
    }
}

pub(crate) fn copy(fd: BorrowedFd) -> Result<OwnedFd> {
    fd.try_clone_to_owned().map_err(|error| os_error("copy a descriptor", error))
}

fn export(connection: Connection, settings: &Arc<Settings>) -> *mut rankwire_socket {
    handle::new(rankwire_socket { connection: Slot::new(connection), settings: settings.clone() })
}
