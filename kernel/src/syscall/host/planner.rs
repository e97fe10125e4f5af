//! Guest memory and scratch memory as the kernel reaches them for a call's plan.
//!
//! Where the guest could store only the start of a buffer, its stand-in ends at the hole after the scratch
//! memory. So the host faults where it would have, and does what Linux does then.

use std::ops::Range;

use hindsight_abi::call::{BAD_ADDRESS, Memory, Output};
use hindsight_vmm::{Access, AddrRange, PAGE_SIZE, USER_RANGE, UserAddr};

use super::net;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::syscall::io::read::fault::writable_len;
use crate::task::Task;

/// The most that one attempt receives through scratch memory. No datagram is as long.
const MOST_PLACED: u64 = 64 << 20;
/// A longer buffer in memory that outsiders can write is not copied.
const LONGEST_BOUNCED: u64 = 1 << 20;
const SMALLEST_BLOCK: u64 = 512;
/// Linux's default `optmem_max`.
const LONGEST_CONTROL: u64 = 128 << 10;

pub struct Planner<'t, 'k> {
    task: &'t mut Task<'k>,
    scratch: Range<u64>,
    descriptor_end: i32,
    /// How much is in use from the start, and from the end.
    used: u64,
    used_at_end: Option<u64>,
    /// What scratch memory is to hold.
    contents: Vec<(u64, Vec<u8>)>,
    /// The guest's address and bytes of the last structure that has been copied, whose fields are loaded next.
    copied: (u64, Vec<u8>),
    outputs: Vec<Output>,
    pub is_capped: bool,
}

fn size(len: u64) -> usize {
    usize::try_from(len).expect("usize has 64 bits")
}

/// Linux refuses a buffer that is not in user space before it has anything to put there.
fn bad_address(at: u64, len: u64) -> u64 {
    if at.saturating_add(len) > USER_RANGE.end.0 { u64::MAX << 63 } else { BAD_ADDRESS }
}

impl<'t, 'k> Planner<'t, 'k> {
    pub fn new(task: &'t mut Task<'k>) -> SysResult<Self> {
        let (scratch, end) = task.host().map(|host| (host.scratch(), host.descriptor_end()))?;
        let (descriptor_end, (contents, copied, outputs)) =
            (end.try_into().unwrap_or(i32::MAX), Default::default());
        Ok(Self {
            task,
            scratch,
            descriptor_end,
            used: 0,
            used_at_end: None,
            contents,
            copied,
            outputs,
            is_capped: false,
        })
    }

    fn take(&mut self, len: u64) -> u64 {
        let start = self.scratch.start + self.used;
        self.used += len.max(1).next_multiple_of(16);
        start
    }

    /// Gives the address at which the host will find the bytes.
    pub fn store(&mut self, bytes: Vec<u8>) -> u64 {
        let at = self.take(bytes.len() as u64);
        self.contents.push((at, bytes));
        at
    }

    /// Gives the outputs, unless the scratch memory was too small. It has then grown, and needs a new plan.
    pub fn finish(self) -> SysResult<Option<Vec<Output>>> {
        let (host, needed) = (self.task.host()?, self.used + self.used_at_end.unwrap_or(0));
        if needed > self.scratch.end - self.scratch.start {
            return if host.grow_scratch(needed)? { Ok(None) } else { Err(Errno::ENOMEM.into()) };
        }
        self.contents.iter().try_for_each(|(at, bytes)| host.write_scratch(*at, bytes))?;
        Ok(Some(self.outputs))
    }

    fn is_shadowed(&self, at: u64, len: u64) -> bool {
        self.task.kernel.machine.is_shadowed(self.task.space, UserAddr(at), len)
    }

    /// The real memory of a long buffer, if the host has that in one piece.
    fn real_address(&mut self, at: u64, len: u64, access: Access) -> SysResult<Option<u64>> {
        if len <= LONGEST_BOUNCED || self.task.accessible(UserAddr(at), len, access)? < len {
            return Ok(None);
        }
        Ok(self.task.kernel.machine.real_address(self.task.space, UserAddr(at), len)?)
    }

    /// What is taken next is aligned as the guest's buffer is, which direct I/O may need.
    fn align_like(&mut self, at: u64, len: u64) {
        if len >= SMALLEST_BLOCK && at.is_multiple_of(SMALLEST_BLOCK) {
            self.used = self.used.next_multiple_of(PAGE_SIZE);
        }
    }

