//! Which pages of a stored file may run directly, found a chunk at a time as guests come to them.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;

use hindsight_replay_log::PAGE_SIZE;
use hindsight_translator::{Hazard, Survey, VirtualCpu};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use rangemap::RangeSet;

use super::kept_survey::{Examined, Findings, KeptSurvey};
use super::{ObjectFile, outline};
use crate::index;

/// It takes about as long to examine as the fault that asks for it.
const CHUNK: u64 = 2 * PAGE_SIZE;
const MOST_SEGMENTS: usize = 64;
const MOST_CODE: u64 = 2 << 30;

/// It goes by offsets in the file. One that is no program has no such page.
#[derive(Default)]
pub struct CodeMap {
    /// Of all that lies between the start of its first executable segment and the end of its last. It is begun when a page is
    /// needed that the findings lack.
    survey: Option<Survey>,
    /// There is none if it is no program, or cannot be read.
    layout: Option<Layout>,
    findings: Findings,
    kept: Option<KeptSurvey>,
    examined: RangeSet<u64>,
    /// A mapping of it has been made executable, while it was being stored or afterwards.
    pub may_be_executed: [bool; 2],
    /// The pages with a hazard on which some space has faulted often.
    pub hot: BTreeSet<u64>,
    /// How many mappings have been made executable.
    uses: u64,
    /// The pages with no hazard, and those with none but [`Hazard::Timestamp`] too.
    harmless: [RangeSet<u64>; 2],
}

struct Layout {
    cpu: VirtualCpu,
    segments: Segments,
    /// The addresses from the first executable segment to the last, and those of all that the file has in memory.
    code: Range<u64>,
    image: Range<u64>,
}

/// The offsets of the pages of each executable one, with its address less its offset. No two overlap.
#[derive(Default)]
struct Segments(Vec<(Range<u64>, u64)>);

impl Segments {
    fn around(&self, offset: u64) -> Option<(Range<u64>, u64)> {
        self.0.iter().find(|it| it.0.contains(&offset)).cloned()
    }

    fn offset_of(&self, address: u64) -> Option<u64> {
        let offsets = self.0.iter().map(|(range, bias)| (range, address.wrapping_sub(*bias)));
        offsets.filter(|(range, offset)| range.contains(offset)).map(|it| it.1).next()
    }
}

impl CodeMap {
    pub fn new(file: &ObjectFile, cpu: &VirtualCpu) -> Self {
        let mut map = Self::default();
        map.layout = file.get().ok().and_then(|file| parse(&file, cpu));
        if let Some((kept, findings)) =
            map.layout.as_ref().and_then(|_| KeptSurvey::open(file, cpu))
        {
            findings.pages.iter().for_each(|(&page, it)| map.enter(page, it.hazard));
            (map.kept, map.findings) = (Some(kept), findings);
        }
        map
    }

    pub fn is_examined(&self, offset: u64) -> bool {
        self.examined.contains(&offset)
    }

    /// That of the page at `offset`.
    pub fn hazard(&mut self, file: &ObjectFile, offset: u64) -> Hazard {
        if !self.is_examined(offset) {
            self.examine(file, offset);
        }
        match self.harmless.each_ref().map(|pages| pages.contains(&offset)) {
            [true, _] => Hazard::None,
            [_, true] => Hazard::Timestamp,
            _ => Hazard::Special,
        }
    }

    /// One more mapping is about to be made executable. Each run of its pages takes a call and a mapping of the
    /// host's, so the more there have been, the wider the gaps between runs that are worth closing.
    pub fn note_use(&mut self, file: &ObjectFile) {
        self.uses += 1;
        if self.uses > 2 && self.uses.is_power_of_two() {
            let ends = self.examined.first().zip(self.examined.last());
            let known = ends.map_or(0..0, |(first, last)| first.start..last.end);
            let gaps =
                self.examined.gaps(&known).filter(|it| it.end - it.start <= self.uses * CHUNK / 2);
            for gap in Vec::from_iter(gaps) {
                gap.step_by(index(CHUNK)).for_each(|offset| self.examine(file, offset));
            }
        }
    }

    /// The pages that are known to be harmless, while the timestamp counter is hidden or while it is not.
    pub fn harmless(&self, hides_counter: bool) -> &RangeSet<u64> {
        &self.harmless[usize::from(hides_counter)]
    }

    /// See [`Survey::traps_in`]. It is for the page of `offset`, unless that very byte would trap.
    pub fn traps_around(&self, offset: u64) -> Option<&[Range<u16>]> {
        let traps = self.findings.pages.get(&(offset - offset % PAGE_SIZE))?.traps.as_deref()?;
        let byte = u16::try_from(offset % PAGE_SIZE).ok()?;
        Some(traps).filter(|all| !all.iter().any(|it| it.contains(&byte)))
    }

