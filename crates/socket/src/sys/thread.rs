//! Bare pthreads.
//!
//! The standard library's threads take a process-wide lock as they start and end. A child that is
//! forked at such a moment can never start one.

use std::ffi::{CString, c_void};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Generation;

/// The same as the standard library's.
const STACK_SIZE: usize = 2 << 20;

/// A thread of ours. Dropping this leaves it running.
#[derive(Debug)]
pub struct JoinHandle {
    id: libc::pthread_t,
    generation: Generation,
}

// SAFETY: a thread's id may be used on any thread. On musl it is a pointer, which is never followed.
unsafe impl Send for JoinHandle {}
// SAFETY: as for `Send`.
unsafe impl Sync for JoinHandle {}

struct Start {
    name: CString,
    run: Box<dyn FnOnce() + Send>,
}

impl JoinHandle {
    pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let generation = Generation::current();
        let start =
            Box::into_raw(Box::new(Start { name: CString::new(name)?, run: Box::new(run) }));
        let (mut id, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before use. A thread that is created fills in `id`
        // and owns `start`, which otherwise is still ours.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_SIZE);
            let errno =
                libc::pthread_create(id.as_mut_ptr(), attributes.as_ptr(), enter, start.cast());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            if errno != 0 {
                drop(Box::from_raw(start));
                return Err(io::Error::from_raw_os_error(errno));
            }
            Ok(Self { id: id.assume_init(), generation })
        }
    }

    /// Waits for the thread to end. On that thread itself, or in a forked child, it returns at once.
    pub fn join(self) {
        // SAFETY: this only reads the calling thread's id.
        if self.generation.is_inherited() || self.id == unsafe { libc::pthread_self() } {
            return;
        }
        // SAFETY: the thread is of this process, and is joined or detached only by this handle.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).id, std::ptr::null_mut()) };
    }
}

/// Runs `work` on a new thread, and `meanwhile` on this one. It returns or unwinds only once both
/// have ended, so `work` may borrow.
pub fn beside<'a, R>(
    name: &str,
    work: impl FnOnce() + Send + 'a,
    meanwhile: impl FnOnce() -> R,
) -> crate::Result<R> {
    struct JoinOnDrop(Option<JoinHandle>);
    impl Drop for JoinOnDrop {
        fn drop(&mut self) {
            if let Some(thread) = self.0.take() {
                thread.join();
            }
        }
    }

    let work: Box<dyn FnOnce() + Send + 'a> = Box::new(work);
    // SAFETY: only the lifetime changes. `spawn` drops `work` if it fails, and otherwise the thread
    // is joined before this function ends. In a forked child there is no such thread.
    let work: Box<dyn FnOnce() + Send> = unsafe { std::mem::transmute(work) };
    let _thread = JoinOnDrop(Some(crate::thread::spawn(name, work)?));
    Ok(meanwhile())
}

impl Drop for JoinHandle {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: as in `join`.
            unsafe { libc::pthread_detach(self.id) };
        }
    }
}

extern "C" fn enter(start: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` made this from a box, and has given it to this thread alone.
    let Start { name, run } = *unsafe { Box::from_raw(start.cast::<Start>()) };
    let _ = nix::sys::prctl::set_name(&name);
    // The panic hook has reported a panic already, and unwinding any further would abort.
    let _ = catch_unwind(AssertUnwindSafe(run));
    std::ptr::null_mut()
}