    /// The host cannot read a shadow where the guest has it.
    fn shadowed_input(&mut self, at: u64, len: u64) -> SysResult {
        if let Some(real) = self.real_address(at, len, Access::Read)? {
            return Ok(real);
        }
        let mut bytes = vec![0; size(self.task.accessible(UserAddr(at), len, Access::Read)?)];
        let got = self.task.kernel.machine.read(self.task.space, UserAddr(at), &mut bytes)?;
        bytes.truncate(got);
        if got as u64 == len {
            self.align_like(at, len);
            return Ok(self.store(bytes));
        }
        if got == 0 || self.used_at_end.is_some() {
            return Ok(BAD_ADDRESS);
        }
        let start = self.scratch.end.wrapping_sub(*self.used_at_end.insert(got as u64));
        self.contents.push((start, bytes));
        Ok(start)
    }

    /// Gives how many of the bytes the guest can access, which the host now can too.
    fn reach(&mut self, at: u64, len: u64, access: Access) -> SysResult<u64> {
        let len = self.task.accessible(UserAddr(at), len, access)?;
        self.task.kernel.machine.expose(self.task.space, AddrRange::new(at, at + len), access)?;
        Ok(len)
    }
}

impl Memory for Planner<'_, '_> {
    type Error = SysError;

    fn input(&mut self, at: u64, len: u64) -> SysResult {
        if self.is_shadowed(at, len) {
            return self.shadowed_input(at, len);
        }
        Ok(if len == 0 || self.reach(at, len, Access::Read)? != 0 {
            at
        } else {
            bad_address(at, len)
        })
    }

    fn control(&mut self, at: u64, len: u64) -> SysResult {
        if len > LONGEST_CONTROL {
            return Err(Errno::ENOBUFS.into());
        }
        let mut control = self.task.read_bytes(UserAddr(at), size(len))?;
        net::translate_sent(self.task, &mut control)?;
        Ok(self.store(control))
    }

    fn load(&mut self, at: u64, len: u64) -> SysResult {
        let (mut bytes, (start, copied)) = ([0; 8], &self.copied);
        match copied.get(size(at.wrapping_sub(*start))..).and_then(|it| it.get(..size(len))) {
            Some(field) => bytes[..field.len()].copy_from_slice(field),
            None => self.task.read_into(UserAddr(at), &mut bytes[..size(len)])?,
        }
        Ok(u64::from_le_bytes(bytes))
    }

    fn copy(&mut self, at: u64, len: u64) -> SysResult {
        self.copied = (at, self.task.read_bytes(UserAddr(at), size(len))?);
        Ok(self.store(self.copied.1.clone()))
    }

    fn patch(&mut self, at: u64, value: u64) {
        let holds = |(start, bytes): &&mut (u64, Vec<u8>)| {
            (*start..*start + bytes.len() as u64).contains(&at)
        };
        if let Some((start, bytes)) = self.contents.iter_mut().rev().find(holds) {
            bytes[size(at - *start)..][..8].copy_from_slice(&value.to_le_bytes());
        }
    }

    fn place(&mut self, output: &mut Output, preset: bool) -> SysResult<()> {
        let wanted = output.room.min(MOST_PLACED.saturating_sub(self.used));
        let mut room = writable_len(self.task, UserAddr(output.guest), size(wanted))? as u64;
        self.is_capped |= room == wanted && wanted < output.room;
        // Linux lets a timeout lie in memory that it cannot write.
        if preset
            && self.task.accessible(UserAddr(output.guest), wanted, Access::Read)? == wanted
            && wanted == 16
        {
            room = wanted;
        }
        (output.host, output.room) = match room {
            _ if room == output.room => (self.take(room), room),
            1.. if self.used_at_end.is_none() => {
                (self.scratch.end.wrapping_sub(*self.used_at_end.insert(room)), room)
            }
            _ => (bad_address(output.guest, output.room), 0),
        };
        if preset {
            self.contents.push((
                output.host,
                self.task.read_bytes(UserAddr(output.guest), size(output.room))?,
            ));
        }
        Ok(())
    }

    fn expose(&mut self, output: &mut Output) -> SysResult<()> {
        if self.is_shadowed(output.guest, output.room) {
            let Some(real) = self.real_address(output.guest, output.room, Access::Write)? else {
                self.align_like(output.guest, output.room);
                return self.place(output, false);
            };
            output.host = real;
            return Ok(());
        }
        match self.reach(output.guest, output.room, Access::Write)? {
            0 if output.room != 0 => {
                (output.host, output.room) = (bad_address(output.guest, output.room), 0)
            }
            room => output.room = room,
        }
        Ok(())
    }

    fn add(&mut self, output: Output) -> SysResult<()> {
        self.outputs.push(output);
        Ok(())
    }

    fn descriptor_end(&self) -> i32 {
        self.descriptor_end
    }
}
