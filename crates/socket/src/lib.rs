//! Typed sockets with a keyed handshake, poll-based progress and diagnosed failures.
