//! `vassert_choose`.
//!
//! It is a call of `getrandom` for one word, which is all that Linux sees. A mark and the number of
//! choices lie in the two registers after the arguments.

use hindsight_vmm::{RawSyscall, UserAddr};
use syscalls::Sysno;

use super::Simulator;
use super::plan::Purpose;
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;

/// "vaChoose", as a little-endian word.
const MARK: u64 = u64::from_le_bytes(*b"vaChoose");
const WORD_LEN: u64 = 8;

pub fn is_choice(call: RawSyscall) -> bool {
    call.number == Sysno::getrandom as u64 && matches!(call.args, [_, WORD_LEN, 0, MARK, ..])
}

impl Simulator {
    /// A thread's choices do not depend on when those of others are made.
    pub(super) fn choose(&mut self, task: &mut Task, call: RawSyscall) -> SysResult {
        let [out, _, _, _, count, _] = call.args;
        let made = self.choices.entry(task.tid).or_default();
        *made += 1;
        let name = [task.tid.0.cast_unsigned().into(), *made];
        let word = match self.plan.script {
            Some(_) => self.fork(u32::try_from(count).unwrap_or(u32::MAX), false).into(),
            None => self.plan.random(Purpose::GuestChoice, &name).u64(..),
        };
        task.write(UserPtr::new(UserAddr(out)), &word)?;
        Ok(WORD_LEN)
    }
}
