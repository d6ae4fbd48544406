//! Counts SQLite's writes on this thread, and makes chosen ones fail, or the reserve unobtainable.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Once;

use rusqlite::ffi;

#[derive(Clone, Debug, Default)]
pub(super) struct Writes {
    pub(super) count: usize,
    pub(super) bytes: usize,
    failing: Range<usize>,
}

thread_local! {
    static WRITES: RefCell<Writes> = RefCell::default();
    pub(super) static IS_FULL: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with the writes of those numbers failing, the first after half of its bytes. If they
/// all fail from there on, the files are as a kill at that point would leave them.
pub(super) fn failing<T>(failing: Range<usize>, work: impl FnOnce() -> T) -> (T, Writes) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(install);
    WRITES.set(Writes { failing, ..Writes::default() });
    (work(), WRITES.take())
}

pub(super) fn count(work: impl FnOnce()) -> Writes {
    failing(0..0, work).1
}

type Pwrite = unsafe extern "C" fn(c_int, *const c_void, usize, i64) -> isize;

fn install() {
    // SAFETY: the default VFS lives for good, and it calls each of these with the type `Pwrite`.
    unsafe {
        let vfs = ffi::sqlite3_vfs_find(std::ptr::null());
        let call = std::mem::transmute::<Pwrite, unsafe extern "C" fn()>(pwrite);
        for name in [c"pwrite", c"pwrite64"] {
            assert_eq!((*vfs).xSetSystemCall.unwrap()(vfs, name.as_ptr(), Some(call)), 0);
        }
    }
}

unsafe extern "C" fn pwrite(file: c_int, bytes: *const c_void, length: usize, at: i64) -> isize {
    let (fails, is_first) = WRITES.with_borrow_mut(|writes| {
        let number = writes.count;
        (writes.count, writes.bytes) = (number + 1, writes.bytes + length);
        (writes.failing.contains(&number), number == writes.failing.start)
    });
    // SAFETY: SQLite passes `length` readable bytes, and `errno` is this thread's own.
    unsafe {
        if !fails {
            return libc::pwrite(file, bytes, length, at);
        }
        libc::pwrite(file, bytes, if is_first { length / 2 } else { 0 }, at);
        *libc::__errno_location() = libc::EIO;
    }
    -1
}

/// In the tests' program, this takes the place of the C library's.
#[unsafe(no_mangle)]
extern "C" fn posix_fallocate(file: c_int, at: i64, length: i64) -> c_int {
    if IS_FULL.get() {
        return libc::ENOSPC;
    }
    // SAFETY: the call takes no pointer, and `errno` is this thread's own.
    unsafe { if libc::fallocate(file, 0, at, length) == 0 { 0 } else { *libc::__errno_location() } }
}
