//! A rank's stay in its job: it names a rank that dies, and says how it has ended itself.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rankwire::socket::sync::{Condvar, ForkSafe, Mutex};
use rankwire::socket::{Generation, thread};
use rankwire::{Error, Group, Result};

use crate::error::report;
use crate::store::Bridge;

/// How long rank 0's store goes on for ranks that are a little behind.
const LINGER: Duration = Duration::from_secs(5);

/// Those that are to leave when the process exits.
static STAYING: ForkSafe<Vec<Arc<Member>>> = ForkSafe::new(Vec::new());

pub(super) struct Member {
    pub(super) group: Group,
    /// The store on this group, if PyTorch uses one.
    pub(super) bridge: OnceLock<Arc<Bridge>>,
    /// Whether a failure is still to be reported. It is held during the report, so an exit waits.
    is_watching: Mutex<bool>,
    watch_ended: Condvar,
    generation: Generation,
}

impl Member {
    pub(super) fn new(group: Group) -> Arc<Self> {
        let (bridge, is_watching, watch_ended) = Default::default();
        Arc::new(Self {
            group,
            bridge,
            is_watching,
            watch_ended,
            generation: Generation::current(),
        })
    }

    /// Has a thread report the group's failure as it happens, and stays until `leave` or the exit.
    pub(super) fn watch(self: &Arc<Self>) -> Result<()> {
        self.group.open_ring()?;
        static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HANDLER.swap(true, SeqCst) {
            leave_all_at_exit();
        }
        *self.is_watching.lock() = true;
        STAYING.with(|staying| staying.push(self.clone()));
        let member = self.clone();
        let watch = move || member.end_watch(member.group.watch_ring().err().as_ref());
        thread::spawn("rankwire-watch", watch).map(drop)
    }

    /// Reports `failure`, unless the watch has ended before.
    pub(super) fn end_watch(&self, failure: Option<&Error>) {
        if self.generation.is_inherited() {
            return;
        }
        let mut is_watching = self.is_watching.lock();
        if let (true, Some(failure)) = (*is_watching, failure) {
            report(failure);
        }
        *is_watching = false;
        self.watch_ended.notify_all();
    }

    /// Leaves the job. With a `reason`, the other ranks report it as this rank's failure, unless
    /// another rank's becomes known within `patience`.
    pub(super) fn leave(&self, reason: Option<&str>, patience: Duration) {
        if self.generation.is_inherited() {
            return;
        }
        let (mut is_watching, deadline) = (self.is_watching.lock(), Instant::now() + patience);
        while *is_watching && Instant::now() < deadline {
            self.watch_ended.wait_until(&mut is_watching, deadline);
        }
        drop(is_watching);
        self.end_watch(self.group.check().err().as_ref());
        if let Some(reason) = reason {
            self.group.abort(reason);
        }
        // Ranks may end in any order, so a peer or a store that has gone already is no failure.
        if let Some(bridge) = self.bridge.get() {
            bridge.settle(LINGER);
            let _ = bridge.store().close(LINGER);
        }
        let _ = self.group.close();
        STAYING.with(|staying| staying.retain(|member| !std::ptr::eq(&**member, self)));
    }
}

/// Python's `atexit` is not told the exit status, and comes before PyTorch's threads have ended.
#[allow(unsafe_code)]
fn leave_all_at_exit() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        // SAFETY: the handler ignores its argument, and Python never unloads an extension.
        unsafe { on_exit(leave_all, std::ptr::null_mut()) };
    }
    #[cfg(not(target_env = "gnu"))]
    {
        extern "C" fn with_no_status() {
            leave_all(0, std::ptr::null_mut());
        }
        // SAFETY: Python never unloads an extension.
        unsafe { nix::libc::atexit(with_no_status) };
    }
}

extern "C" fn leave_all(status: c_int, _: *mut c_void) {
    let staying = STAYING.with(|staying| staying.clone());
    if staying.iter().all(|member| member.generation.is_inherited()) {
        return;
    }
    let reason = (status != 0).then(|| format!("it exited with status {status}"));
    // The exiting thread's thread-local values are gone by now.
    let leaving = thread::spawn("rankwire-exit", move || {
        for member in staying.iter().rev() {
            member.leave(reason.as_deref(), Duration::ZERO);
        }
    });
    let _ = leaving.map(thread::JoinHandle::join);
}
