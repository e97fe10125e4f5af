//! A value that is hard to read without a pretty-printer.

fn main() {
    let primes = vec![2, 3, 5];
    std::process::exit(primes[0] - 2);
}
