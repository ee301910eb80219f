//! The key-value store.

use std::ffi::{CStr, c_char, c_int, c_void};

use rankwire::Result;
use rankwire::store::Store;

use crate::argument::{Later, items, malloc_copy, required, write_if_wanted};
use crate::config::{config_of, rankwire_config};
use crate::error::boundary;
use crate::group::rankwire_group;
use crate::handle;
use crate::request::{rankwire_request, start, step};
use crate::wait::patience;

/// A client of a key-value store with the semantics of PyTorch's. In the process that serves the
/// store, it also keeps that going. Any thread may make any call, and one that waits holds up no
/// other. A key is any C string. A wait that times out is RANKWIRE_PEER_STALLED, and names the keys.
pub struct rankwire_store(Store);

/// A value from a store.
#[repr(C)]
pub struct rankwire_value {
    /// The caller's, to free(3). NULL if it is empty. No NUL is added.
    pub data: *mut c_void,
    /// Its length.
    pub bytes: usize,
}

/// Opens a new, empty store, which rank 0 serves. Every rank of `group` does so, in the same order.
/// A failure of the group fails its calls.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_store_open(
    group: *mut rankwire_group,
    store: Option<&mut *mut rankwire_store>,
) -> c_int {
    make(store, || Store::open(&handle::get(group)?.0))
}

/// Serves a new, empty store with no group, at RANKWIRE_ROOT or else for this host alone.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_store_serve(
    config: *const rankwire_config,
    store: Option<&mut *mut rankwire_store>,
) -> c_int {
    make(store, || Store::serve(&config_of(config)?))
}

/// Connects to a store that some process serves under the same root, key and name, or will within
/// RANKWIRE_TIMEOUT.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_store_connect(
    config: *const rankwire_config,
    store: Option<&mut *mut rankwire_store>,
) -> c_int {
    make(store, || Store::connect(&config_of(config)?))
}

/// Sets a key, and returns once that is sent. This client's later calls see it, and so does any
/// client that waits for the key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_set(
    store: *mut rankwire_store,
    key: *const c_char,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller passes a C string, and lends the bytes.
    unsafe {
        call(store, key, |store, key| store.set(key, items::<u8>(data.cast(), bytes, "data")?))
    }
}

/// Adds bytes to the end of a value, or sets a key that is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_append(
    store: *mut rankwire_store,
    key: *const c_char,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller passes a C string, and lends the bytes.
    unsafe {
        call(store, key, |store, key| store.append(key, items::<u8>(data.cast(), bytes, "data")?))
    }
}

/// Waits for a key, and gives its value. With a NULL `value` it only waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_get(
    store: *mut rankwire_store,
    key: *const c_char,
    value: Option<&mut rankwire_value>,
) -> c_int {
    // SAFETY: the caller passes a C string.
    unsafe {
        call(store, key, |store, key| match value {
            Some(value) => export(&store.get(key)?).map(|exported| *value = exported),
            None => store.wait(&[key]),
        })
    }
}

/// Starts `rankwire_store_get`, whose `value` must not be NULL here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_iget(
    store: *mut rankwire_store,
    key: *const c_char,
    value: *mut rankwire_value,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        // SAFETY: the caller passes a C string, and lends the output to the request.
        let (key, value) = unsafe { (key_bytes(key)?, Later::required(value, "value")?) };
        let get = handle::get(store)?.0.iget(key)?;
        let get = get.map(move |bytes| export(&bytes).map(|exported| value.write(exported)));
        Ok(step(get, |()| ()))
    })
}

/// Sets `*exists` to whether a key has a value, or an item in its queue. It does not wait for one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_check(
    store: *mut rankwire_store,
    key: *const c_char,
    exists: Option<&mut c_int>,
) -> c_int {
    let check = |store: &Store, key: &[u8]| {
        let exists = required(exists, "exists")?;
        *exists = store.check(&[key])?.into();
        Ok(())
    };
    // SAFETY: the caller passes a C string.
    unsafe { call(store, key, check) }
}

/// Adds to a counter, which is decimal text and starts at 0. `sum` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_add(
    store: *mut rankwire_store,
    key: *const c_char,
    amount: i64,
    sum: Option<&mut i64>,
) -> c_int {
    // SAFETY: the caller passes a C string.
    unsafe {
        call(store, key, |store, key| store.add(key, amount).map(|n| write_if_wanted(sum, n)))
    }
}

