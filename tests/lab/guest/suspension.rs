//! Time for which a job is suspended does not count against its timeouts.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::signal::{Signal, kill};
use rankwire::Request;
use rankwire::store::Store;
use rankwire_tests::{Job, Lab, Strangers};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(3);

fn poll<T>(mut request: Request<T>) -> T {
    loop {
        match request.test().unwrap() {
            Some(value) => return value,
            None => thread::sleep(Duration::from_millis(20)),
        }
    }
}

#[test]
fn waits_outlast_a_suspension_that_is_longer_than_their_timeout() {
    in_own_process(MEBIBYTES, || {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let child = sys::fork(|| {
            let store = Store::serve(&local()).unwrap().with_timeout(TIMEOUT);
            let (later, (mut sender, mut receiver)) = (local().name("later"), connected());
            let later = later.timeout(Some(TIMEOUT)).job_key(&std::process::id().to_string());
            thread::scope(|scope| {
                scope.spawn(|| receiver.recv(&mut [0], &Deadline::after(TIMEOUT)).unwrap());
                scope.spawn(|| store.get("key").unwrap());
                let client = scope.spawn(|| Store::connect(&later).unwrap());
                // These two are away from the library nearly all the time.
                scope.spawn(|| poll(store.iget("key").unwrap()));
                let polling_client = scope.spawn(|| poll(Store::iconnect(&later).unwrap()));
                far.write_all(b"!").unwrap();
                far.read_exact(&mut [0]).unwrap();
                sender.send(b"!", &soon()).unwrap();
                store.set("key", "").unwrap();
                let _server = Store::serve(&later).unwrap();
                client.join().unwrap();
                polling_client.join().unwrap();
            });
        });
        drop(far);
        near.read_exact(&mut [0]).unwrap();
        suspend_past_the_timeout(child);
        near.write_all(b"!").unwrap();
        assert_succeeds(child);
    });
}

#[test]
#[ignore = "needs root"]
fn a_join_outlasts_a_suspension_that_is_longer_than_its_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(10);
    // Rank 0 is missing while the others dial its root, and rank 3 while the root waits.
    thread::scope(|scope| {
        for missing in [0, 3] {
            scope.spawn(move || {
                let hosts = Lab::new().cluster(2);
                let words = format!("--root 10.0.0.1:29500 --timeout {}", TIMEOUT.as_secs());
                let mut job = Job::check(&hosts, 2, &words);
                let late = job.ranks.remove(missing);
                let early = job.spawn();
                // A host with one rank has its Unix name, its port and the host's name.
                for (index, host) in (1..).zip(&hosts) {
                    Strangers::at(host, [10, 0, 0, index], 3);
                }
                early.iter().for_each(|rank| rank.signal(Signal::SIGSTOP));
                thread::sleep(TIMEOUT + TIMEOUT / 10);
                early.iter().for_each(|rank| rank.signal(Signal::SIGCONT));
                thread::sleep(TIMEOUT / 10);
                late.run().assert_ok();
                early.wait().iter().for_each(|rank| _ = rank.assert_ok());
            });
        }
    });
}

#[test]
fn a_named_join_that_waits_its_turn_outlasts_a_suspension() {
    in_own_process(MEBIBYTES, || {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let config = local().root(&free.to_string()).job_key(rankwire_tests::JOB_KEY);
        let holder = rankwire::Group::ijoin(&config.clone().name("first"), 0, 2).unwrap();
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let child = sys::fork(|| {
            far.write_all(b"!").unwrap();
            rankwire::Group::join(&config.name("second").timeout(Some(TIMEOUT)), 0, 1).unwrap();
        });
        near.read_exact(&mut [0]).unwrap();
        suspend_past_the_timeout(child);
        drop(holder);
        assert_succeeds(child);
    });
}

fn suspend_past_the_timeout(child: Pid) {
    for (pause, signal) in [(TIMEOUT / 7, Signal::SIGSTOP), (TIMEOUT, Signal::SIGCONT)] {
        thread::sleep(pause);
        kill(child, signal).unwrap();
    }
    thread::sleep(TIMEOUT / 10);
}
