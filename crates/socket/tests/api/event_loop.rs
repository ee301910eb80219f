use std::time::Instant;

use crate::*;

const LISTENER: u64 = 1;
const DIALLED: u64 = 2;
const ACCEPTED: u64 = MAX_KEY;

fn next_events(poller: &Poller) -> Vec<Event> {
    let mut events = Events::with_capacity(8);
    poller.wait(&mut events, Some(Duration::from_secs(20))).unwrap();
    assert!(!events.is_empty(), "an event was lost");
    events.iter().collect()
}

/// Sends `data` and closes, driven by events alone, and gives what arrived.
fn relay(mut listener: Listener, mut dial: Dial, data: &[u8]) -> Vec<u8> {
    let poller = Poller::new().unwrap();
    listener.register(&poller, LISTENER).unwrap();
    dial.register(&poller, DIALLED).unwrap();
    let mut dialled = dial.advance(None, Instant::now()).unwrap();
    let (mut accepted, mut unsent, mut got) = (None::<Connection>, data, Vec::new());
    loop {
        for event in next_events(&poller) {
            match (event.key(), &mut dialled) {
                (LISTENER, _) => listener.advance(Some(&event), Instant::now()),
                (DIALLED, None) => dialled = dial.advance(Some(&event), Instant::now()).unwrap(),
                (DIALLED, Some(connection)) => connection.handle_event(&event),
                _ => accepted.as_mut().unwrap().handle_event(&event),
            }
        }
        if let Some(connection) = &mut dialled {
            unsent = &unsent[connection.write(unsent).unwrap()..];
            if unsent.is_empty() {
                connection.shutdown_write().unwrap();
            }
        }
        if let Some(mut connection) = listener.take_connection() {
            connection.register(&poller, ACCEPTED).unwrap();
            accepted = Some(connection);
        }
        while let Some(connection) = &mut accepted {
            got.reserve(4096);
            match connection.read_buf(&mut got).unwrap() {
                Received::Bytes(_) => {}
                Received::Blocked => break,
                Received::Closed => return got,
            }
        }
    }
}

#[test]
fn no_byte_or_close_that_follows_the_proof_is_lost() {
    for data in [0, 1, 16 << 20].map(pattern) {
        for (listener, dial) in kinds() {
            assert!(relay(listener, dial, &data) == data);
        }
    }
}

#[test]
fn a_connection_moves_between_pollers_with_its_unread_bytes() {
    let (first, second) = (Poller::new().unwrap(), Poller::new().unwrap());
    for (mut a, mut b) in pairs() {
        b.register(&first, 5).unwrap();
        a.send(b"x", &soon()).unwrap();
        b.register(&second, 6).unwrap();
        assert_eq!(next_events(&second)[0].key(), 6);
        let mut events = Events::with_capacity(1);
        first.wait(&mut events, Some(Duration::ZERO)).unwrap();
        assert!(events.is_empty());
        assert_eq!(b.register(&first, MAX_KEY + 1).unwrap_err().cause, Cause::InvalidArgument);
    }
}

#[test]
fn cancel_wakes_a_subscribed_poller_each_time() {
    let (poller, cancel) = (Poller::new().unwrap(), Cancel::new());
    let waker = Waker::new(&poller, 9).unwrap();
    cancel.subscribe(&waker);
    for _ in 0..2 {
        std::thread::scope(|scope| {
            scope.spawn(|| cancel.set());
            assert_eq!(next_events(&poller)[0].key(), 9);
        });
        cancel.clear();
    }
}
