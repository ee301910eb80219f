use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Instant;

use crate::*;

/// A port that refuses connections for as long as the socket lives.
fn closed_port() -> (socket2::Socket, SocketAddr) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&loopback().into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

#[test]
fn waits_for_a_listener_that_comes_late() {
    let ((listen, dial), (socket, address)) = (options(), closed_port());
    let mut dial = Dial::new([address.into()], &dial);
    assert_says(&dial.connect(&within(30)).unwrap_err(), Cause::Refused, "ECONNREFUSED");
    assert_eq!(dial.cause(Instant::now()), Some(Cause::Refused));
    let mut listener = Listener::adopt(socket.into(), &listen).unwrap();
    drive(&mut listener, &mut dial, 20_000).unwrap();
}

#[test]
fn counts_retries_as_nccl_does() {
    let (_socket, address) = closed_port();
    let counted = Retry::Counted { count: 3, sleep: Duration::from_millis(1) };
    for (retry, attempts) in [(Retry::Never, 1), (counted, 4)] {
        let mut dial = Dial::new([address.into()], &DialOptions { retry, ..options().1 });
        let error = dial.connect(&soon()).unwrap_err();
        assert_eq!((error.cause, error.evidence.attempts), (Cause::Refused, Some(attempts)));
    }
}

#[test]
fn races_past_targets_that_are_closed_mute_or_someone_else() {
    let (listen, dial) = options();
    let (_socket, closed) = closed_port();
    let mute = TcpListener::bind(loopback()).unwrap();
    let (_other, other_job) = tcp_listener(&options().0);
    let (mut listener, right) = tcp_listener(&ListenOptions { id: 7, ..listen });
    let targets =
        [Target::unix(&random_bytes::<16>()), closed.into(), mute.local_addr().unwrap().into()];
    let mut dial = Dial::new(targets, &DialOptions { caller: 3, wanted: 7, ..dial });
    dial.add_target(other_job.abreast());
    dial.add_target(right);
    let (dialled, accepted) = drive(&mut listener, &mut dial, 20_000).unwrap();
    assert_eq!((dialled.peer_id(), accepted.peer_id()), (7, 3));
    assert_eq!(dialled.peer_addr(), listener.local_addr());
    assert_eq!(dialled.interface().as_deref(), Some("lo"));
}

#[test]
fn leaves_a_slow_listener_one_connection() {
    let (listen, dial) = options();
    let (mut listener, target) = tcp_listener(&listen);
    let mut dial = Dial::new([target], &dial);
    assert_says(&dial.connect(&within(300)).unwrap_err(), Cause::NotAPeer, "no reply came");
    drive(&mut listener, &mut dial, 20_000).unwrap();
    assert_eq!(listener.report().seen, 1);
}

#[test]
fn both_ends_name_the_types_that_differ() {
    let (listen, dial) = options();
    let (mut listener, target) = tcp_listener(&listen);
    let mut dial = Dial::new([target], &DialOptions { socket_type: SocketType::NET_IB, ..dial });
    let dialler = drive(&mut listener, &mut dial, 20_000).unwrap_err();
    for error in [dialler, listener.accept(&soon()).unwrap_err()] {
        assert_says(&error, Cause::WrongType, "a net-ib connection");
        assert_says(&error, Cause::WrongType, "takes proxy connections");
    }
}

#[test]
fn both_ends_name_another_job() {
    let (listen, dial) = options();
    let credentials = dial.credentials.clone().with_magic(1);
    let others = [
        (options().1, "another job key"),
        (DialOptions { credentials, ..dial.clone() }, "another magic"),
        (DialOptions { wanted: 1, ..dial }, "not the one that was asked for"),
    ];
    for (other, text) in others {
        let (mut listener, target) = tcp_listener(&listen);
        let mut dial = Dial::new([target], &DialOptions { retry: Retry::Never, ..other });
        assert_says(&drive(&mut listener, &mut dial, 20_000).unwrap_err(), Cause::WrongJob, text);
        assert_says(&listener.accept(&within(20)).unwrap_err(), Cause::WrongJob, text);
    }
}

