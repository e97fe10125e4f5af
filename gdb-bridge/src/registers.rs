//! The registers as gdb sees them: their description, and their values in the same order.

use std::fmt::Write;
use std::sync::LazyLock;

use hindsight_vmm::Registers;

// Offsets in an XSAVE image (Intel SDM volume 1, sections 10.5.1 and 13.4).
const FCW: usize = 0;
const FSW: usize = 2;
const ABRIDGED_TAGS: usize = 4;
const FOP: usize = 6;
const FIP: usize = 8;
const FDP: usize = 16;
const MXCSR: usize = 24;
const ST: usize = 32;
const XMM: usize = 160;
const IN_USE: usize = 512;
const YMM_HIGH: usize = 576;

/// What Linux puts in `cs`, `ss`, `ds`, `es`, `fs` and `gs`.
const SELECTORS: [u32; 6] = [0x33, 0x2b, 0, 0, 0, 0];

const EFLAGS_TYPE: &str = r#"<flags id="i386_eflags" size="4">
<field name="CF" start="0" end="0"/><field name="PF" start="2" end="2"/>
<field name="AF" start="4" end="4"/><field name="ZF" start="6" end="6"/>
<field name="SF" start="7" end="7"/><field name="TF" start="8" end="8"/>
<field name="IF" start="9" end="9"/><field name="DF" start="10" end="10"/>
<field name="OF" start="11" end="11"/><field name="AC" start="18" end="18"/>
<field name="ID" start="21" end="21"/></flags>"#;

const VECTOR_TYPE: &str = r#"<vector id="v4f" type="ieee_single" count="4"/>
<vector id="v2d" type="ieee_double" count="2"/><vector id="v16i8" type="int8" count="16"/>
<vector id="v8i16" type="int16" count="8"/><vector id="v4i32" type="int32" count="4"/>
<vector id="v2i64" type="int64" count="2"/><union id="vec128">
<field name="v4_float" type="v4f"/><field name="v2_double" type="v2d"/>
<field name="v16_int8" type="v16i8"/><field name="v8_int16" type="v8i16"/>
<field name="v4_int32" type="v4i32"/><field name="v2_int64" type="v2i64"/>
<field name="uint128" type="uint128"/></union>"#;

