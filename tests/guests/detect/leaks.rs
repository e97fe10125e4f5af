//! Leaks in Rust.

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::{Rc, Weak};
use std::sync::OnceLock;

#[macro_use]
mod cases;

fn forgotten_vector(bug: bool) {
    let numbers = black_box(vec![1u64; 6]); // FINDS leak forgotten_vector
    if bug {
        std::mem::forget(numbers);
    }
}

#[derive(Default)]
struct Node {
    strong: RefCell<Option<Rc<Node>>>,
    weak: RefCell<Weak<Node>>,
}

fn rc_cycle(bug: bool) {
    let [parent, child] = [Rc::<Node>::default(), Rc::default()]; // FINDS leak rc_cycle
    parent.strong.replace(Some(child.clone()));
    if bug {
        child.strong.replace(Some(parent.clone()));
    } else {
        child.weak.replace(Rc::downgrade(&parent));
    }
    black_box((&parent, &child));
}

/// The twin's box is reachable through a static. No freed block has its size, as a pointer that
/// still had that block's address would hide the leak.
fn leaked_box(bug: bool) {
    static KEPT: OnceLock<&[u64; 37]> = OnceLock::new();
    let table = black_box(Box::leak(Box::new([1u64; 37]))); // FINDS leak leaked_box
    if !bug {
        black_box(&KEPT).get_or_init(|| table);
    }
}

fn main() {
    run_cases![forgotten_vector, rc_cycle, leaked_box];
}
