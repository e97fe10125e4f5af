//! Calls that need no host: ids, the signal mask, waking private futexes, and in a VM the clock.

use hindsight_abi::call::int;
use hindsight_abi::fast_path::{MOST_FUTEXES, Use};

use super::memory::{read, require, write};
use super::record::Record;
use super::{Next, Slow, arguments, calls, clock, given, number};
use crate::linux;
use crate::shared::settings;

/// `None` if the call is not one of them.
#[inline(always)]
pub fn call() -> Option<Result<Next, Slow>> {
    let id = match number() {
        linux::SYS_GETPID => &given().pid,
        linux::SYS_GETTID => &given().tid,
        linux::SYS_GETPPID => &given().parent,
        linux::SYS_RT_SIGPROCMASK => return Some(change_mask()),
        linux::SYS_FUTEX => return Some(wake()),
        number if clock::is_read_by(number) && settings().vcpu.is_set() => {
            return clock::call(clock::extrapolate).ok().map(Ok);
        }
        _ => return None,
    };
    Some(Ok(Record::begin().commit(id.get().into())))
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
    const UNBLOCKABLE: u64 = 1 << (linux::SIGKILL - 1) | 1 << (linux::SIGSTOP - 1);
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
