//! Opaque handles. Each is a number that is never used twice, not an address, so one that is
//! freed or of the wrong type is an error. A call holds its object until it returns, which makes
//! it safe to free a handle that other threads are using.

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwire::socket::Generation;
use rankwire::socket::sync::ForkSafe;
use rankwire::{Error, Result};

use crate::config::{rankwire_cancel, rankwire_config};
use crate::error::boundary;
use crate::group::rankwire_group;

/// Addresses this low are never mapped, so a caller that reads through a handle faults at once.
const FIRST: usize = 0x100;

static TABLE: ForkSafe<Table> = ForkSafe::new(Table { entries: BTreeMap::new(), next: FIRST });

struct Table {
    entries: BTreeMap<usize, Entry>,
    next: usize,
}

struct Entry {
    object: Arc<dyn Any + Send + Sync>,
    generation: Generation,
}

impl Entry {
    /// The object, unless a thread that a fork has left behind may hold its lock.
    fn object(&self) -> Result<Arc<dyn Any + Send + Sync>> {
        let object = &*self.object;
        let was_in_use = self.generation.is_inherited() && Arc::strong_count(&self.object) > 1;
        // These three see to their own locks.
        if !was_in_use
            || object.is::<rankwire_config>()
            || object.is::<rankwire_cancel>()
            || object.is::<rankwire_group>()
        {
            return Ok(self.object.clone());
        }
        Err(Error::invalid("this handle was made before a fork, and only the parent can use it"))
    }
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
    let entry = Entry { object: Arc::new(object), generation: Generation::current() };
    TABLE.with(|table| {
        let number = table.next;
        table.next += 1;
        table.entries.insert(number, entry);
        std::ptr::without_provenance_mut(number)
    })
}

/// The object behind `handle`.
pub(crate) fn get<T: Any + Send + Sync>(handle: *const T) -> Result<Arc<T>> {
    let object = TABLE.with(|table| table.entries.get(&handle.addr()).map(Entry::object));
    object.transpose()?.and_then(|object| object.downcast().ok()).ok_or_else(|| unusable(handle))
}

/// The object behind `handle`, which may be NULL.
pub(crate) fn optional<T: Any + Send + Sync>(handle: *const T) -> Result<Option<Arc<T>>> {
    (!handle.is_null()).then(|| get(handle)).transpose()
}

/// Takes `handle` back from the caller.
pub(crate) fn consume<T: Any + Send + Sync>(handle: *const T) -> Result<Arc<T>> {
    let object = get(handle)?;
    let removed = TABLE.with(|table| table.entries.remove(&handle.addr()));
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
