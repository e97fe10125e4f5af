//! Heap errors in unsafe Rust.

use std::hint::black_box;

#[macro_use]
mod cases;

fn unchecked_index(bug: bool) {
    let numbers = black_box(vec![1u32; 7]);
    let index = black_box(if bug { 7 } else { 6 });
    black_box(unsafe { *numbers.as_ptr().add(index) }); // FINDS heap-overflow unchecked_index
}

fn copy_past_capacity(bug: bool) {
    let (source, mut target) = black_box(([7u8; 32], Vec::<u8>::with_capacity(19)));
    let (from, to) = (source.as_ptr(), target.as_mut_ptr());
    let count = black_box(if bug { 20 } else { 19 });
    unsafe { to.copy_from_nonoverlapping(from, count) }; // FINDS heap-overflow copy_past_capacity
    black_box(&target);
}

fn dropped_box(bug: bool) {
    let mut owner = Some(Box::new([1u64; 4]));
    let last = black_box(&raw mut owner.as_mut().unwrap()[3]);
    if bug {
        owner = None;
    }
    unsafe { *last = 2 }; // FINDS use-after-free dropped_box
    black_box(&owner);
}

/// A megabyte does not fit where the vector is, so it moves.
fn pointer_across_growth(bug: bool) {
    let mut bytes = vec![1u8; 40];
    let before = black_box(bytes.as_ptr());
    bytes.reserve(1 << 20);
    let start = black_box(if bug { before } else { bytes.as_ptr() });
    black_box(unsafe { *start.add(30) }); // FINDS use-after-free pointer_across_growth
}

fn two_boxes_one_block(bug: bool) {
    let first = Box::into_raw(Box::new([1u64; 4]));
    let second = if bug { first } else { Box::into_raw(Box::new([2u64; 4])) };
    drop(unsafe { Box::from_raw(black_box(first)) });
    drop(unsafe { Box::from_raw(black_box(second)) }); // FINDS invalid-free two_boxes_one_block
    black_box(());
}

fn main() {
    run_cases![
        unchecked_index,
        copy_past_capacity,
        dropped_box,
        pointer_across_growth,
        two_boxes_one_block
    ];
}
