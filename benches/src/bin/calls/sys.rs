//! The calls, through `librankwire.so`. `calls.c` makes them, and this loads it.

#![allow(unsafe_code, reason = "this is a binding")]

use std::ffi::{CStr, CString, c_int, c_void};
use std::process::Command;
use std::sync::LazyLock;

use rankwire::Group;
use rankwire_benches::output_folder;
use rankwire_tests::{built, repository};

use crate::plan::{Call, Rival, Style};

pub(crate) static LIBRARY: LazyLock<Library> = LazyLock::new(Library::build);

pub(crate) struct Library {
    make_id: unsafe extern "C" fn(*mut u8),
    open: unsafe extern "C" fn(*const u8, c_int) -> *mut c_void,
    run: unsafe extern "C" fn(*mut c_void, c_int, c_int, c_int, *mut u8, usize),
    close: unsafe extern "C" fn(*mut c_void),
}

pub(crate) struct C(*mut c_void);

impl Library {
    fn build() -> Self {
        let (root, object) = (repository(), output_folder().join("calls.so"));
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-shared", "-fPIC", "-I"]).arg(root.join("crates/capi/include"));
        cc.arg(root.join("benches/src/bin/calls/calls.c")).arg("-o").arg(&object);
        assert!(cc.status().expect("cc starts").success(), "cannot build calls.c");
        let [_, library] = [built::shared_library(), &object].map(|path| {
            let path =
                CString::new(path.as_os_str().as_encoded_bytes()).expect("a path has no NUL");
            // SAFETY: both are our own libraries, with no start-up code of their own.
            found(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) })
        });
        // SAFETY: calls.c defines these with the signatures of the fields.
        unsafe {
            Self {
                make_id: function(library, c"bench_make_id"),
                open: function(library, c"bench_open"),
                run: function(library, c"bench_run"),
                close: function(library, c"bench_close"),
            }
        }
    }
}

impl C {
    pub(crate) fn new(pair: &Group) -> rankwire::Result<Self> {
        let mut id = [0; 128];
        if pair.rank() == 0 {
            // SAFETY: it writes one id.
            unsafe { (LIBRARY.make_id)(id.as_mut_ptr()) };
        }
        pair.broadcast(0, &mut id)?;
        // SAFETY: it reads one id.
        Ok(Self(unsafe { (LIBRARY.open)(id.as_ptr(), pair.rank() as c_int) }))
    }
}

impl Rival for C {
    fn run(&mut self, call: Call, from: u32, data: &mut Vec<u8>) {
        // The numbers of `enum call` in calls.c.
        let (call, style) = match call {
            Call::Barrier(style) => (0, style),
            Call::Broadcast(style) => (1, style),
            Call::Allgather(style) => (2, style),
            Call::Allgatherv(style) => (3, style),
            Call::Alltoall(style) => (4, style),
            Call::Message(style) => (5, style),
            Call::Socket => (6, Style::Blocking),
            Call::Proxy => (7, Style::Blocking),
            Call::Split => (8, Style::Blocking),
            Call::Among => (9, Style::Blocking),
            Call::Shrink => (10, Style::Blocking),
            Call::Grow => (11, Style::Blocking),
            Call::Init => (12, Style::Blocking),
            Call::Select => (13, Style::Blocking),
        };
        let as_request = matches!(style, Style::Request).into();
        // SAFETY: the state is open, and the buffer is this long.
        unsafe {
            (LIBRARY.run)(self.0, call, as_request, from as c_int, data.as_mut_ptr(), data.len())
        }
    }
}

impl Drop for C {
    fn drop(&mut self) {
        // SAFETY: the state is open, and is not used again.
        unsafe { (LIBRARY.close)(self.0) }
    }
}

/// # Safety
/// `library` is loaded, and `F` is the type of a pointer to its function `name`.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
    // SAFETY: this function's contract.
    unsafe { std::mem::transmute_copy(&found(libc::dlsym(library, name.as_ptr()))) }
}

fn found(address: *mut c_void) -> *mut c_void {
    // SAFETY: after a failure, dlerror gives a C string.
    assert!(!address.is_null(), "{:?}", unsafe { CStr::from_ptr(libc::dlerror()) });
    address
}
