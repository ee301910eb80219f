use std::io::Write;
use std::net::TcpStream;
use std::time::Instant;

use crate::*;

#[test]
fn strangers_get_one_finding_and_delay_nobody() {
    let (listen, dial) = options();
    let (mut listener, target) = tcp_listener(&listen);
    let connect = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    connect().write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    (0..12).for_each(|len| connect().write_all(&[0xff; 12][..len]).unwrap());
    let _silent: Vec<_> = (0..50).map(|_| connect()).collect();
    drive(&mut listener, &mut Dial::new([target], &dial), 20_000).unwrap();
    assert_says(&listener.take_finding().unwrap(), Cause::Stranger, "an HTTP request");
    assert!(listener.take_finding().is_none() && !listener.has_pending());
}

#[test]
fn the_nccl_dialect_is_never_a_fallback() {
    let nccl = Credentials::nccl(NCCL_MAGIC);
    let dial = DialOptions::new(nccl.clone(), TYPE);
    let (mut listener, target) = tcp_listener(&ListenOptions::new(nccl, TYPE));
    drive(&mut listener, &mut Dial::new([target], &dial), 20_000).unwrap();

    let keyed = Credentials::keyed(random_key()).with_magic(NCCL_MAGIC);
    let (mut listener, target) = tcp_listener(&ListenOptions::new(keyed, TYPE));
    let mut dialled = Dial::new([target], &dial).connect(&soon()).unwrap();
    dialled.send(b"ping", &soon()).unwrap();
    assert_says(&listener.accept(&within(20)).unwrap_err(), Cause::NotAPeer, "NCCL's bare");
}

#[test]
fn takes_any_type_if_given_none() {
    let (listen, dial) = options();
    let (mut listener, target) =
        unix_listener(&ListenOptions { types: vec![], same_user: true, ..listen });
    let dial = DialOptions { socket_type: SocketType(900), same_user: true, ..dial };
    let (_, accepted) = drive(&mut listener, &mut Dial::new([target], &dial), 20_000).unwrap();
    assert_eq!(accepted.socket_type(), SocketType(900));
}

#[test]
fn names_the_holder_of_a_port() {
    let listen = options().0;
    let (holder, _) = tcp_listener(&listen);
    let bind = |port| Listener::bind(&Bind { port, ..Bind::at(loopback()) }, &listen).unwrap_err();
    let pid = format!("(pid {}) listens", std::process::id());
    assert_says(&bind(Port::Exact(holder.port())), Cause::PortInUse, &pid);
    let range = Port::Range(holder.port()..=holder.port());
    assert_says(&bind(range), Cause::PortsExhausted, "RANKWIRE_PORT_RANGE");
}

#[test]
fn a_unix_name_has_one_holder_at_a_time() {
    let (name, listen) = (random_bytes::<16>(), options().0);
    let _holder = Listener::bind_unix(&name, &listen).unwrap();
    assert!(Listener::try_bind_unix(&name, &listen).unwrap().is_none());
    assert_eq!(
        Listener::bind_unix(&[b'x'; 200], &listen).unwrap_err().cause,
        Cause::InvalidArgument
    );
}

#[test]
fn a_probe_of_a_healthy_port_leaves_no_trace() {
    let (mut listener, _) = tcp_listener(&options().0);
    listener.probe(loopback().ip(), Instant::now()).unwrap();
    assert!(listener.progress(&within(20)).unwrap().is_none());
    let report = listener.report();
    assert_eq!((report.reaches_itself, report.seen, report.queued), (Some(true), 0, 0));
    assert!(listener.take_finding().is_none());
}
