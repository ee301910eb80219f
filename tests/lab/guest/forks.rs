//! Threads of ours, and forks beside them.

use std::fs;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rankwire::socket::thread::beside;
use rankwire::store::Store;
use rankwire::{Cancel, Group, UniqueId};
use rankwire_tests::Lab;

use super::*;

#[test]
fn a_child_can_work_whatever_the_parents_threads_were_doing() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    fn repeat(work: impl Fn() + Send + 'static) -> thread::JoinHandle<()> {
        thread::spawn(move || {
            while !IS_OVER.load(Relaxed) {
                work();
            }
        })
    }

    in_own_process(MEBIBYTES, || {
        let cancel = Cancel::new();
        let (flag, store) = (cancel.clone(), Store::serve(&local()).unwrap());
        let busy = [
            // The standard library's threads take a lock as they start and end.
            repeat(|| thread::spawn(|| ()).join().unwrap()),
            repeat(move || flag.clear()),
            repeat(move || assert_eq!(store.add("n", 0), Ok(0))),
        ];
        for _ in 0..150 {
            assert_succeeds(sys::fork(|| {
                nix::unistd::alarm::set(TIME_LIMIT.as_secs() as u32 / 2);
                let store = Store::serve(&local().cancel(cancel.clone())).unwrap();
                // This is how Python waits for a join or a close.
                let mut sum = Ok(0);
                beside("rankwire-call", || sum = store.add("n", 1), || ()).unwrap();
                assert_eq!(sum, Ok(1));
            }));
        }
        IS_OVER.store(true, Relaxed);
        busy.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn every_thread_of_ours_blocks_signals() {
    in_own_process(MEBIBYTES, || {
        let id = UniqueId::new(&local()).unwrap();
        let _join = Group::iinit(&local(), &id, 0, 2).unwrap();
        let _store = Store::serve(&local()).unwrap();
        assert_threads_block_signals(
            std::process::id(),
            &["rankwire", "rankwire-root", "rankwire-proxy"],
        );
    });
}

#[test]
#[ignore = "needs root"]
fn the_threads_that_resolve_names_block_signals() {
    let host = Lab::new().cluster(1).remove(0);
    // Each lookup then waits for a name server that says nothing.
    let _name_server = host.run(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    let check = host.rankwire("check --rank 0 --nranks 2 --root root.invalid:29500");
    // The root checks its own address, and the rank dials it.
    let rank = check.clone().env("RANKWIRE_JOB_KEY", "k").spawn();
    assert_threads_block_signals(rank.pid(), &["rankwire-dns"]);
    let rank = check.env("RANKWIRE_ADVERTISE", "me.invalid").spawn();
    assert_threads_block_signals(rank.pid(), &["rankwire-dns"]);
}

/// Waits until the process has a thread with each of these names.
fn assert_threads_block_signals(pid: u32, names: &[&str]) {
    let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGPIPE, libc::SIGUSR1];
    let wanted = wanted.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
    let mask_of = |name: &str| {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        // A program's main thread may have one of our names too.
        let others = tasks.filter(|task| task.file_name() != pid.to_string().as_str());
        let mut states =
            others.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        let status = states.find(|status| status.starts_with(&format!("Name:\t{name}\n")))?;
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigBlk:\t"))?, 16)
            .ok()
    };
    for name in names {
        let mut mask = None;
        rankwire_tests::wait_until(&format!("there is a thread {name}"), || {
            mask = mask_of(name);
            mask.is_some()
        });
        assert_eq!(mask.map(|mask| mask & wanted), Some(wanted), "{name}");
    }
}
