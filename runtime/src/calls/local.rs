//! Calls that need no host: ids, the processor, the signal mask, stack and actions, waking private futexes, tracing, and in a VM the clock.

use hindsight_abi::call::int;
use hindsight_abi::fast_path::{ACTION_FLAGS, MOST_FUTEXES, Use};
use hindsight_abi::layout::ACTIONS;

use super::memory::{read, require, write};
use super::record::Record;
use super::{Next, RSP, Slow, arguments, calls, clock, given, number, ptrace, register};
use crate::linux;
use crate::shared::{settings, view};

const SYS_RT_SIGACTION: u64 = 13;
const SYS_PTRACE: u64 = 101;
const SYS_SIGALTSTACK: u64 = 131;
const SYS_GETCPU: u64 = 309;
const SIGCHLD: u64 = 17;
const UNBLOCKABLE: u64 = 1 << (linux::SIGKILL - 1) | 1 << (linux::SIGSTOP - 1);

/// `None` if the call is not one of them.
#[inline(always)]
pub fn call() -> Option<Result<Next, Slow>> {
    let id = match number() {
        linux::SYS_GETPID => &given().pid,
        linux::SYS_GETTID => &given().tid,
        linux::SYS_GETPPID => &given().parent,
        linux::SYS_RT_SIGPROCMASK => return Some(change_mask()),
        SYS_RT_SIGACTION => return Some(change_action()),
        SYS_SIGALTSTACK => return Some(tell_signal_stack()),
        SYS_PTRACE => return Some(ptrace::call()),
        SYS_GETCPU => return Some(tell_processor()),
        linux::SYS_FUTEX => return Some(wake()),
        number if clock::is_read_by(number) && settings().vcpu.is_set() => {
            return clock::call(clock::extrapolate).ok().map(Ok);
        }
        _ => return None,
    };
    Some(Ok(Record::begin().commit(id.get().into())))
}

/// As in the kernel, it is the first of the first node.
fn tell_processor() -> Result<Next, Slow> {
    let [processor, node, ..] = arguments();
    let outputs = [processor, node].into_iter().filter(|&it| it != 0);
    outputs.clone().try_for_each(|it| require(it, 4, Use::Store))?;
    let mut record = Record::begin();
    for output in outputs {
        write(output, 0_u32);
        record.add(output, output, 4, false);
    }
    Ok(record.commit(0))
}

/// AddressSanitizer asks at each exception and `longjmp`.
fn tell_signal_stack() -> Result<Next, Slow> {
    const LEN: u64 = 24;
    let ([new, old, ..], stack) = (arguments(), &given().signal_stack);
    if new != 0 || old == 0 || register(RSP).wrapping_sub(stack[0].get()) <= stack[2].get() {
        return Err(Slow);
    }
    require(old, LEN, Use::Store)?;
    let mut record = Record::begin();
    stack.iter().zip([0, 8, 16]).for_each(|(word, offset)| write(old + offset, word.get()));
    record.add(old, old, LEN, false);
    Ok(record.commit(0))
}

/// The kernel wakes the threads once the run is over.
fn wake() -> Result<Next, Slow> {
    const WAKE_PRIVATE: i32 = 129;
    let ([address, operation, most, ..], count) = (arguments(), given().futex_count.get() as usize);
    if int(operation) != WAKE_PRIVATE || !address.is_multiple_of(4) || count > MOST_FUTEXES {
        return Err(Slow);
    }
    let mut listed = given().futexes.iter().zip(&calls().woken).take(count);
    let Some((futex, woken)) = listed.find(|(futex, _)| futex.address.get() == address) else {
        return Ok(Record::begin().commit(0));
    };
    if futex.waiters.get() == 0 {
        return Err(Slow);
    }
    let more =
        futex.waiters.get().saturating_sub(woken.get()).min(int(most).max(1).cast_unsigned());
    woken.set(woken.get() + more);
    Ok(Record::begin().commit(more.into()))
}

fn change_mask() -> Result<Next, Slow> {
    let ([how, new, old, size, ..], mask) = (arguments(), calls().mask.get());
    if size != 8 || given().may_mask.get() == 0 {
        return Err(Slow);
    }
    let changed = if new == 0 {
        mask
    } else {
        let set: u64 = require(new, 8, Use::Load).map(|()| read(new))?;
        match int(how) {
            linux::SIG_BLOCK => mask | set,
            linux::SIG_UNBLOCK => mask & !set,
            linux::SIG_SETMASK => set,
            _ => return Err(Slow),
        }
    };
    let mut record = Record::begin();
    if old != 0 {
        require(old, 8, Use::Store)?;
        write(old, mask);
        record.add(old, old, 8, false);
    }
    calls().mask.set(changed & !UNBLOCKABLE);
    Ok(record.commit(0))
}

fn change_action() -> Result<Next, Slow> {
    const LEN: u64 = 32;
    let [signal, new, old, size, ..] = arguments();
    let index = (signal.wrapping_sub(1) & 0xffff_ffff) as usize;
    let action =
        view(ACTIONS).get(index).filter(|_| size == 8 && given().may_act.get() != 0).ok_or(Slow)?;
    // The kernel goes by the action for `SIGCHLD` before it sends that.
    if new != 0 && (UNBLOCKABLE | 1 << (SIGCHLD - 1)) >> index & 1 != 0 {
        return Err(Slow);
    }
    let wanted = (new != 0).then(|| require(new, LEN, Use::Load)).transpose()?;
    let wanted = wanted.map(|()| [0, 8, 16, 24].map(|offset| read::<u64>(new + offset)));
    if old != 0 {
        require(old, LEN, Use::Store)?;
    }
    let mut record = Record::begin();
    if old != 0 {
        action
            .iter()
            .zip([0, 8, 16, 24])
            .for_each(|(word, offset)| write(old + offset, word.get()));
        record.add(old, old, LEN, false);
    }
    if let Some([handler, flags, restorer, mask]) = wanted {
        let values = [handler, flags & ACTION_FLAGS, restorer, mask & !UNBLOCKABLE];
        action.iter().zip(values).for_each(|(word, value)| word.set(value));
        calls().changed_actions.set(calls().changed_actions.get() | 1 << index);
    }
    Ok(record.commit(0))
}
