//! The socket core on loopback and Unix sockets, through its public API.
#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

mod acceptor;
mod connection;
mod dial;
mod encryption;
mod event_loop;
mod listener;

use std::net::SocketAddr;
use std::time::Duration;

use rankwire_socket::*;

const TYPE: SocketType = SocketType::PROXY;

fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(20))
}

fn within(millis: u64) -> Deadline {
    Deadline::after(Duration::from_millis(millis))
}

fn options() -> (ListenOptions, DialOptions) {
    let credentials = Credentials::keyed(random_key());
    (ListenOptions::new(credentials.clone(), TYPE), DialOptions::new(credentials, TYPE))
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn tcp_listener(options: &ListenOptions) -> (Listener, Target) {
    let listener = Listener::bind(&Bind::at(loopback()), options).unwrap();
    let target = Target::tcp(listener.local_addr().unwrap());
    (listener, target)
}

fn unix_listener(options: &ListenOptions) -> (Listener, Target) {
    let name = random_bytes::<16>();
    (Listener::bind_unix(&name, options).unwrap(), Target::unix(&name))
}

/// Drives both ends from this thread until the dial ends, or for `millis`.
fn drive(
    listener: &mut Listener,
    dial: &mut Dial,
    millis: u64,
) -> Result<(Connection, Connection)> {
    let (deadline, mut accepted, mut dialled) = (within(millis), None, None);
    while accepted.is_none() || dialled.is_none() {
        let now = std::time::Instant::now();
        if deadline.has_passed(now) {
            return Err(dial.diagnosis(now));
        }
        if dialled.is_none() {
            dialled = dial.progress(&Deadline::now())?;
        }
        if accepted.is_none() {
            accepted = listener.progress(&within(1))?;
        }
    }
    Ok((dialled.unwrap(), accepted.unwrap()))
}

/// A listener and a dial to it for each kind of connection: TCP, Unix, and TLS if it is built in.
fn kinds() -> Vec<(Listener, Dial)> {
    let (listen, dial) = options();
    let plain = [tcp_listener(&listen), unix_listener(&listen)];
    let plain = plain.map(|(listener, target)| (listener, Dial::new([target], &dial)));
    let encrypted = cfg!(feature = "tls").then(|| {
        let credentials = dial.credentials.clone().encrypted().unwrap();
        let (listener, target) = tcp_listener(&ListenOptions::new(credentials.clone(), TYPE));
        (listener, Dial::new([target], &DialOptions::new(credentials, TYPE)))
    });
    plain.into_iter().chain(encrypted).collect()
}

/// The dialled and the accepted end of each of the [`kinds`].
fn pairs() -> Vec<(Connection, Connection)> {
    let connect = |(mut listener, mut dial)| drive(&mut listener, &mut dial, 20_000).unwrap();
    kinds().into_iter().map(connect).collect()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8).collect()
}

#[track_caller]
fn assert_says(error: &Error, cause: Cause, text: &str) {
    assert!(error.cause == cause && error.to_string().contains(text), "{error}");
}
