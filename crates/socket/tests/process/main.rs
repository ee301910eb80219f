//! Forks, signals and descriptor limits. Each test runs in a child, since they affect a process.
#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use rankwire_socket::*;
use rankwire_tests::sys;

#[track_caller]
fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
}

fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(20))
}

fn listen() -> (Listener, Dial) {
    let options = ListenOptions::new(Credentials::keyed(random_key()), SocketType::RAS);
    let listener = Listener::bind(&Bind::at(([127, 0, 0, 1], 0).into()), &options).unwrap();
    let endpoint = listener.endpoint([[127, 0, 0, 1].into()]).unwrap();
    (listener, Dial::to_endpoint(&endpoint, SocketType::RAS))
}

fn connect() -> (Listener, Connection, Connection) {
    let (mut listener, mut dial) = listen();
    let (mut dialled, mut accepted) = (None, None);
    while accepted.is_none() {
        dialled = dialled.or_else(|| dial.progress(&Deadline::now()).unwrap());
        accepted = listener.progress(&Deadline::after(Duration::from_millis(1))).unwrap();
    }
    (listener, dialled.unwrap(), accepted.unwrap())
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_child_has_dead_handles_harms_nothing_and_can_make_its_own() {
    assert_succeeds(sys::fork(|| {
        let before = open_descriptors();
        let ((mut listener, mut a, mut b), poller) = (connect(), Poller::new().unwrap());
        let (_waker, generation) = (Waker::new(&poller, 1).unwrap(), Generation::current());
        a.register(&poller, 2).unwrap();
        assert_succeeds(sys::fork(|| {
            assert_eq!(open_descriptors(), before);
            assert!(generation.is_inherited() && poller.is_inherited());
            // These take the numbers that the dead handles had.
            let (_own, mut c, mut d) = connect();
            let errors = [
                a.shutdown_write().unwrap_err(),
                a.read(&mut [0]).unwrap_err(),
                b.send(b"x", &soon()).unwrap_err(),
                listener.accept(&soon()).unwrap_err(),
                poller.wait(&mut Events::with_capacity(1), None).unwrap_err(),
            ];
            for error in errors {
                assert!(error.to_string().contains("before a fork"), "{error}");
            }
            drop(std::mem::replace(&mut a, connect().1));
            c.send(b"c", &soon()).unwrap();
            d.recv(&mut [0], &soon()).unwrap();
        }));
        assert!(!generation.is_inherited());
        a.send(b"a", &soon()).unwrap();
        b.recv(&mut [0], &soon()).unwrap();
    }));
}

#[test]
fn a_child_keeps_neither_a_port_nor_a_link_alive() {
    assert_succeeds(sys::fork(|| {
        let (listener, a, mut b) = connect();
        let address = listener.local_addr().unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        let forked = sys::fork(|| assert_eq!(far.read(&mut [0]).unwrap(), 0));
        let mut spawned = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        drop((listener, a));
        assert_eq!(b.recv(&mut [0], &soon()).unwrap_err().cause, Cause::PeerExited);
        TcpListener::bind(address).unwrap();
        near.shutdown(std::net::Shutdown::Both).unwrap();
        assert_succeeds(forked);
        spawned.kill().and_then(|()| spawned.wait()).unwrap();
    }));
}

#[test]
fn a_child_draws_other_nonces_than_its_parent() {
    assert_succeeds(sys::fork(|| {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        random_bytes::<1>();
        assert_succeeds(sys::fork(|| {
            std::io::Write::write_all(&mut far, &random_bytes::<16>()).unwrap()
        }));
        let mut childs = [0; 16];
        near.read_exact(&mut childs).unwrap();
        assert_ne!(childs, random_bytes());
    }));
}

#[test]
fn signals_change_no_deadline_and_there_is_no_sigpipe() {
    assert_succeeds(sys::fork(|| {
        sys::expose_to_signals();
        let victim = pthread_self();
        thread::spawn(move || {
            while pthread_kill(victim, Signal::SIGUSR1).is_ok() {
                thread::sleep(Duration::from_millis(1));
            }
        });
        let (mut listener, mut a, mut b) = connect();
        let (_mute, mut dial) = listen();
        let waits: [&mut dyn FnMut(&Deadline) -> Error; 3] = [
            &mut |deadline| listener.accept(deadline).unwrap_err(),
            &mut |deadline| dial.connect(deadline).unwrap_err(),
            &mut |deadline| a.recv(&mut [0], deadline).unwrap_err(),
        ];
        for wait in waits {
            let started = Instant::now();
            let error = wait(&Deadline::after(Duration::from_millis(100)));
            assert!((100..5000).contains(&started.elapsed().as_millis()), "{error}");
            assert_ne!(error.cause, Cause::System);
        }
        let data: Vec<u8> = (0..8 << 20).map(|i: u32| (i % 251) as u8).collect();
        let mut got = vec![0; data.len()];
        let ends =
            &mut [Transfer::new(&mut a, &data, &mut []), Transfer::new(&mut b, &[], &mut got)];
        complete(ends, &soon()).unwrap();
        assert!(got == data);
        drop(b);
        for _ in 0..3 {
            assert_eq!(a.send(&data, &soon()).unwrap_err().cause, Cause::PeerExited);
        }
    }));
}

#[test]
fn accepting_resumes_by_itself_once_a_descriptor_is_free() {
    assert_succeeds(sys::fork(|| {
        let ((mut listener, mut dial), poller) = (listen(), Poller::new().unwrap());
        listener.register(&poller, 1).unwrap();
        assert!(dial.progress(&Deadline::now()).unwrap().is_none());
        setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();

        let mut events = Events::with_capacity(4);
        poller.wait(&mut events, None).unwrap();
        events.iter().for_each(|event| listener.advance(Some(&event), Instant::now()));
        let finding = listener.take_finding().unwrap();
        assert!(
            finding.cause == Cause::FdsExhausted && finding.to_string().contains("limit of 64")
        );
        let retry = listener.deadline().unwrap();

        drop(hoard);
        listener.advance(None, retry - Duration::from_millis(1));
        assert!(!listener.has_pending(), "it must not spin");
        listener.advance(None, retry);
        assert!(listener.has_pending());
        dial.connect(&soon()).unwrap();
    }));
}

#[test]
fn the_soft_limit_is_raised_only_when_it_is_reached() {
    assert_succeeds(sys::fork(|| {
        setrlimit(Resource::RLIMIT_NOFILE, 64, 256).unwrap();
        let (listener, ..) = connect();
        let _stranger = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert_eq!(getrlimit(Resource::RLIMIT_NOFILE).unwrap().0, 64);
        let _many: Vec<_> = (0..100).map(|_| Poller::new().unwrap()).collect();
        assert_eq!(getrlimit(Resource::RLIMIT_NOFILE).unwrap().0, 256);
    }));
}

#[test]
fn many_rounds_leave_no_descriptor_behind() {
    assert_succeeds(sys::fork(|| {
        let before = open_descriptors();
        (0..200).for_each(|_| drop(connect()));
        assert_eq!(open_descriptors(), before);
    }));
}

#[test]
fn a_fork_during_the_first_use_leaves_the_child_working() {
    for _ in 0..200 {
        assert_succeeds(sys::fork(|| {
            let first_uses = [(); 2].map(|()| thread::spawn(Poller::new));
            assert_succeeds(sys::fork(|| drop(Poller::new().unwrap())));
            let pollers = first_uses.map(|thread| thread.join().unwrap().unwrap());
            assert_succeeds(sys::fork(|| assert!(pollers.iter().all(Poller::is_inherited))));
        }));
    }
}
