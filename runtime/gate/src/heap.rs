//! The allocator of checks. Only one thread runs during a check, so it needs no lock.
//!
//! A block and its header take a power of two, whose exponent is the block's **class**. Each class has a
//! list of free blocks, linked through their first words. Blocks are never split or merged.
//!
//! Bytes are moved by volatile accesses. Otherwise the compiler would call `memcpy` and its kin, whose
//! string instructions cannot be logged in line.

use core::ptr::null_mut;

use hindsight_abi::layout::{ALLOCATOR_STATE, CHECK_HEAP};

use crate::pointer;

const HEAP_LEN: u64 = CHECK_HEAP.end - CHECK_HEAP.start;
/// It keeps blocks aligned. Its last word is the class.
const HEADER_LEN: u64 = 16;
const SMALLEST_CLASS: u32 = 5;

/// It starts as zeros.
struct Allocator {
    /// How much of the heap has ever been given out.
    used: u64,
    free_lists: [*mut u64; HEAP_LEN.ilog2() as usize + 2],
}

const _: () = assert!(size_of::<Allocator>() as u64 <= ALLOCATOR_STATE.end - ALLOCATOR_STATE.start);

fn with_allocator<T>(action: impl FnOnce(&mut Allocator) -> T) -> T {
    // SAFETY: the VMM has mapped it, no action calls this again, and nothing else refers to it.
    action(unsafe { &mut *pointer(ALLOCATOR_STATE.start) })
}

/// The class of `block`, if it lies in this heap.
unsafe fn class_of(block: *mut u64) -> Option<u32> {
    // SAFETY: the caller vouches that a block in this heap is one that `malloc` gave.
    CHECK_HEAP
        .contains(&(block.addr() as u64))
        .then(|| unsafe { block.sub(1).cast::<u32>().read() })
}

pub extern "C" fn malloc(len: u64) -> *mut u64 {
    if len >= HEAP_LEN {
        return null_mut();
    }
    let class = (len + HEADER_LEN).next_power_of_two().ilog2().max(SMALLEST_CLASS);
    with_allocator(|Allocator { used, free_lists }| {
        let list = &mut free_lists[class as usize];
        if !list.is_null() {
            // SAFETY: a free block starts with the next one.
            return core::mem::replace(list, pointer(unsafe { list.read() }));
        }
        if *used + (1 << class) > HEAP_LEN {
            return null_mut();
        }
        let block = pointer::<u64>(CHECK_HEAP.start + *used + HEADER_LEN);
        *used += 1 << class;
        // SAFETY: the header lies in the part of the heap that has just been taken.
        unsafe { block.sub(1).cast::<u32>().write(class) };
        block
    })
}

/// A block of the program's own allocator is left to the rewind.
///
/// # Safety
///
/// As for C's `free`.
pub unsafe extern "C" fn free(block: *mut u64) {
    // SAFETY: the caller gives up a block, and every block has room for a link.
    unsafe {
        let Some(class) = class_of(block) else { return };
        let next =
            with_allocator(|it| core::mem::replace(&mut it.free_lists[class as usize], block));
        block.write(next.addr() as u64);
    }
}

pub extern "C" fn calloc(count: u64, each: u64) -> *mut u64 {
    let len = count.saturating_mul(each);
    let block = malloc(len);
    if !block.is_null() {
        for word in words(block, len) {
            // SAFETY: a block's room is a whole number of words.
            unsafe { word.write_volatile(0) };
        }
    }
    block
}

/// It fails for a block of the program's own allocator, whose size is not known.
///
/// # Safety
///
/// As for C's `realloc`.
pub unsafe extern "C" fn realloc(old: *mut u64, len: u64) -> *mut u64 {
    if old.is_null() {
        return malloc(len);
    }
    // SAFETY: the caller gives a block.
    let Some(class) = (unsafe { class_of(old) }) else { return null_mut() };
    let room = (1 << class) - HEADER_LEN;
    if len <= room {
        return old;
    }
    let new = malloc(len);
    if !new.is_null() {
        // SAFETY: both blocks have that much room, and the caller has given up the old one.
        unsafe {
            words(old, room).zip(words(new, room)).for_each(|(from, to)| to.write_volatile(*from));
            free(old);
        }
    }
    new
}

/// # Safety
///
/// As for C's `strdup`.
pub unsafe extern "C" fn strdup(text: *const u8) -> *mut u8 {
    // SAFETY: the caller gives a string, and the copy has room for it and its terminator.
    unsafe {
        let mut len = 1;
        while text.add(len - 1).read_volatile() != 0 {
            len += 1;
        }
        let copy = malloc(len as u64).cast::<u8>();
        if !copy.is_null() {
            (0..len).for_each(|index| copy.add(index).write_volatile(*text.add(index)));
        }
        copy
    }
}

/// The words that hold the first `len` bytes of `block`.
fn words(block: *mut u64, len: u64) -> impl Iterator<Item = *mut u64> {
    (0..len.div_ceil(8)).map(move |index| pointer(block.addr() as u64 + 8 * index))
}
