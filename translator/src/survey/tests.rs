use super::*;
use crate::CpuLevel;

const START: u64 = 0x1_0000;
/// `mov eax, 0x90c3a20f`, in which `cpuid` and `ret` are hidden.
const HIDING: [u8; 5] = [0xb8, 0x0f, 0xa2, 0xc3, 0x90];

/// The hazards of two pages of `int3`, with these bytes at these offsets. Each is a function if it says so.
fn hazards(parts: &[(u64, &[u8], bool)]) -> Vec<Hazard> {
    hazards_after_tables(0, parts)
}

fn hazards_after_tables(tables_len: u64, parts: &[(u64, &[u8], bool)]) -> Vec<Hazard> {
    surveyed(tables_len, parts).1
}

fn surveyed(tables_len: u64, parts: &[(u64, &[u8], bool)]) -> (Survey, Vec<Hazard>) {
    let (mut file, range) = (vec![0xcc; 3 * index(PAGE)], START..START + 2 * PAGE);
    let mut functions = Vec::new();
    for &(offset, bytes, is_function) in parts {
        file[index(offset)..][..bytes.len()].copy_from_slice(bytes);
        let start = START + offset;
        functions.extend(is_function.then_some(start..start + bytes.len() as u64));
    }
    let cpu = VirtualCpu::new(CpuLevel::V2);
    let outline = Outline { code: START + tables_len..range.end, functions };
    let mut survey = Survey::new(&cpu, range.clone(), range.clone(), outline);
    let read = &mut |at: u64, bytes: &mut [u8]| {
        bytes.copy_from_slice(&file[index(at - START)..][..bytes.len()]);
    };
    let hazards = survey.examine(range, read).into_iter().map(|(_, hazard)| hazard).collect();
    (survey, hazards)
}

#[test]
fn a_mask_covers_each_hazard_and_all_that_is_unknown() {
    let (cpuid, ret) = ((16, &[0x90, 0x0f, 0xa2, 0xc3][..], true), (32, &[0xc3][..], true));
    let traps = |parts: &[_], page| surveyed(0, parts).0.traps_in(START + page);
    assert_eq!(traps(&[cpuid, (20, &[6], false), ret], 0), Some(vec![20..32, 17..18]));
    assert_eq!(traps(&[(PAGE - 2, &[0xb8], false), (PAGE, cpuid.1, true)], PAGE), None);
}

#[test]
fn a_mask_covers_all_of_a_function_that_may_run_off_its_sweep() {
    let hidden = [0x48, 0xb8, 0x90, 0x0f, 0xa2, 0x90, 0x90, 0x90, 0x90, 0x90, 0xc3];
    let by_branch = [&[0xeb, 2][..], &hidden].concat();
    let by_label = [&[0x48, 0x8d, 0x15, 4, 0, 0, 0, 0xff, 0xe2][..], &hidden].concat();
    let by_table = vec![0xff, 0x22, 0x0f, 0xa2, 0xc3]; // jmp [rdx], and what may be data
    for code in [by_branch, by_label, by_table] {
        let (survey, hazards) = surveyed(0, &[(16, &code, true)]);
        let whole = 16..16 + u16::try_from(code.len()).unwrap();
        assert_eq!((hazards[0], &survey.traps_in(START).unwrap()[0]), (Hazard::Special, &whole));
    }
}

#[test]
fn zeros_are_no_padding_if_code_runs_on_into_them() {
    let next = (18, &[0xe9, 0x0f, 0xa2, 0, 0][..], true);
    let after = |last| hazards(&[(16, &[last], true), (17, &[0], false), next])[0];
    assert_eq!([after(0xc3), after(0x90)], [Hazard::None, Hazard::Special]);
}

#[test]
fn padding_may_end_with_any_number_of_zeros() {
    for len in 4..8 {
        let (padding, next) = (&[0x0f, 0x1f, 0, 0x90, 0, 0, 0][..len], 17 + len as u64);
        let parts = [(16, &[0xc3][..], true), (17, padding, false), (next, &HIDING, true)];
        assert_eq!(hazards(&parts)[0], Hazard::None);
    }
}