static DESCRIPTION: LazyLock<String> = LazyLock::new(|| {
    let named = |names: &str, bits: u32, kind: &str, group: &str| {
        names.split_whitespace().fold(String::new(), |mut xml, name| {
            let _ = write!(xml, r#"<reg name="{name}" bitsize="{bits}" type="{kind}"{group}/>"#);
            xml
        })
    };
    let numbered = |pattern: &str, count: u32| -> String {
        (0..count).map(|number| pattern.replace('N', &number.to_string()) + " ").collect()
    };
    let feature = |name: &str, parts: &[&str]| {
        format!(r#"<feature name="org.gnu.gdb.i386.{name}">{}</feature>"#, parts.concat())
    };
    let core = [
        EFLAGS_TYPE,
        &named("rax rbx rcx rdx rsi rdi", 64, "int64", ""),
        &named("rbp rsp", 64, "data_ptr", ""),
        &named("r8 r9 r10 r11 r12 r13 r14 r15", 64, "int64", ""),
        &named("rip", 64, "code_ptr", ""),
        &named("eflags", 32, "i386_eflags", ""),
        &named("cs ss ds es fs gs", 32, "int32", ""),
        &named(&numbered("stN", 8), 80, "i387_ext", ""),
        &named("fctrl fstat ftag fiseg fioff foseg fooff fop", 32, "int", r#" group="float""#),
    ];
    let sse = [
        VECTOR_TYPE,
        &named(&numbered("xmmN", 16), 128, "vec128", ""),
        &named("mxcsr", 32, "int", r#" group="vector""#),
    ];
    [
        r#"<?xml version="1.0"?><!DOCTYPE target SYSTEM "gdb-target.dtd"><target version="1.0">"#,
        "<architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>",
        &feature("core", &core),
        &feature("sse", &sse),
        // Without this feature gdb knows nothing of shared libraries or signal frames.
        &feature("linux", &[&named("orig_rax", 64, "int", "")]),
        &feature("segments", &[&named("fs_base gs_base", 64, "int", "")]),
        &feature("avx", &[&named(&numbered("ymmNh", 16), 128, "uint128", "")]),
        "</target>",
    ]
    .concat()
});

/// The integer register at this place in the description.
pub(crate) fn by_number(r: &Registers, number: u16) -> Option<u64> {
    let index = usize::from(number);
    Some(match number {
        0..18 => r.to_array()[hindsight_vmm::condition::general_register(number).unwrap_or(index)],
        18..24 => SELECTORS[index - 18].into(),
        58 => r.fs_base,
        59 => r.gs_base,
        _ => return None,
    })
}

pub(crate) enum X86_64 {}

impl gdbstub::arch::Arch for X86_64 {
    type Usize = u64;
    type Registers = RegisterFile;
    type BreakpointKind = usize;
    type RegId = ();

    fn target_description_xml() -> Option<&'static str> {
        Some(&DESCRIPTION)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RegisterFile {
    pub general: Registers,
    /// An XSAVE image. Registers beyond its end are unavailable.
    pub vector: Vec<u8>,
    /// The system call that the thread has stopped for.
    pub syscall: Option<u64>,
}

impl RegisterFile {
    /// With the values in `bytes`, which are in the order of the description. Selectors, the x87
    /// pointers and `orig_rax` cannot be set.
    pub fn updated(&self, mut bytes: &[u8]) -> Option<Self> {
        let mut take = |len: usize| bytes.split_off(..len);
        let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &it| word << 8 | u64::from(it));
        let mut new = self.clone();
        let mut general = self.general.to_array();
        for index in [0, 3, 1, 2, 6, 7, 5, 4].into_iter().chain(8..=16) {
            general[index] = word(take(8)?);
        }
        general[17] = word(take(4)?);
        take(4 * SELECTORS.len())?;
        for index in 0..8 {
            new.save(ST + 16 * index, take(10)?);
        }
        new.save(FCW, &take(4)?[..2]);
        new.save(FSW, &take(4)?[..2]);
        let tags = word(take(4)?);
        let is_full = |physical: &u8| tags >> (2 * physical) & 3 != 3;
        new.save(ABRIDGED_TAGS, &[(0..8).filter(is_full).map(|physical| 1 << physical).sum()]);
        take(5 * 4)?;
        new.save(XMM, take(16 * 16)?);
        new.save(MXCSR, take(4)?);
        take(8)?;
        (general[18], general[19]) = (word(take(8)?), word(take(8)?));
        new.save(YMM_HIGH, take(16 * 16)?);
        new.general = Registers::from_array(general);
        if new.vector != self.vector {
            let components = if new.vector.len() > YMM_HIGH { 0b111 } else { 0b11 };
            new.vector.get_mut(IN_USE).into_iter().for_each(|in_use| *in_use |= components);
        }
        Some(new)
    }

    fn save(&mut self, offset: usize, bytes: &[u8]) {
        if let Some(place) = self.vector.get_mut(offset..offset + bytes.len()) {
            place.copy_from_slice(bytes);
        }
    }

    fn saved(&self, offset: usize, len: usize) -> impl Iterator<Item = Option<u8>> {
        (offset..offset + len).map(|index| self.vector.get(index).copied())
    }

    /// The x87 tag word, of which the image keeps only whether each register is empty.
    fn tags(&self) -> Option<u32> {
        let image = self.vector.get(..XMM)?;
        let top = usize::from(image[FSW + 1] >> 3 & 7);
        let tag = |physical: usize| {
            let value = &image[ST + 16 * ((physical + 8 - top) % 8)..][..10];
            let exponent = u16::from_le_bytes([value[8], value[9]]) & 0x7fff;
            match exponent {
                _ if image[ABRIDGED_TAGS] >> physical & 1 == 0 => 3,
                0 if value[..8] == [0; 8] => 1,
                1..0x7fff if value[7] & 0x80 != 0 => 0,
                _ => 2,
            }
        };
        Some((0..8).map(|physical| tag(physical) << (2 * physical)).sum())
    }
}

impl gdbstub::arch::Registers for RegisterFile {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.general.rip
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        let r = &self.general;
        let known = |value: u64| value.to_le_bytes().map(Some);
        let widened = |offset| self.saved(offset, 2).chain([Some(0); 2]);
        let mut bytes = Vec::new();
        for value in [r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.rsp] {
            bytes.extend(known(value));
        }
        for value in [r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip] {
            bytes.extend(known(value));
        }
        bytes.extend(&known(r.rflags)[..4]);
        bytes.extend(SELECTORS.into_iter().flat_map(u32::to_le_bytes).map(Some));
        bytes.extend((0..8).flat_map(|index| self.saved(ST + 16 * index, 10)));
        bytes.extend(widened(FCW).chain(widened(FSW)));
        bytes.extend(self.tags().map_or([None; 4], |tags| tags.to_le_bytes().map(Some)));
        bytes.extend([FIP + 4, FIP, FDP + 4, FDP].into_iter().flat_map(|at| self.saved(at, 4)));
        bytes.extend(widened(FOP));
        bytes.extend(self.saved(XMM, 16 * 16).chain(self.saved(MXCSR, 4)));
        let orig_rax = self.syscall.unwrap_or(u64::MAX);
        bytes.extend([orig_rax, r.fs_base, r.gs_base].into_iter().flat_map(known));
        bytes.extend(self.saved(YMM_HIGH, 16 * 16));
        bytes.into_iter().for_each(write_byte);
    }

    /// Never used: see [`Self::updated`].
    fn gdb_deserialize(&mut self, _bytes: &[u8]) -> Result<(), ()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gdbstub::arch::Registers as _;

    use super::*;

    #[test]
    fn values_fill_the_description_and_missing_avx_is_unavailable() {
        let sizes = DESCRIPTION.split("bitsize=\"").skip(1);
        let bits: usize =
            sizes.map(|rest| rest.split('"').next().unwrap().parse::<usize>().unwrap()).sum();
        let mut bytes = Vec::new();
        RegisterFile { vector: vec![0; YMM_HIGH], ..RegisterFile::default() }
            .gdb_serialize(|byte| bytes.push(byte));
        assert_eq!(bytes.len() * 8, bits);
        assert_eq!(bytes.iter().position(Option::is_none), Some(bytes.len() - 256));
    }

    #[test]
    fn what_is_written_is_read_back() {
        let serialize = |file: &RegisterFile| {
            let mut bytes = Vec::new();
            file.gdb_serialize(|byte| bytes.extend(byte));
            bytes
        };
        let blank = RegisterFile { vector: vec![0; YMM_HIGH + 256], ..RegisterFile::default() };
        let mut full = blank.clone();
        full.general = Registers::from_array(std::array::from_fn(|index| 1 + index as u64));
        (0..=250).cycle().zip(&mut full.vector).for_each(|(value, byte)| *byte = value);
        full.vector[FOP..MXCSR].fill(0);
        let bytes = serialize(&full);
        assert_eq!(serialize(&blank.updated(&bytes).unwrap()), bytes);
        assert_eq!(full.updated(&bytes), Some(full));
        assert_eq!(blank.updated(&bytes[1..]), None);
    }

    #[test]
    fn numbers_are_places_in_the_description() {
        let names = DESCRIPTION.split("<reg name=\"").skip(1).map(|rest| rest.split('"').next());
        let (rbx, r9, rip, fs_base) = (1, 2, 3, 4);
        let registers = Registers { rbx, r9, rip, fs_base, rflags: 5, ..Registers::default() };
        let values = (0..).zip(names).map(|(number, name)| (name, by_number(&registers, number)));
        let set = values.filter(|(_, value)| matches!(value, Some(1..=5)));
        let names: Vec<_> = set.filter_map(|(name, _)| name).collect();
        assert_eq!(names, ["rbx", "r9", "rip", "eflags", "fs_base"]);
    }

    #[test]
    fn tags_follow_the_top_of_the_x87_stack() {
        // After `fld1; fldz`, physical register 7 is valid and 6 is zero.
        let mut vector = vec![0; YMM_HIGH];
        vector[FSW + 1] = 6 << 3;
        vector[ABRIDGED_TAGS] = 0xc0;
        vector[ST + 16 + 7..][..3].copy_from_slice(&[0x80, 0xff, 0x3f]);
        assert_eq!(RegisterFile { vector, ..RegisterFile::default() }.tags(), Some(0x1fff));
    }
}
