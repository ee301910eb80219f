//! Threads of ours, and forks beside them.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rankwire::store::Store;
use rankwire::{Cancel, Group, UniqueId};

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
                assert_eq!(store.add("n", 1), Ok(1));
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
        let blocked = || -> Vec<u64> {
            let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
            let states =
                tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
            let ours = states.filter(|status| status.starts_with("Name:\trankwire"));
            let mask = |status: String| {
                let line = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
                u64::from_str_radix(line, 16).unwrap()
            };
            ours.map(mask).collect()
        };
        rankwire_tests::wait_until("three threads have their names", || blocked().len() >= 3);
        let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGPIPE, libc::SIGUSR1];
        let wanted = wanted.iter().fold(0, |mask, signal| mask | 1 << (signal - 1));
        assert!(blocked().iter().all(|mask| mask & wanted == wanted), "{:x?}", blocked());
    });
}
