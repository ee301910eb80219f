//! Opaque handles. Each is a number that is never used twice, not an address, so one that is
//! freed or of the wrong type is an error. A call holds its object until it returns, which makes
//! it safe to free a handle that other threads are using.

use std::any::{Any, type_name};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use rankwire::{Error, Result};

use crate::error::boundary;

/// Addresses this low are never mapped, so a caller that reads through a handle faults at once.
const FIRST: usize = 0x100;

/// std's lock is a bare futex, which a forked child can still unlock.
static TABLE: Mutex<Table> = Mutex::new(Table { objects: BTreeMap::new(), next: FIRST });

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Table>>>> =
        const { Cell::new(None) };
}

struct Table {
    objects: BTreeMap<usize, Arc<dyn Any + Send + Sync>>,
    next: usize,
}

/// An object that calls take turns at, and that one of them may take away.
pub(crate) struct Slot<T>(Mutex<Option<T>>);

impl<T> Slot<T> {
    pub(crate) fn new(object: T) -> Self {
        Self(Mutex::new(Some(object)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<T>> {
        lock(&self.0)
    }

    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        call(self.lock().as_mut().ok_or_else(gone)?)
    }

    pub(crate) fn take(&self) -> Result<T> {
        self.lock().take().ok_or_else(gone)
    }
}

pub(crate) fn gone() -> Error {
    Error::invalid("another thread has given this handle's object away")
}

/// Gives `object` to the caller.
pub(crate) fn new<T: Any + Send + Sync>(object: T) -> *mut T {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers are plain functions that neither allocate nor unwind.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    });
    let mut table = lock(&TABLE);
    let number = table.next;
    table.next += 1;
    table.objects.insert(number, Arc::new(object));
    std::ptr::without_provenance_mut(number)
}

/// The object behind `handle`.
pub(crate) fn get<T: Any + Send + Sync>(handle: *const T) -> Result<Arc<T>> {
    let object = lock(&TABLE).objects.get(&handle.addr()).cloned();
    object.and_then(|object| object.downcast().ok()).ok_or_else(|| unusable(handle))
}

/// The object behind `handle`, which may be NULL.
pub(crate) fn optional<T: Any + Send + Sync>(handle: *const T) -> Result<Option<Arc<T>>> {
    (!handle.is_null()).then(|| get(handle)).transpose()
}

/// Takes `handle` back from the caller.
pub(crate) fn consume<T: Any + Send + Sync>(handle: *const T) -> Result<Arc<T>> {
    let object = get(handle)?;
    let removed = lock(&TABLE).objects.remove(&handle.addr());
    removed.map(|_| object).ok_or_else(|| unusable(handle))
}

/// Like [`consume`], but NULL gives nothing, as in `free`.
pub(crate) fn take<T: Any + Send + Sync>(handle: *const T) -> Result<Option<Arc<T>>> {
    (!handle.is_null()).then(|| consume(handle)).transpose()
}

/// Frees `handle`. Its object goes when the last call that uses it has returned.
pub(crate) fn free<T: Any + Send + Sync>(handle: *const T) -> c_int {
    boundary(|| take(handle).map(drop))
}

/// A panic has already been reported to the call that met it, so poisoning is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cold]
fn unusable<T>(handle: *const T) -> Error {
    let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
    Error::invalid(match handle.is_null() {
        true => format!("the {name} is NULL"),
        false => format!("{handle:p} is not a {name}, or has been closed or freed"),
    })
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock(&TABLE))));
}

extern "C" fn after_fork() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}
