//! No file makes the loader's checks or the reader of symbols panic or hang, and what the loader
//! accepts lies within the file and the address space.

#![no_main]

use std::io::Write;

use hindsight_kernel::Elf;
use hindsight_symbols::{Mapping, Search, Symbols, list_sites};
use hindsight_vmm::USER_RANGE;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut file, len) = (tempfile::NamedTempFile::new().unwrap(), input.len() as u64);
    file.write_all(input).unwrap();
    if let Ok(elf) = Elf::parse(file.as_file(), len) {
        for segment in &elf.segments {
            assert!(segment.file_size == 0 || segment.offset + segment.file_size <= len);
            assert!(segment.address + segment.memory_size <= USER_RANGE.end.0);
        }
    }

    list_sites(file.path());
    let mut symbols = Symbols::new(Search::default());
    symbols.exports(file.path(), b"program");
    symbols.source_files(file.path(), b"program");
    let mappings =
        [Mapping { range: 0..len, offset: 0, name: b"program".into(), path: file.path().into() }];
    for address in (0..len).step_by(0x440) {
        symbols.site(&mappings, address);
        symbols.backtrace(&mappings, [address; 16], address, &mut |_, _: &mut [u8]| true);
    }
});
