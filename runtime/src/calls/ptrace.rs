//! `ptrace` on the tracee that the kernel has [lent](hindsight_abi::tracee). Only requests that succeed are answered.

use hindsight_abi::call::int;
use hindsight_abi::fast_path::Use;
use hindsight_abi::layout::{TRACEE, USER_END};
use hindsight_abi::tracee::{CHANGED, FS_BASE, GS_BASE, LENT};
use hindsight_abi::{Word, Word32};

use super::memory::{copy, read, require, write};
use super::record::Record;
use super::{Next, Slow, arguments, given};
use crate::shared::{settings, view};

const CONT: u64 = 7;
const SINGLESTEP: u64 = 9;
const GETREGS: u64 = 12;
const SETREGS: u64 = 13;
const SYSCALL: u64 = 24;
const SYSEMU: u64 = 31;
const GETSIGINFO: u64 = 0x4202;
const GETREGSET: u64 = 0x4204;
const SETREGSET: u64 = 0x4205;
const NT_X86_XSTATE: u64 = 0x202;

const LAST_SIGNAL: u64 = 64;

#[inline(never)]
pub fn call() -> Result<Next, Slow> {
    let ([request, tid, addr, data, ..], tracee) = (arguments(), view(TRACEE));
    let lent = given().tracee.get();
    if lent == 0 || int(tid).cast_unsigned() != lent || tracee.resumption.get() != 0 {
        return Err(Slow);
    }
    let record = match request {
        GETREGS => get(&tracee.general_state, &tracee.general, data)?,
        GETSIGINFO => get(&tracee.info_state, &tracee.info, data)?,
        SETREGS => set(&tracee.general_state, &tracee.general, data, |at| {
            [FS_BASE, GS_BASE].iter().all(|&it| read::<u64>(at + 8 * it as u64) < USER_END)
        })?,
        GETREGSET | SETREGSET if addr == NT_X86_XSTATE => {
            require(data, 16, Use::Store)?;
            let ([start, room], bytes) = (read::<[u64; 2]>(data), tracee.vector_len.get());
            let len = u64::from(bytes);
            let is_whole = room >= len && room.is_multiple_of(8);
            let image = tracee.vector.get(..bytes as usize / 8).filter(|_| is_whole).ok_or(Slow)?;
            let mut record = match request {
                GETREGSET => get(&tracee.vector_state, image, start)?,
                _ => set(&tracee.vector_state, image, start, is_standard_image)?,
            };
            write(data + 8, len);
            record.add(data + 8, data + 8, 8, false);
            record
        }
        CONT | SINGLESTEP | SYSCALL | SYSEMU if data <= LAST_SIGNAL => {
            tracee.signal.set(int(data).cast_unsigned());
            tracee.resumption.set(int(request).cast_unsigned());
            Record::begin()
        }
        _ => return Err(Slow),
    };
    Ok(record.commit(0))
}

fn place(part: &[Word]) -> (u64, u64) {
    (part.as_ptr().addr() as u64, size_of_val(part) as u64)
}

fn get(state: &Word32, part: &[Word], to: u64) -> Result<Record, Slow> {
    let (from, len) = Some(place(part)).filter(|_| state.get() == LENT).ok_or(Slow)?;
    require(to, len, Use::Store)?;
    let mut record = Record::begin();
    copy(to, from, len);
    record.add(to, from, len, false);
    Ok(record)
}

fn set(
    state: &Word32,
    part: &[Word],
    from: u64,
    is_valid: fn(u64) -> bool,
) -> Result<Record, Slow> {
    let (to, len) = place(part);
    require(from, len, Use::Load)?;
    is_valid(from).then_some(()).ok_or(Slow)?;
    copy(to, from, len);
    state.set(CHANGED);
    Ok(Record::begin())
}

/// Whether `xrstor` takes it, in the standard form.
fn is_standard_image(image: u64) -> bool {
    let (mxcsr, [in_use, format, reserved]) =
        (read::<u32>(image + 24), read::<[u64; 3]>(image + 512));
    mxcsr >> 16 == 0 && in_use & !settings().xcr0.get() == 0 && format | reserved == 0
}
