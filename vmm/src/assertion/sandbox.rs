//! The system calls of an assertion's body. None of them reaches the host, and all are undone.
//!
//! There is enough here for a body to allocate and print. What it asks of memory that the program
//! already has is either undone afterwards or, where that makes no difference to it, not done.

use hindsight_replay_log::{AddrRange, Backing, PAGE_SIZE, Protection, UserAddr};
use xxhash_rust::xxh3::xxh3_64;

use super::{Evaluation, MOST_TEXT, Verdict};
use crate::error::VmmError;
use crate::helper::arg;
use crate::regions::{Region, RegionMap, USER_RANGE, is_mappable};
use crate::space::Memory;

/// The most that one body may have mapped at a time.
const MOST_MAPPED: u64 = 8 << 30;
/// Keeps a body's mappings out of the gap under the main stack.
const ZONE: AddrRange = AddrRange::new(USER_RANGE.start.0, 0x7ff0_0000_0000);
const MOST_VECTORS: u64 = 1024;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Sandbox {
    /// What the body has mapped.
    own: RegionMap,
    /// The program's regions that the body has opened up, as they were, oldest first.
    opened: Vec<Region>,
    draws: u64,
}

impl Sandbox {
    /// The same numbers for every evaluation, so that a replay always has the same result.
    pub fn random(&mut self) -> u64 {
        self.draws += 1;
        xxh3_64(&self.draws.to_le_bytes())
    }

    pub fn restore(self, memory: &mut Memory) -> Result<(), VmmError> {
        self.opened
            .iter()
            .rev()
            .try_for_each(|region| memory.protect(region.range, region.protection))?;
        self.own.iter().try_for_each(|region| memory.unmap(region.range))
    }
}

/// A result, or an errno.
type Answer = Result<u64, i32>;

impl Evaluation<'_, '_> {
    pub(super) fn syscall(&mut self) -> Result<Option<Verdict>, VmmError> {
        let r = self.registers;
        let answer = match r.rax.cast_signed() {
            libc::SYS_write => self.print(r.rdi, &[[r.rsi, r.rdx]])?,
            libc::SYS_writev => self.print_vectors(r.rdi, r.rsi, r.rdx)?,
            libc::SYS_mmap => self.mmap(r.rdi, r.rsi, r.rdx, r.r10)?,
            libc::SYS_munmap => self.munmap(r.rdi, r.rsi)?,
            libc::SYS_mprotect => self.mprotect(r.rdi, r.rsi, r.rdx)?,
            libc::SYS_madvise if r.rdx == arg(libc::MADV_DONTNEED) => self.zero(r.rdi, r.rsi)?,
            // `dprintf` gives up on any other error.
            libc::SYS_lseek => Err(libc::ESPIPE),
            libc::SYS_mremap => Err(libc::ENOMEM),
            // A break of 0 is a failure to malloc, which then turns to mmap.
            libc::SYS_brk | libc::SYS_madvise | libc::SYS_rt_sigaction => Ok(0),
            libc::SYS_rt_sigprocmask => self.put_unless_null(r.rdx, &[0])?,
            libc::SYS_getpid => Ok(arg(self.context.pid.0)),
            libc::SYS_gettid => Ok(arg(self.context.tid.0)),
            libc::SYS_clock_gettime => self.put_unless_null(r.rsi, &self.time(1))?,
            libc::SYS_clock_getres => self.put_unless_null(r.rsi, &[0, 1])?,
            libc::SYS_getcpu => self.getcpu([r.rdi, r.rsi])?,
            libc::SYS_gettimeofday => self.put_unless_null(r.rdi, &self.time(1000))?,
            libc::SYS_time => {
                self.put_unless_null(r.rdi, &self.time(1)[..1])?.map(|_| self.time(1)[0])
            }
            libc::SYS_getrandom => {
                let len = r.rsi.min(256);
                let bytes: Vec<u8> =
                    (0..len).map(|_| self.sandbox.random().to_le_bytes()[0]).collect();
                self.put(r.rdi, &bytes)?.map(|_| len)
            }
            libc::SYS_futex if !waits(r.rsi) => Ok(0),
            libc::SYS_futex
            | libc::SYS_futex_waitv
            | libc::SYS_sched_yield
            | libc::SYS_nanosleep
            | libc::SYS_clock_nanosleep
            | libc::SYS_pause => return Ok(Some(Verdict::Skipped)),
            libc::SYS_exit | libc::SYS_exit_group => {
                return Ok(Some(Verdict::crashed("it called exit")));
            }
            libc::SYS_tgkill | libc::SYS_tkill | libc::SYS_kill => {
                let signal = if r.rax == arg(libc::SYS_tgkill) { r.rdx } else { r.rsi } & 0xff;
                let name = if signal == arg(libc::SIGABRT) { " (SIGABRT)" } else { "" };
                return Ok(Some(Verdict::crashed(format_args!("it raised signal {signal}{name}"))));
            }
            _ => Err(libc::EPERM),
        };
        // Only that kernel knows the ids, and has the rest of the pages.
        let asks_id = matches!(r.rax.cast_signed(), libc::SYS_getpid | libc::SYS_gettid);
        if (asks_id || answer == Err(libc::EFAULT)) && self.is_inside_kernel() {
            return Ok(Some(Verdict::Skipped));
        }
        self.registers.rax = answer.unwrap_or_else(|errno| arg(-errno));
        Ok(None)
    }

