//! What the crate logs, and that a subscriber never runs under a reactor's lock.
#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankwire_proto::log;
use rankwire_socket::reactor::{Driven, Reactor};
use rankwire_socket::*;
use tracing::field::Field;
use tracing::{Metadata, Subscriber, span};

/// Gives each event of this crate, or of this test, to a closure.
struct Lines<F>(F);

impl<F: Fn(String) + Send + Sync + 'static> Subscriber for Lines<F> {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("rankwire_socket") || metadata.target() == module_path!()
    }

    fn event(&self, event: &tracing::Event) {
        event.record(&mut |_: &Field, message: &dyn Debug| self.0(format!("{message:?}")));
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        unreachable!("the crate makes no spans")
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// A state that logs each time that it advances.
struct Chatty;

impl Driven for Chatty {
    type Interest = ();

    const NAME: &'static str = "test";

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn advance(&mut self, _: &Events) {
        log::debug!("advanced");
    }

    fn flush(&mut self) {}
    fn drain_news(&mut self, _: impl FnMut(())) {}
    fn close(&mut self) {}
}

fn chatty() -> Arc<Reactor<Chatty>> {
    Arc::new(Reactor::new(Chatty, Poller::new().unwrap(), None).unwrap())
}

/// The lines that `work` logs on this thread. `on_line` runs in the subscriber.
fn lines_of(on_line: impl Fn() + Send + Sync + 'static, work: impl FnOnce()) -> Vec<String> {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let kept = lines.clone();
    let keep = move |line| {
        on_line();
        kept.lock().unwrap().push(line);
    };
    tracing::subscriber::with_default(Lines(keep), work);
    lines.lock().unwrap().clone()
}

#[test]
fn the_log_follows_a_dial_a_handshake_an_accept_and_a_close() {
    let credentials = Credentials::keyed(random_key());
    let listen = ListenOptions::new(credentials.clone(), SocketType::PROXY);
    let name = random_bytes::<16>();
    let mut dial =
        Dial::new([Target::unix(&name)], &DialOptions::new(credentials, listen.types[0]));
    let soon = Deadline::after(Duration::from_secs(20));
    let lines = lines_of(
        || (),
        || {
            assert!(dial.progress(&Deadline::now()).unwrap().is_none());
            let mut listener = Listener::bind_unix(&name, &listen).unwrap();
            let dialled = loop {
                assert!(listener.progress(&Deadline::now()).unwrap().is_none());
                if let Some(dialled) = dial.progress(&Deadline::now()).unwrap() {
                    break dialled;
                }
            };
            let mut accepted = listener.accept(&soon).unwrap();
            drop(dialled);
            assert_eq!(accepted.read(&mut [0]), Ok(Received::Closed));
        },
    );
    let mut rest = lines.iter();
    for step in [
        "failed: Connection refused (os error 111); next attempt in",
        ": listening on @",
        ": dialling @",
        ": connected, and the hello is sent",
        ": accepted from",
        ": answered the hello",
        ": the listener's reply proves the key",
        ": connected to @",
        ": admitted caller 0x0 for a proxy connection",
        ": closed",
        ": the peer has closed its end",
        ": closed",
    ] {
        assert!(rest.any(|line| line.contains(step)), "no {step:?} in its place in {lines:#?}");
    }
}

#[test]
fn a_subscriber_may_take_the_lock_of_the_reactor_that_logged() {
    let reactor = chatty();
    let again = reactor.clone();
    let lines = lines_of(
        move || drop(again.lock().unwrap()),
        || {
            let mut guard = reactor.lock().unwrap();
            log::debug!("before the wait");
            let until = Instant::now() + Duration::from_millis(5);
            assert_eq!(guard.wait((), Some(until), |_| None::<()>), Ok(None));
        },
    );
    assert_eq!(lines[..2], ["before the wait", "advanced"]);
}

#[test]
fn a_subscriber_that_panics_in_a_wait_breaks_the_reactor_down() {
    let reactor = chatty();
    let wait = || {
        let mut guard = reactor.lock().unwrap();
        log::debug!("before the wait");
        let _ = guard.wait((), Some(Instant::now() + Duration::from_secs(20)), |_| None::<()>);
    };
    assert!(catch_unwind(AssertUnwindSafe(|| lines_of(|| panic!("its own bug"), wait))).is_err());
    let error = reactor.lock().err().unwrap();
    assert_eq!(error.summary, "a thread has panicked inside this test");
}
