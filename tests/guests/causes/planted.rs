//! Each case ends in a crash or a false assertion, away from the line that is guilty.

use std::collections::{BTreeMap, HashMap};
use std::hint::black_box;
use std::sync::Mutex;

use vassert_guest::vassert;

#[repr(C)]
struct Frame {
    bytes: [u8; 16],
    owner: *const u64,
}

fn busy() {
    black_box((0..20).map(|it| it.to_string()).collect::<Vec<_>>().join(","));
}

#[inline(never)]
fn owner_of(frame: &Frame) -> u64 {
    unsafe { black_box(frame).owner.read_volatile() }
}

fn overrun() {
    let mut frame = Box::new(Frame { bytes: [0; 16], owner: &7 });
    let to = black_box(&raw mut *frame).cast::<u8>();
    unsafe { to.write_bytes(0x58, black_box(24)) }; // GUILTY overrun
    busy();
    owner_of(&frame);
}

fn null_from_c() {
    unsafe extern "C" {
        fn getenv(name: *const i8) -> *const u64;
    }
    let owner = unsafe { getenv(c"NO_SUCH_VARIABLE".as_ptr()) }; // GUILTY null_from_c
    let frames: Vec<_> = (0..black_box(9)).map(|_| Frame { bytes: [0; 16], owner }).collect();
    busy();
    owner_of(&frames[4]);
}

fn stale_index() {
    let (mut rows, mut index) = (Vec::new(), HashMap::new());
    for key in ["a", "b", "c"] {
        index.insert(key.to_owned(), rows.len());
        rows.push(key.to_owned());
    }
    black_box(&mut rows).swap_remove(0); // GUILTY stale_index
    busy();
    vassert!(index.values().all(|&row| row < rows.len()));
}

fn unsorted() {
    let mut values: Vec<u32> = (0..black_box(30)).collect();
    values[black_box(11)] = 2; // GUILTY unsorted
    values[black_box(29)] = 50;
    busy();
    vassert!(values.is_sorted());
}

fn overdrawn() {
    let mut accounts = BTreeMap::from([("ann", 10), ("bob", 20), ("cy", 30)]);
    *accounts.get_mut("bob").unwrap() -= black_box(25); // GUILTY overdrawn
    *accounts.get_mut("ann").unwrap() += black_box(25);
    busy();
    vassert!(accounts.values().all(|&balance| balance >= 0));
}

fn other_thread() {
    let slots = Mutex::new(vec![1u8; 8]);
    let spoil = || slots.lock().unwrap()[black_box(5)] = 0; // GUILTY other_thread
    std::thread::scope(|scope| drop(scope.spawn(spoil)));
    vassert!(slots.lock().unwrap().iter().all(|&slot| slot == 1));
}

fn truncated() {
    let mut name = String::from("settings.toml");
    black_box(&mut name).truncate(8); // GUILTY truncated
    busy();
    vassert!(name.ends_with(".toml"));
}

fn out_of_bounds() {
    let (mut at, slots) = (0usize, vec![1u8; 8]);
    *black_box(&mut at) = black_box(12); // GUILTY out_of_bounds
    busy();
    black_box(slots[*black_box(&at)]);
}

fn main() {
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "overrun" => overrun(),
        "null_from_c" => null_from_c(),
        "stale_index" => stale_index(),
        "unsorted" => unsorted(),
        "overdrawn" => overdrawn(),
        "other_thread" => other_thread(),
        "out_of_bounds" => out_of_bounds(),
        "truncated" => truncated(),
        _ => {}
    }
}