#[test]
fn says_what_answered_in_place_of_a_peer() {
    let replies: [(Option<&[u8]>, &str); 4] = [
        (Some(b"HTTP/1.1 400 Bad Request\r\n\r\n"), "an HTTP response"),
        (Some(b"\x1b[2J"), r"\x1b[2J"),
        (Some(b""), "closed with no reply"),
        (None, "our own hello"),
    ];
    for (reply, text) in replies {
        let server = TcpListener::bind(loopback()).unwrap();
        let target = server.local_addr().unwrap().into();
        let server = std::thread::spawn(move || {
            let (mut stream, mut hello) = (server.accept().unwrap().0, [0; 68]);
            stream.read_exact(&mut hello).unwrap();
            stream.write_all(reply.unwrap_or(&hello)).unwrap();
        });
        let mut dial = Dial::new([target], &DialOptions { retry: Retry::Never, ..options().1 });
        assert_says(&dial.connect(&soon()).unwrap_err(), Cause::NotAPeer, text);
        server.join().unwrap();
    }
}

#[test]
fn reaches_a_wildcard_listener_by_name_and_by_endpoint() {
    let (listen, dial) = options();
    let mut listener = Listener::bind(&Bind::everywhere(Port::Any), &listen).unwrap();
    let endpoint = listener.endpoint([loopback().ip()]).unwrap().to_bytes();
    let by_name = Dial::new([Target::name("localhost", listener.port())], &dial);
    let by_endpoint = Dial::to_endpoint(&Endpoint::from_bytes(&endpoint).unwrap(), TYPE);
    for mut dial in [by_name, by_endpoint] {
        let (dialled, accepted) = drive(&mut listener, &mut dial, 20_000).unwrap();
        assert_eq!(dialled.local_addr(), accepted.peer_addr());
    }
}

#[test]
fn a_dial_with_no_target_fails_at_once() {
    let error = Dial::new([], &options().1).connect(&Deadline::never()).unwrap_err();
    assert_eq!(error.cause, Cause::InvalidArgument);
}

#[test]
fn both_ends_name_another_wire_version() {
    let server = TcpListener::bind(loopback()).unwrap();
    let mut dial = Dial::new([server.local_addr().unwrap().into()], &options().1);
    assert!(dial.progress(&Deadline::now()).unwrap().is_none());
    let (mut newer, _) = server.accept().unwrap();
    newer.write_all(b"RKW!\x63\0").unwrap();
    assert_says(&dial.connect(&within(50)).unwrap_err(), Cause::WrongVersion, "version 99");

    let (mut listener, _) = tcp_listener(&options().0);
    let mut newer = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    newer.write_all(&[&b"rankwire\x02\0\0\0RKW?\x63\0"[..], &[0; 200]].concat()).unwrap();
    assert_says(&listener.accept(&within(50)).unwrap_err(), Cause::WrongVersion, "version 99");
    let mut reply = [0; 6];
    newer.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"RKW!\x03\0");
}

#[test]
fn a_dial_to_any_listener_learns_whose_it_is() {
    let (listen, dial) = options();
    let (mut listener, target) = unix_listener(&ListenOptions { id: 41, ..listen });
    let mut dial = Dial::new([target], &DialOptions { wanted: ANY_ID, ..dial });
    assert!(dial.progress(&Deadline::now()).unwrap().is_none() && dial.awaits_reply());
    assert_eq!(drive(&mut listener, &mut dial, 20_000).unwrap().0.peer_id(), 41);
}

#[test]
fn one_name_with_several_ports_reaches_the_one_that_listens() {
    let ((listen, dial), (_socket, closed)) = (options(), closed_port());
    let (mut listener, _) = tcp_listener(&listen);
    let named = |port| Target::name("localhost", port).with_family(false);
    let mut dial = Dial::new([closed.port(), listener.port()].map(named), &dial);
    drive(&mut listener, &mut dial, 20_000).unwrap();
    let error =
        Dial::new([named(closed.port())], &DialOptions { retry: Retry::Never, ..options().1 })
            .connect(&soon())
            .unwrap_err();
    assert_says(&error, Cause::Refused, &format!("localhost ({closed})"));
}
