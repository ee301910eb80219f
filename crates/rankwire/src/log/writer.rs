//! Writes the log on a thread of its own, which lives only while there is something to write.
//!
//! A full pipe or a slow sink then holds up that thread alone. It blocks all signals, so a closed
//! pipe raises no SIGPIPE either.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankwire_socket::sync::{Condvar, ForkSafe, Mutex, MutexGuard};
use rankwire_socket::{Generation, thread};

use super::{Destination, Level, Record, destination};

/// With this much text waiting, further records are counted and dropped.
const MAX_QUEUED: usize = 1 << 20;
/// A warning is often a process's last word, so its thread waits until it is out. All such waits
/// share this allowance, which grows back by a hundredth of the time that passes.
const ALLOWANCE: Duration = Duration::from_millis(250);
const REFILL_DIVISOR: u32 = 100;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static CURRENT: ForkSafe<Option<Arc<Writer>>> = ForkSafe::new(None);

pub(super) struct Writer {
    generation: Generation,
    state: Mutex<State>,
    /// Signalled after each record.
    progress: Condvar,
}

struct State {
    queue: VecDeque<Record>,
    queued_bytes: usize,
    dropped: u64,
    /// How many records have been queued, and how many of those are out.
    posted: u64,
    written: u64,
    has_thread: bool,
    is_in_sink: bool,
    allowance: Duration,
    refilled: Instant,
}

impl Writer {
    /// This process's writer. A forked child gets a new one, with none of its parent's records.
    pub(super) fn get() -> Arc<Self> {
        CURRENT.with(|current| match current {
            Some(writer) if !writer.generation.is_inherited() => writer.clone(),
            _ => {
                // The parent's thread may have been changing it.
                std::mem::forget(current.take());
                current.insert(Arc::new(Self::new())).clone()
            }
        })
    }

    /// Queues a record. If it is urgent, this also waits for it, within the allowance.
    pub(super) fn post(self: &Arc<Self>, record: Record, is_urgent: bool) {
        let mut state = self.state.lock();
        if state.queued_bytes > MAX_QUEUED {
            state.dropped += 1;
            return;
        }
        state.push(record);
        if !is_urgent {
            return self.ensure_thread(&mut state);
        }
        let (started, patience) = (Instant::now(), state.allowance());
        self.wait_for_queue(&mut state, patience);
        state.allowance = state.allowance.saturating_sub(started.elapsed());
    }

    /// Waits a moment for the records so far.
    pub(super) fn flush(self: &Arc<Self>) {
        self.wait_for_queue(&mut self.state.lock(), FLUSH_PATIENCE);
    }

    /// Waits until a sink that is running now has returned.
    pub(super) fn wait_for_sink(&self) {
        let mut state = self.state.lock();
        let written = state.written;
        while state.is_in_sink && state.written == written {
            self.progress.wait(&mut state);
        }
    }

    fn new() -> Self {
        let state = Mutex::new(State {
            queue: VecDeque::new(),
            queued_bytes: 0,
            dropped: 0,
            posted: 0,
            written: 0,
            has_thread: false,
            is_in_sink: false,
            allowance: ALLOWANCE,
            refilled: Instant::now(),
        });
        Self { generation: Generation::current(), state, progress: Condvar::new() }
    }

    fn wait_for_queue(self: &Arc<Self>, state: &mut MutexGuard<State>, patience: Duration) {
        self.ensure_thread(state);
        let (wanted, deadline) = (state.posted, Instant::now() + patience);
        while state.has_thread && state.written < wanted && Instant::now() < deadline {
            self.progress.wait_until(state, deadline);
        }
    }

    /// If no thread can be started, the records wait for the next try.
    fn ensure_thread(self: &Arc<Self>, state: &mut State) {
        if !state.has_thread && !state.queue.is_empty() {
            let writer = self.clone();
            state.has_thread = thread::spawn("rankwire-log", move || writer.drain()).is_ok();
        }
    }

    fn drain(&self) {
        let mut state = self.state.lock();
        while let Some(record) = state.queue.pop_front() {
            state.queued_bytes -= record.text.len();
            if state.dropped > 0 {
                let text =
                    format!("{} log records were dropped", std::mem::take(&mut state.dropped));
                state.push(Record::new(Level::Warn, text));
            }
            let destination = destination();
            state.is_in_sink = matches!(destination, Destination::Sink(_));
            MutexGuard::unlocked(&mut state, || match destination {
                Destination::Stderr => write_to_stderr(record.line().as_bytes()),
                // The panic hook has reported a panic, and the log goes on.
                Destination::Sink(sink) => {
                    let _ = catch_unwind(AssertUnwindSafe(|| sink(record.level, &record.text)));
                }
                Destination::Prompt(sink) => sink(record.level, &record.text),
            });
            state.is_in_sink = false;
            state.written += 1;
            self.progress.notify_all();
        }
        state.has_thread = false;
    }
}

impl State {
    fn push(&mut self, record: Record) {
        self.queued_bytes += record.text.len();
        self.posted += 1;
        self.queue.push_back(record);
    }

    fn allowance(&mut self) -> Duration {
        let since = std::mem::replace(&mut self.refilled, Instant::now()).elapsed();
        self.allowance = ALLOWANCE.min(self.allowance + since / REFILL_DIVISOR);
        self.allowance
    }
}

/// Whether a write to stderr would be taken within `timeout`, or would fail.
pub(super) fn is_stderr_ready(timeout: PollTimeout) -> bool {
    let stderr = std::io::stderr();
    poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], timeout) == Ok(1)
}

/// One write, so that ranks that share a log do not cut into each other's lines. It goes past the
/// standard library's lock, which a forked child could inherit.
fn write_to_stderr(mut line: &[u8]) {
    while !line.is_empty() {
        match nix::unistd::write(std::io::stderr(), line) {
            Ok(written @ 1..) => line = &line[written..],
            Err(Errno::EAGAIN) if is_stderr_ready(PollTimeout::NONE) => {}
            Err(Errno::EINTR) => {}
            _ => return,
        }
    }
}
