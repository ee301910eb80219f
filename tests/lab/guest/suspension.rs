//! Time for which a job is suspended does not count against its timeouts.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::signal::{Signal, kill};
use rankwire::store::Store;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(3);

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
                far.write_all(b"!").unwrap();
                far.read_exact(&mut [0]).unwrap();
                sender.send(b"!", &soon()).unwrap();
                store.set("key", "").unwrap();
                let _server = Store::serve(&later).unwrap();
                client.join().unwrap();
            });
        });
        drop(far);
        near.read_exact(&mut [0]).unwrap();
        for (pause, signal) in [(TIMEOUT / 7, Signal::SIGSTOP), (TIMEOUT, Signal::SIGCONT)] {
            thread::sleep(pause);
            kill(child, signal).unwrap();
        }
        thread::sleep(TIMEOUT / 10);
        near.write_all(b"!").unwrap();
        assert_succeeds(child);
    });
}
