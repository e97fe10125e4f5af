fn main() {
    let worker = std::thread::spawn(|| {
        std::hint::black_box(None::<u8>).expect("no value"); // in a thread
    });
    assert!(worker.join().is_ok(), "the worker is gone"); // in main
}
