//! Mapping a program and its dynamic loader into a new address space.

use std::os::unix::fs::FileExt;

use hindsight_vmm::{
    AddrRange, Backing, NEAR_CODE, ObjectId, PAGE_SIZE, Protection, SpaceId, UserAddr,
};

use super::elf::{Elf, HEADER_ENTRY_SIZE, ProgramHeader};
use super::stack::InitialStack;
use super::{Image, Program, Start};
use crate::errno::Errno;
use crate::error::{RunError, SysResult, tolerate};
use crate::kernel::Kernel;
use crate::memory::{self, AddressSpace, DETACHED_HEAP, Zone, page_floor};
use crate::time::USER_HZ;
use crate::world::{Contents, Credentials};

const HWCAP2_FSGSBASE: u64 = 2;
/// What a signal frame needs beyond its XSAVE image, alignment included.
const SIGNAL_FRAME_OVERHEAD: u64 = 944;

pub struct Loaded {
    pub space: SpaceId,
    pub executable: Contents,
    pub start: Start,
}

impl Kernel {
    /// Makes a new space, or fails and leaves nothing behind.
    pub fn load(
        &mut self,
        program: Program,
        credentials: &Credentials,
        stack_limit: u64,
    ) -> SysResult<Loaded> {
        let space = self.machine.create_space()?;
        match self.fill_space(space, &program, credentials, stack_limit) {
            Ok(start) => Ok(Loaded { space, executable: program.executable.contents, start }),
            Err(error) => {
                self.machine.end_space(space)?;
                Err(error)
            }
        }
    }

    /// For a process that has lost its old program already. As on Linux, a failure leaves it to die of `SIGSEGV`.
    pub(super) fn load_into(
        &mut self,
        space: SpaceId,
        program: Program,
        credentials: &Credentials,
        stack_limit: u64,
    ) -> Result<Loaded, RunError> {
        let start = match tolerate(self.fill_space(space, &program, credentials, stack_limit))? {
            Some(start) => start,
            None => {
                self.spaces.insert(space, AddressSpace::default());
                Start {
                    rip: 0,
                    rsp: 0,
                    path: program.invocation.path,
                    arguments: program.invocation.arguments,
                }
            }
        };
        Ok(Loaded { space, executable: program.executable.contents, start })
    }

    fn fill_space(
        &mut self,
        space: SpaceId,
        Program { invocation, executable, loader }: &Program,
        credentials: &Credentials,
        stack_limit: u64,
    ) -> SysResult<Start> {
        if executable.contents.mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
            let path = String::from_utf8_lossy(&executable.contents.path);
            self.notices.once(format!("{path:?} runs without its set-id privileges"));
        }
        let elf = &executable.elf;
        let stack = memory::stack_range(stack_limit);
        let protection = Protection { execute: elf.executable_stack, ..Protection::READ_WRITE };
        self.machine.map(space, stack, protection, Backing::Anonymous)?;

        let (object, bias) = self.map_image(space, executable)?;
        let entry = elf.entry.wrapping_add(bias);
        // Before the loader, so that it has one address in all programs and they share its translation.
        let vdso = self.map_vdso(space)?;
        let (mut rip, mut loader_bias) = (entry, 0);
        if let Some(loader) = loader {
            (_, loader_bias) = self.map_image(space, loader)?;
            rip = loader.elf.entry.wrapping_add(loader_bias);
        }

        let cpu = self.machine.cpu();
        let auxv = vec![
            (libc::AT_SYSINFO_EHDR, vdso.0),
            (libc::AT_MINSIGSTKSZ, cpu.xsave_size() as u64 + SIGNAL_FRAME_OVERHEAD),
            (libc::AT_HWCAP, cpu.cpuid(1, 0)[3].into()),
            (libc::AT_PAGESZ, PAGE_SIZE),
            (libc::AT_CLKTCK, USER_HZ),
            (libc::AT_PHDR, elf.table_address.wrapping_add(bias)),
            (libc::AT_PHENT, HEADER_ENTRY_SIZE as u64),
            (libc::AT_PHNUM, elf.table_entries.into()),
            (libc::AT_BASE, loader_bias),
            (libc::AT_FLAGS, 0),
            (libc::AT_ENTRY, entry),
            (libc::AT_UID, credentials.uid.real.into()),
            (libc::AT_EUID, credentials.uid.effective.into()),
            (libc::AT_GID, credentials.gid.real.into()),
            (libc::AT_EGID, credentials.gid.effective.into()),
            (libc::AT_SECURE, credentials.is_set_id().into()),
            (libc::AT_HWCAP2, if cpu.cpuid(7, 0)[1] & 1 != 0 { HWCAP2_FSGSBASE } else { 0 }),
        ];
        let mut random = [0; 16];
        match is_go(&executable.contents) {
            true => self.world.fill_random(&mut random),
            false => self.world.fill_hardening_key(&mut random),
        }
        let initial = InitialStack::new(invocation, auxv, random);
        if self.machine.write(space, initial.rsp, &initial.bytes)? != initial.bytes.len() {
            return Err(Errno::E2BIG.into());
        }
        self.machine.set_program(space, object, initial.auxv.clone())?;

