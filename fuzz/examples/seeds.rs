//! Fills a directory with a first corpus for each target, from the frozen recordings.

use std::fs;
use std::path::PathBuf;

use hindsight_fuzz::{LOG, PACK, frozen, seal_log, seal_pack, unseal};
use hindsight_replay_log::{Recording, Writer, unpack};

const CONVERSATIONS: [&str; 5] = [
    "qSupported:multiprocess+;swbreak+;exec-events+\n?\nqfThreadInfo\nqC\nHg0\ng\np10\nm400000,40",
    "qXfer:features:read:target.xml:0,fff\nqXfer:auxv:read::0,fff\nqXfer:threads:read::0,fff\n\
     qXfer:exec-file:read::0,fff\nqXfer:libraries-svr4:read::0,fff\nqXfer:siginfo:read::0,80",
    "vCont?\nZ0,400200,1\nZ2,401000,8\nvCont;s\nvCont;c\nbs\nbc\nz0,400200,1\nQPassSignals:e;\nQCatchSyscalls:1",
    "vFile:setfs:0\nvFile:open:2f70726f63,0,0\nvFile:pread:1,100,0\nvFile:fstat:1\nvFile:close:1",
    "qRcmd,7768656e\nP0=0100000000000000\nM401000,1:00\nqHostInfo\nqMemoryRegionInfo:400000\nqGetTLSAddr:1,0,0\nD",
];

fn main() {
    let corpus = PathBuf::from(std::env::args_os().nth(1).expect("usage: seeds DIRECTORY"));
    let mut count = 0;
    let mut add = |target: &str, seed: &[u8]| {
        count += 1;
        fs::create_dir_all(corpus.join(target)).unwrap();
        fs::write(corpus.join(target).join(format!("seed-{count}")), seed).unwrap();
    };
    let scratch = tempfile::tempdir().unwrap();

    // Were the sealing wrong, the targets would test nothing but checksums.
    for name in ["processor", "memory", "family", "asserting"] {
        let log = fs::read(frozen(name).join("log")).unwrap();
        let parts = unseal(&LOG, &log);
        fs::write(scratch.path().join("log"), seal_log(&parts)).unwrap();
        assert!(Recording::open(scratch.path()).unwrap().events().unwrap().all(|it| it.is_ok()));
        add("log", &log);
        add("log", &parts);
        add("replay", &parts);

        // The same events as today's writer has them: as records, with references.
        let (old, again) = (Recording::open(&frozen(name)).unwrap(), scratch.path().join(name));
        let mut writer = Writer::create(&again, old.header()).unwrap();
        old.events().unwrap().for_each(|event| writer.append(&event.unwrap()).unwrap());
        drop(writer);
        let parts = unseal(&LOG, &fs::read(again.join("log")).unwrap());
        add("log", &parts);
        add("replay", &parts);
        for stored in fs::read_dir(frozen(name).join("files")).unwrap() {
            let program = fs::read(stored.unwrap().path()).unwrap();
            add("elf", &program);
            program.chunks(96).for_each(|code| add("translator", code));
        }
    }
    let pack = fs::read(frozen("family.pack")).unwrap();
    let parts = unseal(&PACK, &pack);
    fs::write(scratch.path().join("pack"), seal_pack(&parts)).unwrap();
    unpack(&scratch.path().join("pack"), &scratch.path().join("unpacked")).unwrap();
    add("pack", &pack);
    add("pack", &parts);

    // One that is linked dynamically, and has symbols and debug information.
    let (source, program) = (frozen("../../guests/gdb/plugin.c"), scratch.path().join("plugin"));
    let mut gcc = std::process::Command::new("gcc");
    gcc.args(["-g", "-shared", "-fPIC", "-I"]).arg(frozen("../../../vassert-guest/include"));
    assert!(gcc.arg(source).arg("-o").arg(&program).status().unwrap().success());
    add("elf", &fs::read(program).unwrap());
    CONVERSATIONS.iter().for_each(|packets| add("gdb_packets", packets.as_bytes()));
}
