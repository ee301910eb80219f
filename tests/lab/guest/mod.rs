//! rankwire as a guest in a process: its descriptors, its memory, its stderr and its forks.
//!
//! What needs a C program for its host, such as the log, is in `interop/c/guest.rs`.

mod descriptors;
mod forks;
mod memory;
mod settings;
mod suspension;
mod threads;

use std::thread;
use std::time::Duration;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use rankwire::socket::{
    Bind, Connection, Credentials, Deadline, Dial, ListenOptions, Listener, Port, random_key,
};
use rankwire::{Cause, Config, Result, SocketType};
use rankwire_tests::{TIME_LIMIT, in_own_process, sys};

const MEBIBYTES: usize = 4096;
const TYPE: SocketType = SocketType::NET_IB;

/// For a store or a group on this host alone, apart from those of other tests.
fn local() -> Config {
    let name = format!("guest {}", std::process::id());
    Config::isolated::<&str, &str>([]).interfaces("lo").name(&name).timeout(Some(TIME_LIMIT))
}

fn soon() -> Deadline {
    Deadline::after(TIME_LIMIT / 2)
}

/// The dialled end and the accepted end of a connection over loopback.
fn connected() -> (Connection, Connection) {
    let options = ListenOptions::new(Credentials::keyed(random_key()), TYPE);
    let mut listener = Listener::bind(&Bind::at(([127, 0, 0, 1], 0).into()), &options).unwrap();
    let endpoint = listener.endpoint([[127, 0, 0, 1].into()]).unwrap();
    thread::scope(|scope| {
        let dialled = scope.spawn(|| Dial::to_endpoint(&endpoint, TYPE).connect(&soon()));
        let accepted = listener.accept(&soon()).unwrap();
        (dialled.join().unwrap().unwrap(), accepted)
    })
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, cause: Cause, text: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.cause == cause && error.to_string().contains(text), "{error}");
}
