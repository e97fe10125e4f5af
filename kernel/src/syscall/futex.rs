//! `futex`.

use std::time::Duration;

use hindsight_vmm::UserAddr;

use super::table::Argument;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::futex::ANY_BITS;
use crate::task::Task;
use crate::time::{GuestClock, Timespec};
use crate::user::UserPtr;
use crate::world::Clock;

syscalls! {
    futex => sys_futex, class(Waits),
        host(Host::always(ipc::futex)),
        partial("priority-inheriting locks pass on no priority, as none decides anything");
    futex_waitv => sys_futex_waitv, class(Waits), partial("only guests can wake it");
}

const TIMED_BY_EITHER_CLOCK: [i32; 3] =
    [libc::FUTEX_WAIT_BITSET, libc::FUTEX_LOCK_PI2, libc::FUTEX_WAIT_REQUEUE_PI];

/// `fourth` is a timeout or a second count, and `third` an expected value, a bitset or an operation.
fn sys_futex(
    task: &mut Task,
    word: UserPtr<u32>,
    operation: i32,
    value: u32,
    fourth: u64,
    other: UserPtr<u32>,
    third: u32,
) -> SysResult {
    let private = operation & libc::FUTEX_PRIVATE_FLAG != 0;
    let realtime = operation & libc::FUTEX_CLOCK_REALTIME != 0;
    let command = operation & libc::FUTEX_CMD_MASK;
    if realtime && !TIMED_BY_EITHER_CLOCK.contains(&command) {
        return Err(Errno::ENOSYS.into());
    }
    let clock =
        if realtime || command == libc::FUTEX_LOCK_PI { Clock::Realtime } else { Clock::Monotonic };
    let has_bitset = [libc::FUTEX_WAIT_BITSET, libc::FUTEX_WAKE_BITSET].contains(&command);
    let bits = if has_bitset { third } else { ANY_BITS };
    if bits == 0 {
        return Err(Errno::EINVAL.into());
    }
    let key = task.futex_key(word, private)?;
    let second_count = <u32 as Argument>::decode(fourth);
    match command {
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => {
            let deadline = deadline(task, fourth, has_bitset.then_some(clock))?;
            expect(task, word, value)?;
            task.wait_on_futex(key, bits, deadline)
        }
        libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET => {
            task.wake_futex(word, key, at_least_one(value), bits)
        }
        libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE => {
            if value.cast_signed() < 0 || second_count.cast_signed() < 0 {
                return Err(Errno::EINVAL.into());
            }
            let other = task.futex_key(other, private)?;
            if command == libc::FUTEX_CMP_REQUEUE {
                expect(task, word, third)?;
            }
            // The host's waiters cannot be moved to a word that it does not have, and wake early instead.
            let is_hosts = !private && task.is_hosts_futex(word.addr());
            let count = value as usize + if is_hosts { second_count as usize } else { 0 };
            let woken = task.wake_futex(word, key, count, ANY_BITS)?;
            Ok(woken + task.kernel.futexes.requeue(key, other, second_count as usize))
        }
        libc::FUTEX_WAKE_OP => {
            let other_key = task.futex_key(other, private)?;
            let (new, holds) = operate(third, task.read(other)?)?;
            task.write(other, &new)?;
            let second_limit = if holds { at_least_one(second_count) } else { 0 };
            let woken = task.wake_futex(word, key, at_least_one(value), ANY_BITS)?;
            Ok(woken + task.wake_futex(other, other_key, second_limit, ANY_BITS)?)
        }
        libc::FUTEX_LOCK_PI | libc::FUTEX_LOCK_PI2 => {
            let deadline = deadline(task, fourth, Some(clock))?;
            task.lock(word, key, deadline)
        }
        libc::FUTEX_WAIT_REQUEUE_PI => {
            let deadline = deadline(task, fourth, Some(clock))?;
            let lock = Some(task.futex_key(other, private)?).filter(|&lock| lock != key);
            let lock = lock.ok_or(Errno::EINVAL)?;
            expect(task, word, value)?;
            task.wait_for_requeue(key, (lock, other), deadline)
        }
        libc::FUTEX_CMP_REQUEUE_PI => {
            let lock = task.futex_key(other, private)?;
            if value != 1 || second_count.cast_signed() < 0 || lock == key {
                return Err(Errno::EINVAL.into());
            }
            expect(task, word, third)?;
            task.requeue_to_lock(key, lock, 1 + u64::from(second_count))
        }
        libc::FUTEX_TRYLOCK_PI => Ok(task.try_lock(word)?.then_some(0).ok_or(Errno::EAGAIN)?),
        libc::FUTEX_UNLOCK_PI => task.unlock(word, key),
        _ => {
            task.notice(format!(
                "futex operation {command} is not supported, and fails with ENOSYS"
            ));
            Err(Errno::ENOSYS.into())
        }
    }
}

