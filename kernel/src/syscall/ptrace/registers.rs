//! The requests of `ptrace` that read and write a tracee's registers.

use hindsight_abi::tracee::{FS_BASE, GENERAL_WORDS, GS_BASE};
use hindsight_vmm::{Pid, Registers, UserAddr};
use libc::*;
use zerocopy::IntoBytes;

use super::{stopped, traced};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::syscall::thread::segment_base;
use crate::task::Task;
use crate::user::UserPtr;

const PTRACE_ARCH_PRCTL: u32 = 30;
const GENERAL: u64 = NT_PRSTATUS as u64;
const LEGACY: u64 = NT_PRFPREG as u64;
pub const XSTATE: u64 = 0x202;

/// `struct user_regs_struct`, and places in it.
type General = [u64; GENERAL_WORDS];
const ORIG_RAX: usize = 15;
const CS: usize = 17;
const SS: usize = 20;
/// In words of `struct user`.
const FIRST_DEBUG: usize = 106;
const USER_WORDS: usize = 114;

/// The length of `struct user_fpregs_struct`, with which an XSAVE image starts. A tracer finds `XCR0` near its end.
const LEGACY_LEN: usize = 512;
const XCR0_AT: usize = 464;
const LEGACY_FEATURES: u8 = 3;

/// False if it is another request.
pub fn ask(task: &mut Task, request: u32, tid: Pid, addr: u64, data: u64) -> SysResult<bool> {
    let at = UserAddr(data);
    match request {
        PTRACE_GETREGS => get(task, tid, GENERAL, [data, u64::MAX]).map(drop)?,
        PTRACE_SETREGS => set(task, tid, GENERAL, [data, u64::MAX]).map(drop)?,
        PTRACE_GETFPREGS => get(task, tid, LEGACY, [data, u64::MAX]).map(drop)?,
        PTRACE_SETFPREGS => set(task, tid, LEGACY, [data, u64::MAX]).map(drop)?,
        PTRACE_GETREGSET | PTRACE_SETREGSET => {
            let buffer @ [start, len]: [u64; 2] = task.read(UserPtr::new(at))?;
            len.is_multiple_of(8).then_some(()).ok_or(Errno::EINVAL)?;
            let len = if request == PTRACE_GETREGSET { get } else { set }(task, tid, addr, buffer)?;
            task.write(UserPtr::new(at), &[start, len])?;
        }
        PTRACE_PEEKUSER => {
            let word = peek_user(&traced(task, tid)?, word_at(addr)?)?;
            task.write(UserPtr::new(at), &word)?;
        }
        PTRACE_POKEUSER => poke_user(&mut traced(task, tid)?, word_at(addr)?, data)?,
        // `ARCH_SET_GS`, `ARCH_SET_FS`, `ARCH_GET_FS` and `ARCH_GET_GS`.
        PTRACE_ARCH_PRCTL => match data {
            0x1001 | 0x1002 => poke_user(
                &mut traced(task, tid)?,
                if data == 0x1001 { GS_BASE } else { FS_BASE },
                addr,
            )?,
            0x1003 | 0x1004 => {
                let word =
                    peek_user(&traced(task, tid)?, if data == 0x1003 { FS_BASE } else { GS_BASE })?;
                task.write(UserPtr::new(UserAddr(addr)), &word)?;
            }
            _ => return Err(Errno::EINVAL.into()),
        },
        _ => return Ok(false),
    }
    Ok(true)
}

fn word_at(offset: u64) -> Result<usize, Errno> {
    usize::try_from(offset / 8)
        .ok()
        .filter(|&it| offset.is_multiple_of(8) && it < USER_WORDS)
        .ok_or(Errno::EIO)
}

fn peek_user(tracee: &Task, word: usize) -> SysResult {
    Ok(match word.checked_sub(FIRST_DEBUG) {
        Some(number) => tracee.tracee().ok_or(Errno::ESRCH)?.debug.get(number),
        None => general(tracee)?.get(word).copied().unwrap_or(0),
    })
}

fn poke_user(tracee: &mut Task, word: usize, value: u64) -> SysResult<()> {
    if let Some(number) = word.checked_sub(FIRST_DEBUG) {
        return Ok(tracee.tracee_mut().ok_or(Errno::ESRCH)?.debug.set(number, value)?);
    }
    let mut words = general(tracee)?;
    *words.get_mut(word).ok_or(Errno::EIO)? = value;
    set_general(tracee, words)
}

