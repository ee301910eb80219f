//! TLS 1.3 on a TCP connection, after its handshake has agreed on that.

mod keys;
mod session;

pub(crate) use self::keys::Keys;
pub(crate) use self::session::Session;