fn sys_futex_waitv(
    task: &mut Task,
    list: UserPtr<[u64; 3]>,
    count: u32,
    flags: u32,
    timeout: u64,
    clock: i32,
) -> SysResult {
    const MOST_WORDS: u32 = 128;
    const SIZE_U32: u64 = 2;
    const PRIVATE: u64 = libc::FUTEX_PRIVATE_FLAG as u64;
    let clock = match clock {
        _ if flags != 0 || list.is_null() || !(1..=MOST_WORDS).contains(&count) => {
            return Err(Errno::EINVAL.into());
        }
        libc::CLOCK_REALTIME => Clock::Realtime,
        _ if clock == libc::CLOCK_MONOTONIC || timeout == 0 => Clock::Monotonic,
        _ => return Err(Errno::EINVAL.into()),
    };
    let (deadline, mut keys) = (deadline(task, timeout, Some(clock))?, Vec::new());
    let entries = task.read_array(list, count as usize)?;
    if entries.iter().any(|&[value, _, flags]| flags & !PRIVATE != SIZE_U32 || value >> 32 != 0) {
        return Err(Errno::EINVAL.into());
    }
    for [value, word, flags] in entries {
        keys.push(task.futex_key(UserPtr::decode(word), flags & PRIVATE != 0)?);
        expect(task, UserPtr::decode(word), u32::decode(value))?;
    }
    task.wait_on_futexes(keys, deadline)
}

/// Linux wakes one waiter before it looks at the count.
fn at_least_one(count: u32) -> usize {
    usize::try_from(count.cast_signed()).unwrap_or(0).max(1)
}

fn expect(task: &mut Task, word: UserPtr<u32>, value: u32) -> SysResult<()> {
    if task.read(word)? == value { Ok(()) } else { Err(Errno::EAGAIN.into()) }
}

/// Reads a timeout, which is a time on `clock` if there is one and otherwise a duration.
fn deadline(task: &mut Task, timeout: u64, clock: Option<Clock>) -> SysResult<Option<Duration>> {
    let Some(time) = task.read_optional(UserPtr::<Timespec>::new(UserAddr(timeout)))? else {
        return Ok(None);
    };
    let time = time.to_duration()?;
    Ok(Some(match clock {
        Some(clock) => task.kernel.deadline(GuestClock::World(clock), time),
        None => task.kernel.now() + time,
    }))
}

/// Applies an operation of `FUTEX_WAKE_OP`. Gives the new value, and whether the comparison holds.
fn operate(encoded: u32, old: u32) -> Result<(u32, bool), Errno> {
    let signed = encoded.cast_signed();
    let (argument, comparand) = ((signed << 8 >> 20).cast_unsigned(), signed << 20 >> 20);
    let argument = if signed < 0 { 1 << (argument & 31) } else { argument };
    let new = match signed >> 28 & 7 {
        libc::FUTEX_OP_SET => argument,
        libc::FUTEX_OP_ADD => old.wrapping_add(argument),
        libc::FUTEX_OP_OR => old | argument,
        libc::FUTEX_OP_ANDN => old & !argument,
        libc::FUTEX_OP_XOR => old ^ argument,
        _ => return Err(Errno::ENOSYS),
    };
    let order = old.cast_signed().cmp(&comparand);
    let holds = match signed >> 24 & 15 {
        libc::FUTEX_OP_CMP_EQ => order.is_eq(),
        libc::FUTEX_OP_CMP_NE => order.is_ne(),
        libc::FUTEX_OP_CMP_LT => order.is_lt(),
        libc::FUTEX_OP_CMP_LE => order.is_le(),
        libc::FUTEX_OP_CMP_GT => order.is_gt(),
        libc::FUTEX_OP_CMP_GE => order.is_ge(),
        _ => return Err(Errno::ENOSYS),
    };
    Ok((new, holds))
}
