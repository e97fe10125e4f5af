//! A parallel loop counts with a load and a store. Any argument mends that.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;

const ITEMS: usize = 2000;

fn main() {
    let is_mended = std::env::args().len() > 1;
    rayon::ThreadPoolBuilder::new().num_threads(4).build_global().unwrap();
    let bins: [AtomicUsize; 16] = Default::default();
    (0..ITEMS).into_par_iter().for_each(|item| {
        let hash = (0..200).fold(item, |hash, _| hash.wrapping_mul(31).rotate_left(5) ^ item);
        let bin = &bins[hash % bins.len()];
        if is_mended {
            bin.fetch_add(1, Relaxed);
        } else {
            bin.store(bin.load(Relaxed) + 1, Relaxed);
        }
    });
    assert_eq!(bins.iter().map(|bin| bin.load(Relaxed)).sum::<usize>(), ITEMS);
}