    fn print(&mut self, descriptor: u64, pieces: &[[u64; 2]]) -> Result<Answer, VmmError> {
        if !matches!(descriptor & 0xffff_ffff, 1 | 2) {
            return Ok(Err(libc::EPERM));
        }
        let mut total = 0;
        for &[address, len] in pieces {
            let bytes = self.read(address, len.min(16 * MOST_TEXT))?;
            if !self.is_muted {
                self.context.console.assertion_output(&bytes);
            }
            total += bytes.len() as u64;
            if (bytes.len() as u64) < len {
                return Ok(if total == 0 { Err(libc::EFAULT) } else { Ok(total) });
            }
        }
        Ok(Ok(total))
    }

    fn print_vectors(
        &mut self,
        descriptor: u64,
        vectors: u64,
        count: u64,
    ) -> Result<Answer, VmmError> {
        let bytes = self.read(vectors, 16 * count.min(MOST_VECTORS))?;
        let words: Vec<u64> =
            bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        self.print(descriptor, words.as_chunks().0)
    }

    fn mmap(
        &mut self,
        address: u64,
        len: u64,
        protection: u64,
        flags: u64,
    ) -> Result<Answer, VmmError> {
        if flags & arg(libc::MAP_ANONYMOUS) == 0 {
            return Ok(Err(libc::EPERM));
        }
        let mapped: u64 = self.sandbox.own.iter().map(|region| region.range.len()).sum();
        let regions = self.space.memory.regions();
        let range = len
            .checked_next_multiple_of(PAGE_SIZE)
            .filter(|&len| len <= MOST_MAPPED - mapped)
            .and_then(|len| match flags & arg(libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) {
                0 => AddrRange::at(regions.highest_free(ZONE, len, PAGE_SIZE)?, len),
                _ => pages(address, len).filter(|&range| {
                    regions.within(range).all(|r| self.sandbox.own.covers(r.range))
                }),
            });
        let Some(range) = range.filter(|range| !range.is_empty()) else {
            return Ok(Err(libc::ENOMEM));
        };
        self.unmap_own(range)?;
        let region = Region {
            range,
            protection: decode_protection(protection),
            backing: Backing::Anonymous,
        };
        let mapped = refusable(self.space.memory.map(self.objects, region))?;
        Ok(mapped.map(|_| {
            self.sandbox.own.insert(region);
            range.start.0
        }))
    }

    /// The program's own memory stays, as nothing could bring it back cheaply.
    fn munmap(&mut self, address: u64, len: u64) -> Result<Answer, VmmError> {
        pages(address, len)
            .map_or(Ok(Err(libc::EINVAL)), |range| self.unmap_own(range).map(|()| Ok(0)))
    }