/// Each register with its place.
#[rustfmt::skip]
fn places(r: &mut Registers) -> [(usize, &mut u64); 20] {
    [
        (0, &mut r.r15), (1, &mut r.r14), (2, &mut r.r13), (3, &mut r.r12), (4, &mut r.rbp), (5, &mut r.rbx),
        (6, &mut r.r11), (7, &mut r.r10), (8, &mut r.r9), (9, &mut r.r8), (10, &mut r.rax), (11, &mut r.rcx),
        (12, &mut r.rdx), (13, &mut r.rsi), (14, &mut r.rdi), (16, &mut r.rip), (18, &mut r.rflags),
        (19, &mut r.rsp), (FS_BASE, &mut r.fs_base), (GS_BASE, &mut r.gs_base),
    ]
}

pub fn general(tracee: &Task) -> SysResult<General> {
    let mut words = General::default();
    places(&mut tracee.registers()?).into_iter().for_each(|(place, value)| words[place] = *value);
    (words[ORIG_RAX], words[CS], words[SS]) =
        (tracee.thread().trace.call.unwrap_or(u64::MAX), 0x33, 0x2b);
    Ok(words)
}

/// The selectors stay as they are.
pub fn set_general(tracee: &mut Task, words: General) -> SysResult<()> {
    segment_base(words[FS_BASE]).and(segment_base(words[GS_BASE])).or(Err(Errno::EIO))?;
    tracee.thread_mut().trace.call = Some(words[ORIG_RAX]).filter(|&it| it != u64::MAX);
    Ok(tracee.edit_registers(|registers| {
        places(registers).into_iter().for_each(|(place, value)| *value = words[place])
    })?)
}

pub fn register_set(tracee: &mut Task, set: u64) -> SysResult<Vec<u8>> {
    if set == GENERAL {
        return Ok(general(tracee)?.as_bytes().to_vec());
    }
    let mut image = tracee.kernel.machine.vector_state(tracee.id)?;
    match set {
        XSTATE => {
            image[XCR0_AT..][..8].copy_from_slice(&tracee.kernel.machine.cpu().xcr0().to_ne_bytes())
        }
        LEGACY => image.truncate(LEGACY_LEN),
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(image)
}

/// Copies the set to the task's buffer, and says how much that was.
fn get(task: &mut Task, tid: Pid, set: u64, [start, room]: [u64; 2]) -> SysResult {
    let (mut tracee, stop) = stopped(task, tid)?;
    let mut bytes = register_set(&mut tracee, set)?;
    task.thread_mut().trace.habits.vector_stops.extend((set == XSTATE).then_some(stop.code));
    bytes.truncate(usize::try_from(room).unwrap_or(usize::MAX));
    task.write_bytes(UserAddr(start), &bytes).map(|()| bytes.len() as u64)
}

fn set(task: &mut Task, tid: Pid, set: u64, [start, given]: [u64; 2]) -> SysResult {
    let mut bytes = register_set(&mut traced(task, tid)?, set)?;
    let len = bytes.len().min(usize::try_from(given).unwrap_or(usize::MAX));
    task.read_into(UserAddr(start), &mut bytes[..len])?;
    let mut tracee = traced(task, tid)?;
    if set == GENERAL {
        let mut words = General::default();
        words.as_mut_bytes().copy_from_slice(&bytes);
        return set_general(&mut tracee, words).map(|()| len as u64);
    }
    if set == LEGACY {
        bytes.extend(&tracee.kernel.machine.vector_state(tracee.id)?[LEGACY_LEN..]);
        bytes[LEGACY_LEN] |= LEGACY_FEATURES;
    }
    set_image(&mut tracee, bytes).map(|()| len as u64)
}

/// Takes a whole XSAVE image.
pub fn set_image(tracee: &mut Task, mut image: Vec<u8>) -> SysResult<()> {
    image[XCR0_AT..LEGACY_LEN].fill(0);
    let is_valid = tracee.kernel.machine.set_vector_state(tracee.id, &image)?;
    Ok(is_valid.then_some(()).ok_or(Errno::EINVAL)?)
}
