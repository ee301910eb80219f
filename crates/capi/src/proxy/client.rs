//! The client's end of a proxy.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::time::Duration;

use rankwire::Result;
use rankwire::proxy::{Client, Handle, Op, Reply, Request};

use super::{RANKWIRE_MAX_FDS, rankwire_payload};
use crate::argument::{Later, malloc_copy, natural, required};
use crate::error::boundary;
use crate::group::rankwire_group;
use crate::growable::{self, Growable};
use crate::handle;
use crate::request::{rankwire_request, start};
use crate::socket::rankwire_socket;

/// One socket to a proxy, with any number of logical connections and of calls in flight. It has no
/// thread: it makes progress while some caller starts, polls or waits.
pub struct rankwire_client(Client);

/// One call to a proxy. It is copied when the call is made.
#[repr(C)]
pub struct rankwire_proxy_request {
    /// The logical connection, from its init's reply. 0 for an init.
    pub connection: u64,
    /// One of RANKWIRE_OP_, or the library's own.
    pub op: u32,
    /// What the handler is given.
    pub payload: rankwire_payload,
    /// The call's time limit, or 0 for RANKWIRE_TIMEOUT.
    pub limit_ms: c_int,
    /// For `rankwire_client_icall`: 1 lets it wait here for the next call or wait, so that many
    /// small calls share a system call.
    pub more: c_int,
}

/// What a call that succeeded gives. Its memory and descriptors are the caller's.
#[repr(C)]
pub struct rankwire_proxy_reply {
    /// The logical connection: a new one, if the call was an init.
    pub connection: u64,
    /// The handler's bytes, to free(3). NULL if there are none.
    pub data: *mut c_void,
    /// Their length.
    pub bytes: usize,
    /// The handler's descriptors, to close.
    pub fds: [c_int; RANKWIRE_MAX_FDS],
    /// How many there are.
    pub nfds: usize,
}

/// Gives a client for `rank`'s proxy. It dials on first use, over a Unix socket on the same host.
/// Clients for one rank share a socket, which the group keeps.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_client_of_rank(
    group: *mut rankwire_group,
    rank: c_int,
    client: Option<&mut *mut rankwire_client>,
) -> c_int {
    boundary(|| {
        let client = required(client, "client")?;
        *client =
            handle::new(rankwire_client(handle::get(group)?.0.proxy(natural(rank, "rank")?)?));
        Ok(())
    })
}

/// Makes a client on a socket to a proxy. It takes the socket, whose handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_client_on_socket(
    socket: *mut rankwire_socket,
    client: Option<&mut *mut rankwire_client>,
) -> c_int {
    boundary(|| {
        let (client, socket) = (required(client, "client")?, handle::consume(socket)?);
        let options = socket.settings.client_options();
        *client = handle::new(rankwire_client(Client::new(socket.connection.take()?, options)?));
        Ok(())
    })
}

/// Makes a call, and waits for its answer. With a NULL `reply`, the answer's content is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_client_call(
    client: *mut rankwire_client,
    call: *const rankwire_proxy_request,
    reply: *mut rankwire_proxy_reply,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { rankwire_client_call_sized(rankwire_proxy_request::FIRST_SIZE, client, call, reply) }
}

/// What the macro `rankwire_client_call` calls, with `sizeof *call`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_client_call_sized(
    size: usize,
    client: *mut rankwire_client,
    call: *const rankwire_proxy_request,
    reply: *mut rankwire_proxy_reply,
) -> c_int {
    // SAFETY: the caller lends the payload and the output.
    boundary(|| unsafe {
        deliver(
            send(client, &growable::read(call, size, "call")?, Client::call)?,
            &Later::new(reply),
        )
    })
}

/// Starts `rankwire_client_call`. Answers come in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_client_icall(
    client: *mut rankwire_client,
    call: *const rankwire_proxy_request,
    reply: *mut rankwire_proxy_reply,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe {
        rankwire_client_icall_sized(
            rankwire_proxy_request::FIRST_SIZE,
            client,
            call,
            reply,
            request,
        )
    }
}

/// What the macro `rankwire_client_icall` calls, with `sizeof *call`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_client_icall_sized(
    size: usize,
    client: *mut rankwire_client,
    call: *const rankwire_proxy_request,
    reply: *mut rankwire_proxy_reply,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        // SAFETY: the caller passes a struct of that size.
        let call = &unsafe { growable::read(call, size, "call") }?;
        let begin = if call.more != 0 { Client::queue } else { Client::start };
        // SAFETY: the caller lends the payload to this call, and the output to the request.
        let (mut pending, output) = unsafe { (send(client, call, begin)?, Later::new(reply)) };
        Ok(move |patience: Option<Duration>| {
            let reply = pending.wait_for(patience.unwrap_or(Duration::MAX))?;
            reply.map_or(Ok(false), |reply| deliver(reply, &output).map(|()| true))
        })
    })
}

/// Sends a call that gets no answer. The handler sees it before any later call of this client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_client_post(
    client: *mut rankwire_client,
    call: *const rankwire_proxy_request,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { rankwire_client_post_sized(rankwire_proxy_request::FIRST_SIZE, client, call) }
}

/// What the macro `rankwire_client_post` calls, with `sizeof *call`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_client_post_sized(
    size: usize,
    client: *mut rankwire_client,
    call: *const rankwire_proxy_request,
) -> c_int {
    // SAFETY: the caller lends the payload.
    boundary(|| unsafe { send(client, &growable::read(call, size, "call")?, Client::post) })
}

/// Tells a descriptor for an event loop, which stays the library's. Once the client has connected,
/// it is readable whenever polling a call may get further.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_client_get_fd(
    client: *const rankwire_client,
    fd: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        *required(fd, "fd")? = handle::get(client)?.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Frees a client. Once its socket has no other user, the proxy releases what is still open.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_client_free(client: *mut rankwire_client) -> c_int {
    handle::free(client)
}

/// # Safety
/// The payload's pointers are as the header says.
unsafe fn send<T>(
    client: *const rankwire_client,
    call: &rankwire_proxy_request,
    send: impl FnOnce(&Client, Request) -> Result<T>,
) -> Result<T> {
    // SAFETY: this function's contract.
    let (bytes, fds) = unsafe { call.payload.read() }?;
    let request = Request::new(Handle(call.connection), Op(call.op), bytes).with_fds(&fds);
    let request = match natural(call.limit_ms, "limit_ms")? {
        0 => request,
        ms => request.with_timeout(Duration::from_millis(ms.into())),
    };
    send(&handle::get(client)?.0, request)
}

fn deliver(reply: Reply, output: &Later<rankwire_proxy_reply>) -> Result<()> {
    if output.is_wanted() {
        let (data, nfds) = (malloc_copy(&reply.bytes)?, reply.fds.len());
        let mut fds = reply.fds.into_iter().map(IntoRawFd::into_raw_fd);
        let fds = std::array::from_fn(|_| fds.next().unwrap_or(-1));
        output.write(rankwire_proxy_reply {
            connection: reply.handle.0,
            data,
            bytes: reply.bytes.len(),
            fds,
            nfds,
        });
    }
    Ok(())
}