    fn unmap_own(&mut self, range: AddrRange) -> Result<(), VmmError> {
        self.undo.drain_log(&self.space.memory)?;
        for region in self.sandbox.own.remove(range) {
            self.undo.forget(region.range);
            self.space.memory.unmap(region.range)?;
        }
        Ok(())
    }

    /// Access is only ever added, so that all that was written can be written back.
    fn mprotect(&mut self, address: u64, len: u64, protection: u64) -> Result<Answer, VmmError> {
        let (wanted, regions) = (decode_protection(protection), self.space.memory.regions());
        let Some(range) = pages(address, len).filter(|&range| regions.covers(range)) else {
            return Ok(Err(libc::ENOMEM));
        };
        for region in regions.within(range).collect::<Vec<Region>>() {
            let Protection { read, write, execute } = region.protection;
            let wider = Protection {
                read: read | wanted.read,
                write: write | wanted.write,
                execute: execute | wanted.execute,
            };
            if wider != region.protection {
                if let Err(errno) = refusable(self.space.memory.protect(region.range, wider))? {
                    return Ok(Err(errno));
                }
                let mut programs = RegionMap::default();
                programs.insert(region);
                self.sandbox
                    .own
                    .within(region.range)
                    .for_each(|own| drop(programs.remove(own.range)));
                self.sandbox.opened.extend(programs.iter());
            }
        }
        Ok(Ok(0))
    }

    /// `MADV_DONTNEED`, after which allocators count on zeros. They cope if it fails.
    fn zero(&mut self, address: u64, len: u64) -> Result<Answer, VmmError> {
        let Some(range) = pages(address, len).filter(|&range| self.sandbox.own.covers(range))
        else {
            return Ok(Err(libc::EPERM));
        };
        refusable(self.space.memory.discard(range))
    }

    /// Seconds, and the rest in units of `nanos` nanoseconds. Every clock stands at the recorded time.
    fn time(&self, nanos: u64) -> [u64; 2] {
        [self.unix_nanos / NANOS_PER_SECOND, self.unix_nanos % NANOS_PER_SECOND / nanos]
    }

    /// A body runs on the first processor of the first node.
    fn getcpu(&mut self, addresses: [u64; 2]) -> Result<Answer, VmmError> {
        let mut answer = Ok(0);
        for address in addresses.into_iter().filter(|&address| address != 0) {
            answer = answer.and(self.put(address, &0u32.to_le_bytes())?);
        }
        Ok(answer)
    }

    fn put_unless_null(&mut self, address: u64, words: &[u64]) -> Result<Answer, VmmError> {
        if address == 0 {
            Ok(Ok(0))
        } else {
            self.put(address, zerocopy::IntoBytes::as_bytes(words))
        }
    }

    fn put(&mut self, address: u64, bytes: &[u8]) -> Result<Answer, VmmError> {
        self.undo.save(&self.space.memory, address, bytes.len() as u64)?;
        let written = self.space.memory.write(UserAddr(address), bytes)?;
        Ok(if written == bytes.len() { Ok(0) } else { Err(libc::EFAULT) })
    }
}

fn waits(futex_operation: u64) -> bool {
    let waiting = [
        libc::FUTEX_WAIT,
        libc::FUTEX_WAIT_BITSET,
        libc::FUTEX_LOCK_PI,
        libc::FUTEX_LOCK_PI2,
        libc::FUTEX_WAIT_REQUEUE_PI,
    ];
    waiting.map(arg).contains(&(futex_operation & 0x7f))
}

fn pages(address: u64, len: u64) -> Option<AddrRange> {
    AddrRange::at(UserAddr(address), len.checked_next_multiple_of(PAGE_SIZE)?)
        .filter(|&range| is_mappable(range))
}

fn decode_protection(bits: u64) -> Protection {
    let has = |bit: i32| bits & arg(bit) != 0;
    Protection {
        read: has(libc::PROT_READ),
        write: has(libc::PROT_WRITE),
        execute: has(libc::PROT_EXEC),
    }
}

fn refusable(result: Result<(), VmmError>) -> Result<Answer, VmmError> {
    match result {
        Err(VmmError::Refused(error)) => Ok(Err(error.raw_os_error().unwrap_or(libc::ENOMEM))),
        result => result.map(|()| Ok(0)),
    }
}
