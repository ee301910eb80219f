//! What runs out or goes wrong on one host: ports, descriptors and the accept queue.

use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use super::*;

fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

#[test]
#[ignore = "needs root"]
fn any_port_stays_out_of_the_node_ports() {
    let host = Lab::new().host("a");
    let bind = |port| host.run(|| Listener::bind(&Bind::everywhere(port), &options().0)).unwrap();
    for range in ["29000 33000", "30000 32767"] {
        host.sysctl("net.ipv4.ip_local_port_range", range);
        let listeners: Vec<_> = (0..50).map(|_| bind(Port::Any)).collect();
        assert!(listeners.iter().all(|listener| !(30000..=32767).contains(&listener.port())));
    }
    let listeners = [(); 3].map(|()| bind(Port::Range(32766..=32768)));
    assert_eq!(listeners[0].port(), 32768);
    assert_eq!(bind(Port::FirstFree(vec![32768, 7001, 7002])).port(), 7001);
}

#[test]
#[ignore = "needs root"]
fn a_dial_that_connects_to_itself_keeps_the_port_free() {
    for credentials in [Credentials::keyed(random_key()), Credentials::nccl(NCCL_MAGIC)] {
        let host = Lab::new().host("a");
        host.sysctl("net.ipv4.ip_local_port_range", "40000 40000");
        let mut dial =
            Dial::new([loopback(40000).into()], &DialOptions::new(credentials.clone(), TYPE));
        let error = host.run(|| dial.connect(&within(0.2))).unwrap_err();
        assert_says(&error, Cause::Refused, "connected to itself");
        let listen = ListenOptions::new(credentials, TYPE);
        let mut listener =
            host.run(|| Listener::bind(&Bind::at(loopback(40000)), &listen)).unwrap();
        host.sysctl("net.ipv4.ip_local_port_range", "40001 50000");
        let dialled = host.spawn(move || dial.connect(&soon()));
        listener.accept(&soon()).unwrap();
        dialled.join().unwrap().unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn ports_run_out() {
    let host = Lab::new().host("a");
    host.sysctl("net.ipv4.ip_local_port_range", "40000 40003");
    let _server = host.run(|| TcpListener::bind(loopback(7000))).unwrap();
    let _held = [(); 4].map(|()| host.run(|| TcpStream::connect(loopback(7000))).unwrap());
    for words in ["dial 127.0.0.1:7000 --timeout 0.3", "listen 127.0.0.1:0"] {
        let outcome = host.rankwire(words).run();
        outcome.assert_cause("ports-exhausted").assert_mentions("40000-40003");
        assert!(outcome.json()["diagnosis"]["evidence"]["attempts"].as_u64().unwrap_or(0) < 60);
    }
}

#[test]
#[ignore = "needs root"]
fn descriptors_run_out_only_at_the_hard_limit() {
    let host = Lab::new().host("a");
    let run = |words: &str, limit: &str| {
        host.rankwire(&format!("{words} 0.0.0.0:7000"))
            .under(&format!("prlimit --nofile={limit}"))
            .spawn()
    };
    let (listener, dial) = (run("listen --timeout 1", "4:4"), run("dial --timeout 1", "64:64"));
    listener.wait().assert_cause("fds-exhausted").assert_mentions("limit of 4");
    drop(dial);
    let (listener, dial) = (run("listen", "4:64"), run("dial", "64:64"));
    listener.wait().assert_ok();
    dial.wait().assert_ok();
}

#[test]
#[ignore = "needs root"]
fn a_thousand_silent_strangers_fit_in_a_quarter_of_the_descriptors() {
    let host = Lab::new().host("a");
    let listener = host.rankwire("listen 127.0.0.1:7000").under("prlimit --nofile=128:128").spawn();
    let connect = || host.run(|| TcpStream::connect(loopback(7000)));
    rankwire_tests::wait_until("it listens", || connect().is_ok());
    // In two waves, to stay within this process's own soft limit.
    let wave = || {
        host.run(|| {
            (0..500).map(|_| TcpStream::connect(loopback(7000)).unwrap()).collect::<Vec<_>>()
        })
    };
    drop(wave());
    let _silent = wave();
    let open = || std::fs::read_dir(format!("/proc/{}/fd", listener.pid())).unwrap().count();
    rankwire_tests::wait_until("the cap is reached", || open() >= 32);
    assert!(open() <= 32 + 10, "{}", open());
    host.rankwire("dial 127.0.0.1:7000").run().assert_ok();
    assert_eq!(listener.wait().assert_ok().findings("stranger").len(), 1);
}

#[test]
#[ignore = "needs root"]
fn an_overflowing_queue_loses_no_dial_and_admits_none_twice() {
    const DIALS: u64 = 200;
    let host = Lab::new().host("a");
    host.sysctl("net.core.somaxconn", "8");
    let (listen, options) = options();
    host.run(|| {
        let mut listener = Listener::bind(&Bind::at(loopback(7000)), &listen).unwrap();
        let dial =
            |caller| Dial::new([loopback(7000).into()], &DialOptions { caller, ..options.clone() });
        let mut dials: Vec<_> = (0..DIALS).map(dial).collect();
        let (mut dialled, mut callers, deadline) = (Vec::new(), Vec::new(), soon());
        while callers.len() < DIALS as usize {
            assert!(!deadline.has_passed(Instant::now()), "{}", dials[0].diagnosis(Instant::now()));
            dials.retain_mut(|dial| {
                dial.progress(&Deadline::now()).unwrap().map(|c| dialled.push(c)).is_none()
            });
            while let Some(connection) = listener.progress(&within(0.001)).unwrap() {
                callers.push(connection.peer_id());
            }
        }
        callers.sort_unstable();
        assert_eq!(callers, Vec::from_iter(0..DIALS));
        assert_says(&listener.take_finding().unwrap(), Cause::BacklogOverflow, "it holds 8");
    });
}

#[test]
#[ignore = "needs root"]
fn a_unix_socket_can_be_kept_to_one_user() {
    const NOBODY: u32 = 65534;
    let host = Lab::new().host("a");
    let (listen, dial) = options();
    for (listener_checks, text) in [(true, "uid 65534"), (false, "uid 0")] {
        let listen = ListenOptions { same_user: listener_checks, ..listen.clone() };
        let dial = DialOptions { same_user: !listener_checks, retry: Retry::Never, ..dial.clone() };
        let mut listener = host.run(|| Listener::bind_unix(text.as_bytes(), &listen)).unwrap();
        let dialled = host.spawn(move || {
            become_user(NOBODY);
            Dial::new([Target::unix(text.as_bytes())], &dial).connect(&soon())
        });
        while !dialled.is_finished() {
            assert!(listener.progress(&within(0.01)).unwrap().is_none());
        }
        assert_says(&dialled.join().unwrap().unwrap_err(), Cause::WrongJob, text);
    }
}

/// Changes the user of this thread alone.
fn become_user(uid: u32) {
    rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid)).unwrap();
}
