//! Memory that is lent as NCCL lends it, and a count of allocations.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;

/// A buffer that lasts for ever, and can be looked at after it was lent.
pub(crate) struct Buffer(*mut [u8]);

impl Buffer {
    pub(crate) fn new(len: usize) -> Self {
        Self(Box::into_raw(vec![0; len].into_boxed_slice()))
    }

    /// For one receive at a time.
    pub(crate) fn lend(&mut self) -> &'static mut [u8] {
        // SAFETY: it is never freed, and the tests use a loan only once the one before is over.
        unsafe { &mut *self.0 }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.0.addr()..self.0.addr() + self.0.len()
    }
}

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// How often the calling thread has allocated.
pub(crate) fn allocations() -> u64 {
    ALLOCATIONS.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