#[test]
fn an_instruction_counts_for_the_page_of_its_first_byte() {
    for (bytes, hazard) in [
        (&[0x0f, 0xa2][..], Hazard::Special),   // cpuid
        (&[0xc5, 0xf8, 0x77], Hazard::Special), // vzeroupper, which this level lacks
        (&[0x66, 0x0f, 0x05], Hazard::Special), // syscall, with a prefix
        (&[0x0f, 0x31], Hazard::Timestamp),
        (&[0x0f, 0x05, 0x0f, 0x0b, 0xf4], Hazard::None), // syscall, ud2 and hlt
    ] {
        assert_eq!(hazards(&[(PAGE - 1, bytes, true)]), [hazard, Hazard::None], "{bytes:x?}");
    }
}

#[test]
fn a_hidden_instruction_is_dismissed_only_by_a_clean_sweep() {
    assert_eq!(hazards(&[(16, &HIDING, true)])[0], Hazard::None);
    assert_eq!(hazards(&[(16, &HIDING, false)])[0], Hazard::Special);
    assert_eq!(hazards(&[(16, &HIDING[..4], true)])[0], Hazard::Special);
}

#[test]
fn the_loaders_tables_count_only_if_a_branch_leads_into_them() {
    let (table, first) = ((PAGE + 16, &[0x0f, 0xa2][..], false), PAGE + 32);
    let with = |code| hazards_after_tables(first, &[table, (first, code, true)]);
    assert_eq!(with(&[0xc3]), [Hazard::Special, Hazard::None]);
    assert_eq!(with(&[0xeb, 0xee]), [Hazard::Special; 2]);
}

#[test]
fn padding_with_zeros_does_not_make_a_hazard_of_a_distance() {
    let load = [0x48, 0x8b, 0x05, 0xca, 0x01, 0, 0, 0xc3]; // mov rax, [rip + 0x1ca]; ret
    let (padded, end) = ([&load[..], &[0; 3], &load, &[0; 2001]].concat(), 2020);
    assert_eq!(hazards(&[(0, &padded, false), (end, &[0xc3], true)])[0], Hazard::None);
    let hidden = [&HIDING[..], &padded[5..]].concat();
    assert_eq!(hazards(&[(0, &hidden, false), (end, &[0xc3], true)])[0], Hazard::Special);
}

#[test]
fn a_branch_that_is_hidden_in_clean_code_counts_only_if_another_leads_to_it() {
    let hiding = [0xb8, 0xeb, 0x2e, 0x90, 0x90, 0xc3]; // mov eax, with `jmp 65` in it; ret
    let (code, target) = ((16, &hiding[..], false), (64, &HIDING[..], true));
    let (before, after) = ((15, &[0xc3][..], true), (22, &[0xc3][..], true));
    assert_eq!(hazards(&[before, code, after, target])[0], Hazard::None);
    let jump = (14, &[0xeb, 1][..], true);
    assert_eq!(hazards(&[jump, code, after, target])[0], Hazard::Special);
}

#[test]
fn code_with_no_unwind_table_may_skip_into_a_function() {
    let skip = [0x3c]; // cmp al, with the next byte
    assert_eq!(hazards(&[(15, &skip, false), (16, &HIDING, true)])[0], Hazard::Special);
}

#[test]
fn a_branch_off_the_sweep_is_a_hazard_unless_it_only_skips_a_prefix() {
    let jump = |to: u64| {
        let distance = u32::try_from(to - 21).unwrap().to_le_bytes();
        [&[0xe9][..], &distance].concat()
    };
    let locked = [0xf0, 0xff, 0x00, 0xc3]; // lock inc dword [rax]; ret
    for (target, offset, hazard) in [
        (&HIDING[..], 0, Hazard::None),
        (&HIDING[..], 1, Hazard::Special),
        (&locked[..], 1, Hazard::None),
    ] {
        let parts = [(16, &jump(PAGE + 64 + offset)[..], true), (PAGE + 64, target, true)];
        assert_eq!(hazards(&parts), [hazard; 2]);
    }
}
