//! `vassert_choose`.
//!
//! It is a call of `getrandom` for one word, which is all that Linux sees. A mark and the number of
//! choices lie in the two registers after the arguments.

use hindsight_vmm::{RawSyscall, UserAddr};
use syscalls::Sysno;

use super::Simulator;
use super::plan::{ChoiceName, Purpose};
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;

/// "vaChoose", as a little-endian word.
const MARK: u64 = u64::from_le_bytes(*b"vaChoose");
const WORD_LEN: u64 = 8;

/// No more are noted, and so a search varies only these one by one.
const MOST_NOTED: usize = 1 << 12;

/// One that has been made.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub name: ChoiceName,
    pub count: u32,
    pub value: u32,
}

/// Bugs gather at the ends of a wide range and around powers of two, so a quarter of its draws come from there.
fn draw(random: &mut fastrand::Rng, count: u32) -> u32 {
    if count <= 16 || random.u8(..4) != 0 {
        return random.u32(..count);
    }
    let power = 1 << random.u32(..=(count - 2).ilog2());
    [0, 0, 1, count - 2, count - 1, count - 1, power - 1, power, power + 1][random.usize(..9)]
}

pub fn is_choice(call: RawSyscall) -> bool {
    call.number == Sysno::getrandom as u64 && matches!(call.args, [_, WORD_LEN, 0, MARK, ..])
}

impl Simulator {
    /// A thread's choices do not depend on when those of others are made.
    pub(super) fn choose(&mut self, task: &mut Task, call: RawSyscall) -> SysResult {
        let [out, _, _, _, count, _] = call.args;
        let made = self.choices.entry(task.tid).or_default();
        let name = (task.tid.0.cast_unsigned(), *made);
        *made += 1;
        let count = u32::try_from(count).unwrap_or(u32::MAX).max(1);
        let value = match (&self.plan.script, self.plan.choices.get(&name)) {
            (Some(_), _) => self.fork(count, false),
            (None, Some(value)) => value % count,
            (None, None) => {
                draw(&mut self.plan.random(Purpose::GuestChoice, &[name.0.into(), name.1]), count)
            }
        };
        self.chosen.extend((self.chosen.len() < MOST_NOTED).then_some(Choice {
            name,
            count,
            value,
        }));
        task.write(UserPtr::new(UserAddr(out)), &u64::from(value))?;
        Ok(WORD_LEN)
    }
}
