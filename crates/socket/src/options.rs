//! What can be set on a listener and on a dial.

use std::io;
use std::time::Duration;

use rankwire_proto::handshake::Credentials;
use rankwire_proto::{Result, SocketType};
use socket2::{SockRef, TcpKeepalive};

use crate::SocketSettings;

/// Whom a [`Listener`](crate::Listener) admits.
#[derive(Clone, Debug)]
pub struct ListenOptions {
    /// The handshake, magic and key.
    pub credentials: Credentials,
    /// The socket types that it takes. Empty means any.
    pub types: Vec<SocketType>,
    /// The id that callers must ask for. 0 by default.
    pub id: u64,
    /// On a Unix socket, admit only processes of this user. Off by default.
    pub same_user: bool,
    /// For the connections that it accepts.
    pub tuning: Tuning,
    /// The user's settings, or why they cannot be used, which a TCP listener then fails with.
    pub settings: Result<SocketSettings>,
}

impl ListenOptions {
    /// Takes one socket type, under the user's [settings](SocketSettings::load) as they are now.
    pub fn new(credentials: Credentials, socket_type: SocketType) -> Self {
        Self::under(SocketSettings::load(), credentials, socket_type)
    }

    pub(crate) fn under(
        settings: Result<SocketSettings>,
        credentials: Credentials,
        socket_type: SocketType,
    ) -> Self {
        let DialOptions { credentials, tuning, settings, .. } =
            DialOptions::under(settings, credentials, socket_type);
        Self { credentials, types: vec![socket_type], id: 0, same_user: false, tuning, settings }
    }
}

/// How a [`Dial`](crate::Dial) introduces itself, and how long it goes on.
#[derive(Clone, Debug)]
pub struct DialOptions {
    /// The handshake, magic and key.
    pub credentials: Credentials,
    /// What the connection is for.
    pub socket_type: SocketType,
    /// Who is calling, which the listener learns. 0 by default.
    pub caller: u64,
    /// The id of the listener that is wanted, or [`ANY_ID`](crate::ANY_ID). 0 by default.
    pub wanted: u64,
    /// On a Unix socket, talk only to a process of this user. Off by default.
    pub same_user: bool,
    /// What follows a failed attempt.
    pub retry: Retry,
    /// For the connection that it makes.
    pub tuning: Tuning,
    /// The user's settings, or why they cannot be used, which a TCP dial then fails with.
    pub settings: Result<SocketSettings>,
}

impl DialOptions {
    /// The rest follows the user's [settings](SocketSettings::load) as they are now.
    pub fn new(credentials: Credentials, socket_type: SocketType) -> Self {
        Self::under(SocketSettings::load(), credentials, socket_type)
    }

    pub(crate) fn under(
        settings: Result<SocketSettings>,
        credentials: Credentials,
        socket_type: SocketType,
    ) -> Self {
        let (credentials, retry, tuning) = match &settings {
            Ok(settings) => (settings.with_magic(credentials), settings.retry, settings.tuning),
            Err(_) => (credentials, Retry::default(), Tuning::default()),
        };
        let (caller, wanted, same_user) = (0, 0, false);
        Self { credentials, socket_type, caller, wanted, same_user, retry, tuning, settings }
    }
}

/// What follows a failed attempt on a target. Silence is no failure: it lasts until the dial's
/// owner gives up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Retry {
    /// Try again with back-off and jitter, for as long as the dial is advanced.
    #[default]
    UntilDeadline,
    /// Give the target up. The dial fails when it has given up all of them.
    Never,
    /// As in NCCL: retry `count` times, after sleeping the retry's number times `sleep`.
    Counted {
        /// `NCCL_SOCKET_RETRY_CNT`
        count: u32,
        /// `NCCL_SOCKET_RETRY_SLEEP_MSEC`
        sleep: Duration,
    },
}

/// Settings of an established connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// `SO_RCVBUF` for TCP, or `None` to let the kernel tune it.
    pub receive_buffer: Option<usize>,
    /// `SO_SNDBUF` for TCP, or `None` to let the kernel tune it.
    pub send_buffer: Option<usize>,
    /// How long the peer's kernel may be silent before a waiting call counts the link as lost.
    /// 60 s by default.
    pub link_timeout: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { receive_buffer: None, send_buffer: None, link_timeout: Duration::from_secs(60) }
    }
}

impl Tuning {
    /// For a TCP socket that is not connected yet. Accepted sockets inherit it from their listener.
    pub(crate) fn apply(&self, socket: &SockRef) -> io::Result<()> {
        let fit = |size: usize| size.min(i32::MAX as usize);
        if let Some(size) = self.receive_buffer {
            socket.set_recv_buffer_size(fit(size))?;
        }
        if let Some(size) = self.send_buffer {
            socket.set_send_buffer_size(fit(size))?;
        }
        socket.set_tcp_nodelay(true)
    }

    /// Keepalives hold firewall state open, and let the other end hear from us while its own
    /// packets are lost. With the most probes that Linux allows, they end a link only after an
    /// outage of 30 link timeouts, or of two hours.
    pub(crate) fn keep_alive(&self, socket: &SockRef) -> io::Result<()> {
        const MAX_PROBES: u32 = 127;
        let every = Duration::from_secs((self.link_timeout.as_secs() / 4).clamp(1, 60));
        let keepalive = TcpKeepalive::new().with_time(every).with_interval(every);
        socket.set_tcp_keepalive(&keepalive.with_retries(MAX_PROBES))
    }
}
