//! Clients that have the key, and do not behave.

use rankwire_proto::proxy::{HEADER_LEN, Header, Kind};

use crate::*;

/// A socket with one logical connection, and no client to keep it in order.
struct Raw {
    connection: Connection,
    last: Header,
}

impl Raw {
    fn open(rig: &Rig) -> Self {
        let connection = rig.dial().connect(&Deadline::after(SOON)).unwrap();
        let mut raw = Self { connection, last: Header::new(Kind::Call, 0) };
        let init = raw.header(Op::INIT, 0);
        raw.send(&init);
        raw.last.handle = Handle(u64::from_le_bytes(*raw.answer().last_chunk().unwrap()));
        raw
    }

    fn header(&mut self, op: Op, len: usize) -> [u8; HEADER_LEN] {
        self.last = Header { op, len: len as u32, id: self.last.id + 1, ..self.last };
        self.last.encode()
    }

    fn send(&mut self, bytes: &[u8]) {
        self.connection.send(bytes, &Deadline::after(SOON)).unwrap();
    }

    /// The header of the next frame.
    fn answer(&mut self) -> [u8; HEADER_LEN] {
        let (mut header, deadline) = ([0; HEADER_LEN], Deadline::after(SOON));
        self.connection.recv(&mut header, &deadline).unwrap();
        let len = u32::from_le_bytes(*header[2..].first_chunk().unwrap());
        self.connection.recv(&mut vec![0; len as usize], &deadline).unwrap();
        header
    }
}

#[test]
fn one_that_stops_reading_is_served_no_further_and_loses_nothing() {
    for socket in [Socket::Unix, Socket::Tcp] {
        let (_service, rig) = Rig::start(socket);
        let (mut deaf, (client, handle)) = (Raw::open(&rig), rig.open());
        let requests: Vec<_> = (0..100).flat_map(|_| deaf.header(BIG, 0)).collect();
        deaf.send(&requests);
        (0..200).for_each(|_| assert_echoes(&client, handle));
        // All but one or two of the replies that were made are in the kernel's buffers.
        assert!(rig.calls.load(SeqCst) < 202 + 20);
        (0..100).for_each(|_| assert_eq!(deaf.answer()[0], Kind::Reply as u8));
    }
}

#[test]
fn one_that_sends_half_a_request_holds_nobody_up() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (client, handle) = rig.open();
    for sent in [1, HEADER_LEN - 1, HEADER_LEN, 100_000] {
        let mut raw = Raw::open(&rig);
        let request = [&raw.header(ECHO, MAX_MESSAGE)[..], &[0; 100_000]].concat();
        raw.send(&request[..sent]);
        assert_echoes(&client, handle);
        drop(raw);
        let release = rig.release();
        assert!(
            matches!(release.reason(), Reason::ClientLost(it) if it.cause == Cause::PeerExited)
        );
    }
}

#[test]
fn a_flood_takes_turns_with_the_others() {
    let (mut service, rig) = Rig::unspawned(Socket::Unix);
    let (mut flooder, (client, handle), rig) = std::thread::scope(|scope| {
        let opening = scope.spawn(move || (Raw::open(&rig), rig.open(), rig));
        while !opening.is_finished() {
            service.progress(Some(Duration::from_millis(1))).unwrap();
        }
        opening.join().unwrap()
    });
    flooder.last.kind = Kind::Post;
    let flood: Vec<_> = (0..5000).flat_map(|_| flooder.header(ECHO, 0)).collect();
    flooder.send(&flood);
    let mut call = client.start(bare(handle, ECHO)).unwrap();
    service.progress(Some(SOON)).unwrap();
    assert!(call.poll().unwrap().is_some());
    assert!(rig.calls.load(SeqCst) < 2000);
}

#[test]
fn a_request_past_the_limit_is_refused_at_its_header() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (mut raw, too_long) = (Raw::open(&rig), vec![0; MAX_MESSAGE + 1]);
    let header = raw.header(ECHO, too_long.len());
    raw.send(&header);
    assert_eq!(raw.answer()[0], Kind::Refusal as u8);
    let next = raw.header(ECHO, 0);
    raw.send(&too_long);
    raw.send(&next);
    assert_eq!(raw.answer()[0], Kind::Reply as u8);

    let (client, handle) = rig.open();
    assert_fails(client.call(Request::new(handle, ECHO, &too_long)), Cause::LimitExceeded, "bytes");
    let held = [0; 2].map(|_| client.start(Request::new(handle, DEFER, &too_long[1..])).unwrap());
    assert_fails(client.call(Request::new(handle, ECHO, b"x")), Cause::LimitExceeded, "unfinished");
    drop(held);
    assert_echoes(&client, handle);
}

#[test]
fn one_that_breaks_the_protocol_is_told_and_dropped() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (mut raw, (client, handle)) = (Raw::open(&rig), rig.open());
    raw.send(b"GET / HTTP/1.1\r\nHost: node0\r\n\r\n");
    assert_eq!(raw.answer()[0], Kind::Goodbye as u8);
    assert!(
        matches!(rig.release().reason(), Reason::ClientLost(it) if it.cause == Cause::NotAPeer)
    );
    assert_echoes(&client, handle);
}