        let heap = if elf.relocatable { DETACHED_HEAP } else { elf.span.end };
        let layout = AddressSpace {
            heap: AddrRange { start: heap, end: heap },
            stack,
            code: extent(elf, bias, |protection| protection.execute),
            data: extent(elf, bias, |protection| protection.write),
            first_rsp: initial.rsp,
            arguments: initial.arguments,
            environment: initial.environment,
            auxv: initial.auxv,
            ..AddressSpace::default()
        };
        self.spaces.insert(space, layout);
        let (path, arguments) = (invocation.path.clone(), invocation.arguments.clone());
        Ok(Start { rip, rsp: initial.rsp.0, path, arguments })
    }

    /// Gives the image's object, and what was added to its addresses.
    fn map_image(&mut self, space: SpaceId, image: &Image) -> SysResult<(ObjectId, u64)> {
        let Image { contents, elf } = image;
        let regions = self.machine.regions(space)?;
        let range = if elf.relocatable {
            // The first image goes lowest, as an executable does on Linux.
            let lowest = AddrRange::at(NEAR_CODE.start, elf.span.len()).filter(|&range| {
                range.end <= NEAR_CODE.end
                    && range.start.0.is_multiple_of(elf.align)
                    && regions.is_free(range)
            });
            lowest.or_else(|| memory::place(regions, Zone::Code, elf.span.len(), elf.align))
        } else {
            Some(elf.span).filter(|&span| regions.is_free(span))
        };
        let bias = range.ok_or(Errno::ENOMEM)?.start.0.wrapping_sub(elf.span.start.0);
        let object = self.mapped_files().program_object(contents)?;
        for segment in &elf.segments {
            self.map_segment(space, object, segment, bias)?;
        }
        Ok((object, bias))
    }

    fn map_segment(
        &mut self,
        space: SpaceId,
        object: ObjectId,
        segment: &ProgramHeader,
        bias: u64,
    ) -> SysResult<()> {
        const ZEROS: [u8; 4096] = [0; 4096];
        let start = segment.address.wrapping_add(bias);
        let end = (start + segment.memory_size).next_multiple_of(PAGE_SIZE);
        let mut zeros = AddrRange::new(page_floor(start), end);
        let protection = segment.protection();
        if segment.file_size != 0 {
            let file_end = start + segment.file_size;
            zeros.start = UserAddr(file_end.next_multiple_of(PAGE_SIZE));
            let backing = Backing::Private { object, offset: page_floor(segment.offset) };
            let range = AddrRange::new(page_floor(start), zeros.start.0);
            self.machine.map(space, range, protection, backing)?;
            // The rest of the last page is cleared, if the segment is writable.
            if segment.memory_size > segment.file_size {
                let len = usize::try_from(zeros.start.0 - file_end).expect("less than a page");
                self.machine.write(space, UserAddr(file_end), &ZEROS[..len])?;
            }
        }
        if !zeros.is_empty() {
            let protection = Protection { execute: protection.execute, ..Protection::READ_WRITE };
            self.machine.map(space, zeros, protection, Backing::Anonymous)?;
        }
        Ok(())
    }
}

/// Go seeds its generators with `AT_RANDOM`. The note of its build id lies in a program's first page.
fn is_go(program: &Contents) -> bool {
    let mut page = [0; 4096];
    let _ = program.file.read_at(&mut page, 0);
    page.array_windows().any(|it| it == b"\x04\0\0\0Go\0\0")
}

/// The loaded addresses that the file's bytes of the chosen segments cover.
fn extent(elf: &Elf, bias: u64, chosen: impl Fn(Protection) -> bool) -> AddrRange {
    let ranges =
        elf.segments.iter().filter(|segment| chosen(segment.protection())).map(|segment| {
            let start = segment.address.wrapping_add(bias);
            AddrRange::new(start, start + segment.file_size)
        });
    ranges
        .reduce(|all, one| AddrRange { start: all.start.min(one.start), end: all.end.max(one.end) })
        .unwrap_or_default()
}
