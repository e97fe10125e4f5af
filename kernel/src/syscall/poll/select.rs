//! `select` and `pselect6`.

use hindsight_vmm::UserAddr;
use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI};
use zerocopy::IntoBytes;

use super::{PollCall, Report, Timeout, Watched, wait_for};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::time::{Timespec, Timeval};
use crate::user::UserPtr;

syscalls! {
    select => sys_select, class(Waits),
        host(of(&[FdCount, SET, SET, SET, Remaining]).waiting(Poll).or(polls::wait));
    pselect6 => sys_pselect6, class(Waits),
        host(of(&[FdCount, SET, SET, SET, Remaining, Mask]).waiting(Poll).or(polls::wait));
}

/// For each of the three sets, the event that it asks for and those that satisfy it.
const EVENTS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

struct Select {
    pointers: [UserPtr<u64>; 3],
    /// Each descriptor that is in some set, with the events that it is asked for.
    asked: Vec<(usize, i16)>,
    /// Empty where the pointer is null.
    answers: [Vec<u64>; 3],
}

impl Select {
    fn read(task: &mut Task, count: i32, pointers: [UserPtr<u64>; 3]) -> SysResult<Self> {
        // Linux looks no further than its table of descriptors.
        let table_len = task.files().table.capacity();
        let count = usize::try_from(count).or(Err(Errno::EINVAL))?.min(table_len);
        let mut sets = [const { Vec::new() }; 3];
        for (set, pointer) in
            sets.iter_mut().zip(pointers).filter(|(_, pointer)| !pointer.is_null())
        {
            *set = task.read_array(pointer, count.div_ceil(64))?;
        }
        let events = |fd: usize| {
            let holds =
                |set: &Vec<u64>| set.get(fd / 64).is_some_and(|word| word >> (fd % 64) & 1 != 0);
            sets.iter()
                .zip(EVENTS)
                .filter(|(set, _)| holds(set))
                .fold(0, |all, (_, (one, _))| all | one)
        };
        let asked =
            (0..count).map(|fd| (fd, events(fd))).filter(|&(_, events)| events != 0).collect();
        Ok(Self { pointers, asked, answers: sets })
    }
}

impl PollCall for Select {
    fn poll(&mut self, task: &mut Task) -> SysResult<Result<usize, Watched>> {
        let mut watched = Watched::default();
        for &(fd, events) in &self.asked {
            watched.add(task.file(i32::try_from(fd).or(Err(Errno::EBADF))?)?, events);
        }
        watched.look(task);
        let mut count = 0;
        for (set, (asked, satisfying)) in self.answers.iter_mut().zip(EVENTS) {
            set.fill(0);
            for (&(fd, events), interest) in self.asked.iter().zip(&watched.interests) {
                if events & asked != 0 && interest.ready & satisfying != 0 {
                    set[fd / 64] |= 1 << (fd % 64);
                    count += 1;
                }
            }
        }
        // A hang-up that satisfies no set would end every wait at once.
        watched.interests.retain(|interest| interest.ready == 0);
        Ok(if count == 0 { Err(watched) } else { Ok(count) })
    }

    fn store(&mut self, task: &mut Task) -> SysResult<()> {
        let mut sets = self.pointers.iter().zip(&self.answers);
        sets.try_for_each(|(pointer, set)| task.write_bytes(pointer.addr(), set.as_bytes()))
    }
}

fn sys_select(
    task: &mut Task,
    count: i32,
    read: UserPtr<u64>,
    write: UserPtr<u64>,
    except: UserPtr<u64>,
    timeout: UserPtr<Timeval>,
) -> SysResult {
    // Unlike other calls, this one takes a million microseconds and more.
    let limit = match task.read_optional(UserPtr::<[i64; 2]>::new(timeout.addr()))? {
        Some([seconds, micros]) => {
            let seconds = seconds.wrapping_add(micros / 1_000_000);
            Some(Timeval { seconds, micros: micros % 1_000_000 }.to_duration()?)
        }
        None => None,
    };
    let timeout = Timeout::after(task, limit, Report::Timeval(timeout));
    let select = Select::read(task, count, [read, write, except])?;
    wait_for(task, select, timeout, None)
}

/// The last argument points to the address and the length of a signal mask.
fn sys_pselect6(
    task: &mut Task,
    count: i32,
    read: UserPtr<u64>,
    write: UserPtr<u64>,
    except: UserPtr<u64>,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<[usize; 2]>,
) -> SysResult {
    let [mask, mask_len] = task.read_optional(mask)?.unwrap_or_default();
    let timeout = Timeout::from_timespec(task, timeout)?;
    task.mask_signals_during_call(UserPtr::new(UserAddr(mask as u64)), mask_len)?;
    let select = Select::read(task, count, [read, write, except])?;
    wait_for(task, select, timeout, None)
}
