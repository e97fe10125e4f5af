//! Reading the clock.
//!
//! The host's vDSO answers. It cannot run in a VM, where an exit costs as much as a thousand readings. So
//! there the thread counts on from the last answer for a short while, at a rate that is a little too low.
//! Its time thus never passes the host's, and the next answer is not earlier.

use hindsight_abi::call::int;
use hindsight_abi::fast_path::Use;
use hindsight_abi::layout::{BOARD, HOST_VDSO};

use super::memory::{require, write};
use super::record::Record;
use super::{Next, Slow, arguments, calls, number};
use crate::cpu;
use crate::linux::{self, syscall};
use crate::shared::{control, pointer, settings, view};

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// About a millisecond.
const LONGEST_EXTRAPOLATION: u64 = 1 << 21;

const REALTIME: u64 = 0;
const MONOTONIC: u64 = 1;

/// Seconds and nanoseconds.
type Time = [u64; 2];

pub fn is_read_by(number: u64) -> bool {
    matches!(number, linux::SYS_CLOCK_GETTIME | linux::SYS_GETTIMEOFDAY | linux::SYS_TIME)
}

#[inline(always)]
pub fn call(ask: impl FnOnce(u64) -> Result<Time, Slow>) -> Result<Next, Slow> {
    let [first, second, ..] = arguments();
    // As in the kernel, a coarse clock is the same as the fine one.
    let (clock, out, len) = match (number(), int(first)) {
        (linux::SYS_CLOCK_GETTIME, 0 | 5) => (REALTIME, second, 16),
        (linux::SYS_CLOCK_GETTIME, 1 | 6) => (MONOTONIC, second, 16),
        (linux::SYS_CLOCK_GETTIME, id @ (4 | 7 | 11)) => (id.cast_unsigned().into(), second, 16),
        (linux::SYS_GETTIMEOFDAY, _) if second == 0 => (REALTIME, first, 16),
        (linux::SYS_TIME, _) => (REALTIME, first, if first == 0 { 0 } else { 8 }),
        _ => return Err(Slow),
    };
    require(out, len, Use::Store)?;
    let ([seconds, nanos], mut record) = (ask(clock)?, Record::begin());
    record.timestamp = Some(timestamp_at(clock, [seconds, nanos]));
    if len != 0 {
        write(out, seconds);
        if len == 16 {
            write(out + 8, if number() == linux::SYS_GETTIMEOFDAY { nanos / 1000 } else { nanos });
        }
        record.add(out, out, len, false);
    }
    control().direct.clock_reads.add(1);
    Ok(record.commit(if number() == linux::SYS_TIME { seconds } else { 0 }))
}

/// The counter is as slow to read as the clock. So readings that follow each other closely share a timestamp.
#[inline(always)]
fn timestamp_at(clock: u64, [seconds, nanos]: Time) -> u64 {
    const SHARED_NANOS: u64 = 4000;
    let (last, stamp) = (
        &calls().stamped,
        clock << 56 ^ seconds.wrapping_mul(NANOS_PER_SECOND).wrapping_add(nanos),
    );
    if stamp.wrapping_sub(last.time.get()) >= SHARED_NANOS {
        last.time.set(stamp);
        last.timestamp.set(cpu::timestamp());
    }
    last.timestamp.get()
}

#[inline(always)]
pub fn ask_host(clock: u64) -> Result<Time, Slow> {
    type ClockGettime = unsafe extern "C" fn(u64, *mut Time) -> i32;
    let (offset, mut time) = (view(BOARD).clock_offset.get(), [0; 2]);
    // SAFETY: both fill one `struct timespec`. The VMM has moved the vDSO there if it says so, and Linux
    // builds it to use no vector register.
    let has_failed = unsafe {
        if settings().has_host_vdso.is_set() {
            let function: *mut () = pointer(HOST_VDSO.start + offset);
            core::mem::transmute::<*mut (), ClockGettime>(function)(clock, &raw mut time) != 0
        } else {
            let at = (&raw mut time).expose_provenance() as u64;
            syscall(linux::SYS_CLOCK_GETTIME, [clock, at]) != 0
        }
    };
    if has_failed {
        return Err(Slow);
    }
    if settings().vcpu.is_set()
        && let Some(reading) = calls().clocks.get((clock & 0xff) as usize)
    {
        reading.nanos.set(time[0].wrapping_mul(NANOS_PER_SECOND).wrapping_add(time[1]));
        reading.timestamp.set(0);
    }
    Ok(time)
}

pub fn extrapolate(clock: u64) -> Result<Time, Slow> {
    let reading = calls().clocks.get((clock & 0xff) as usize).ok_or(Slow)?;
    let counts = cpu::timestamp().wrapping_sub(reading.timestamp.get());
    let period = view(BOARD).timestamp_period.get();
    if !reading.nanos.is_set() || period == 0 || counts > LONGEST_EXTRAPOLATION {
        return Err(Slow);
    }
    let nanos = reading.nanos.get() + (counts.wrapping_mul(period) >> 32);
    Ok([nanos / NANOS_PER_SECOND, nanos % NANOS_PER_SECOND])
}

/// The thread is in its VM again.
pub fn note_entry() {
    for reading in calls().clocks.iter().filter(|it| it.nanos.is_set() && !it.timestamp.is_set()) {
        reading.timestamp.set(cpu::timestamp());
    }
}

/// The thread may learn of a later time by other means.
pub fn forget_readings() {
    calls().clocks.iter().for_each(|reading| reading.nanos.set(0));
}