/// Sets a key to `desired` if its value is `expected`, and gives the value that it then has. A
/// missing key is set only if `expected` is empty, and otherwise gives `expected`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_compare_set(
    store: *mut rankwire_store,
    key: *const c_char,
    expected: *const c_void,
    expected_bytes: usize,
    desired: *const c_void,
    desired_bytes: usize,
    value: Option<&mut rankwire_value>,
) -> c_int {
    // SAFETY: the caller passes a C string, and lends the bytes.
    unsafe {
        call(store, key, |store, key| {
            let value = required(value, "value")?;
            let expected = items::<u8>(expected.cast(), expected_bytes, "expected")?;
            let desired = items::<u8>(desired.cast(), desired_bytes, "desired")?;
            *value = export(&store.compare_set(key, expected, desired)?)?;
            Ok(())
        })
    }
}

/// Deletes a key's value, and sets `*existed` (if not NULL) to whether it had one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_delete(
    store: *mut rankwire_store,
    key: *const c_char,
    existed: Option<&mut c_int>,
) -> c_int {
    let delete = |store: &Store, key: &[u8]| {
        write_if_wanted(existed, store.delete_key(key)?.into());
        Ok(())
    };
    // SAFETY: the caller passes a C string.
    unsafe { call(store, key, delete) }
}

/// Adds an item to the back of a key's queue, which is apart from its value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_queue_push(
    store: *mut rankwire_store,
    key: *const c_char,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller passes a C string, and lends the bytes.
    unsafe {
        call(store, key, |store, key| {
            store.queue_push(key, items::<u8>(data.cast(), bytes, "data")?)
        })
    }
}

/// Waits for an item at the front of a key's queue, and takes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_queue_pop(
    store: *mut rankwire_store,
    key: *const c_char,
    item: Option<&mut rankwire_value>,
) -> c_int {
    let pop = |store: &Store, key: &[u8]| {
        let item = required(item, "item")?;
        *item = export(&store.queue_pop(key)?)?;
        Ok(())
    };
    // SAFETY: the caller passes a C string.
    unsafe { call(store, key, pop) }
}

/// Adds 1 to a counter, and waits until it has reached `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_store_barrier(
    store: *mut rankwire_store,
    key: *const c_char,
    count: i64,
) -> c_int {
    // SAFETY: the caller passes a C string.
    unsafe { call(store, key, |store, key| store.barrier(key, count)) }
}

/// Closes a store, and frees the handle whatever the status. It fails unless all of this client's
/// writes are known to have arrived. The server first goes on until its clients have left, for at
/// most `linger_ms`, or with RANKWIRE_WAIT for RANKWIRE_TIMEOUT. Other threads' calls then fail.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_store_close(store: *mut rankwire_store, linger_ms: c_int) -> c_int {
    boundary(|| {
        let Some(store) = handle::take(store)? else { return Ok(()) };
        let linger = patience(linger_ms)?;
        store.0.close(linger.unwrap_or(store.0.timeout()))
    })
}

fn make(output: Option<&mut *mut rankwire_store>, make: impl FnOnce() -> Result<Store>) -> c_int {
    boundary(|| {
        let output = required(output, "store")?;
        *output = handle::new(rankwire_store(make()?));
        Ok(())
    })
}

/// The body of a function on one key.
///
/// # Safety
/// As for [`key_bytes`].
unsafe fn call(
    store: *const rankwire_store,
    key: *const c_char,
    call: impl FnOnce(&Store, &[u8]) -> Result<()>,
) -> c_int {
    // SAFETY: this function's contract.
    boundary(|| call(&handle::get(store)?.0, unsafe { key_bytes(key) }?))
}

/// # Safety
/// `key` is NULL, or ends in a NUL and lasts for `'a`.
unsafe fn key_bytes<'a>(key: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: this function's contract.
    required((!key.is_null()).then(|| unsafe { CStr::from_ptr(key) }.to_bytes()), "key")
}

fn export(bytes: &[u8]) -> Result<rankwire_value> {
    Ok(rankwire_value { data: malloc_copy(bytes)?, bytes: bytes.len() })
}
