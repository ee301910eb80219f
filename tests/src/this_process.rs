//! For tests of what concerns a whole process: its signals, its limits and what it holds.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use crate::{Program, sys};

const IS_OWN_PROCESS: &str = "TEST_HAS_ITS_OWN_PROCESS";

/// What this process holds.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
    /// Bytes that are allocated.
    pub heap: usize,
    /// Bytes that are in memory.
    pub resident: usize,
}

impl Usage {
    /// As of now.
    pub fn now() -> Usage {
        let status = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kibibytes = resident.and_then(|text| text.trim_end_matches("kB").trim().parse().ok());
        Usage {
            descriptors: numbers_in("/proc/self/fd").len(),
            threads: numbers_in("/proc/self/task").len(),
            heap: sys::allocated(),
            resident: kibibytes.unwrap_or(0usize) << 10,
        }
    }
}

/// Runs the calling test again, alone in a process that may allocate `mebibytes`, where it calls
/// `test`. That must end within [`TIME_LIMIT`](crate::TIME_LIMIT).
#[track_caller]
pub fn in_own_process(mebibytes: usize, test: impl FnOnce()) {
    if env::var_os(IS_OWN_PROCESS).is_some() {
        return test();
    }
    let outcome = Program::new(env::current_exe().expect("this test's program"))
        .words("--include-ignored --nocapture --exact")
        .arg(thread::current().name().expect("a test's thread has its name"))
        .env(IS_OWN_PROCESS, "1")
        .under(&format!("prlimit --data={}", mebibytes << 20))
        .run();
    assert!(outcome.assert_ok().stdout.contains(" 1 passed"), "{outcome:?}");
    print!("{}", outcome.stdout);
}

/// Runs `work` while every thread of this process gets a signal each millisecond, and a SIGPIPE
/// would be fatal. Also gives how many times that was.
pub fn rain_signals<T>(work: impl FnOnce() -> T) -> (T, usize) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    sys::expose_to_signals();
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let rain = scope.spawn(|| {
            let shower = |_| {
                numbers_in("/proc/self/task").into_iter().for_each(sys::interrupt);
                thread::sleep(Duration::from_millis(1));
            };
            (0u64..).take_while(|_| !stopped.load(Ordering::Relaxed)).map(shower).count()
        });
        let stop = Stop(&stopped);
        let result = work();
        drop(stop);
        (result, rain.join().expect("signals can be sent"))
    })
}

fn numbers_in(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).expect("/proc is mounted").flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