    /// See [`Survey::starts_in`].
    pub fn is_start(&self, offset: u64) -> bool {
        let (page, bit) =
            (self.findings.pages.get(&(offset - offset % PAGE_SIZE)), offset % PAGE_SIZE);
        page.and_then(|it| it.starts.get(index(bit / 8))).is_some_and(|it| it >> (bit % 8) & 1 != 0)
    }

    fn enter(&mut self, page: u64, hazard: Hazard) {
        let page = page..page.saturating_add(PAGE_SIZE);
        for (pages, most) in self.harmless.iter_mut().zip([Hazard::None, Hazard::Timestamp]) {
            pages.extend((hazard <= most).then_some(page.clone()));
        }
        self.examined.insert(page);
    }

    fn examine(&mut self, file: &ObjectFile, offset: u64) {
        let Some(Layout { cpu, segments, code, image }) = &self.layout else { return };
        let Some((range, bias)) = segments.around(offset) else { return };
        let survey = self.survey.get_or_insert_with(|| {
            let outline =
                file.get().map(|file| outline::read(&file, code.clone())).unwrap_or_default();
            let pages = code.start - code.start % PAGE_SIZE..code.end.next_multiple_of(PAGE_SIZE);
            Survey::new(cpu, pages, image.clone(), outline)
        });
        let start = offset - (offset - range.start) % CHUNK;
        let pages = start.wrapping_add(bias)..range.end.min(start + CHUNK).wrapping_add(bias);
        let mut is_readable = true;
        let mut read_pages = |start: u64, end: u64| {
            let mut bytes = vec![0; index(end.next_multiple_of(PAGE_SIZE) - start)];
            is_readable &= file.read(start, &mut bytes).is_ok();
            self.findings.note_read(start, &bytes);
            bytes
        };
        // Most functions lie in the chunk, which is then read once.
        let chunk = read_pages(start, start + CHUNK + PAGE_SIZE);
        let read = &mut |address: u64, bytes: &mut [u8]| {
            let Some(offset) = segments.offset_of(address) else { return bytes.fill(0) };
            let known = offset.checked_sub(start).and_then(|it| chunk.get(index(it)..));
            match known.and_then(|it| it.get(..bytes.len())) {
                Some(known) => bytes.copy_from_slice(known),
                None => {
                    let skipped = offset % PAGE_SIZE;
                    let pages = read_pages(offset - skipped, offset + bytes.len() as u64);
                    bytes.copy_from_slice(&pages[index(skipped)..][..bytes.len()]);
                }
            }
        };
        let found = survey.examine(pages, read).into_iter().map(|(page, hazard)| {
            let (starts, traps) = (survey.starts_in(page).into(), survey.traps_in(page));
            (page.wrapping_sub(bias), Examined { hazard, starts, traps })
        });
        let found = Vec::from_iter(found);
        if !is_readable {
            return (self.layout, self.kept) = (None, None);
        }
        for (page, examined) in found {
            self.enter(page, examined.hazard);
            self.findings.pages.insert(page, examined);
        }
    }
}

impl Drop for CodeMap {
    fn drop(&mut self) {
        self.kept.take().into_iter().for_each(|kept| kept.close(&self.findings));
    }
}

fn parse(file: &File, cpu: &VirtualCpu) -> Option<Layout> {
    let (data, len) = (&super::elf::cached(file), file.metadata().ok()?.len());
    let header = FileHeader64::<LE>::parse(data).ok()?;
    let loaded =
        header.program_headers(LE, data).ok()?.iter().filter(|it| it.p_type(LE) == PT_LOAD);
    let end = |start: u64, len: u64| start.checked_add(len).filter(|end| end >> 47 == 0);
    let start = loaded.clone().map(|it| it.p_vaddr(LE)).min()?;
    let image = start..loaded.clone().filter_map(|it| end(it.p_vaddr(LE), it.p_memsz(LE))).max()?;
    let (mut segments, mut taken) = (Segments::default(), [RangeSet::new(), RangeSet::new()]);
    let mut exact = RangeSet::new();
    for code in loaded
        .take(MOST_SEGMENTS)
        .filter(|it| it.p_flags(LE) & PF_X == PF_X && it.p_filesz(LE) != 0)
    {
        let (address, offset, size) = (code.p_vaddr(LE), code.p_offset(LE), code.p_filesz(LE));
        let pages = |start: u64| {
            Some(start - start % PAGE_SIZE..end(start, size)?.next_multiple_of(PAGE_SIZE))
        };
        for (taken, pages) in taken.iter_mut().zip([pages(address)?, pages(offset)?]) {
            if taken.overlaps(&pages)
                || address % PAGE_SIZE != offset % PAGE_SIZE
                || offset + size > len
            {
                return None;
            }
            taken.insert(pages);
        }
        exact.insert(address..end(address, size)?);
        segments.0.push((pages(offset)?, address.wrapping_sub(offset)));
    }
    let code = exact.first()?.start..exact.last()?.end;
    (code.end - code.start <= MOST_CODE).then(|| Layout { cpu: cpu.clone(), segments, code, image })
}
