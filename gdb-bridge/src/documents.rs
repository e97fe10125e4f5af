//! The descriptions of the process that gdb reads in pieces with `qXfer`.

use std::fmt::Write;

use hindsight_vmm::{Backing, Pid};

use crate::debuggee::Mapped;
use crate::inferior::Inferior;
use crate::text::{printable, xml};
use crate::thread_locals::PROGRAM;

/// What to add to the reply to `qSupported`.
pub(crate) const FEATURES: &str = ";qXfer:auxv:read+;qXfer:exec-file:read+;qXfer:libraries-svr4:read+;qXfer:threads:read+\
     ;qXfer:siginfo:read+";

const SIGINFO_BYTES: usize = 128;

/// Keeps a document from its first piece to its last.
#[derive(Default)]
pub(crate) struct Documents {
    name: String,
    content: Vec<u8>,
}

impl Documents {
    /// The unescaped reply to `qXfer:NAME:read:ANNEX:OFFSET,LENGTH`, if NAME is one of ours.
    /// `tid` is the thread that the debugger has selected.
    pub fn answer(&mut self, packet: &[u8], inferior: &mut Inferior, tid: Pid) -> Option<Vec<u8>> {
        let fields: Vec<&str> =
            str::from_utf8(packet.strip_prefix(b"qXfer:")?).ok()?.split(':').collect();
        let [name, "read", _annex, window] = fields[..] else { return None };
        let (offset, length) = window.split_once(',')?;
        let offset = usize::from_str_radix(offset, 16).ok()?;
        let length = usize::from_str_radix(length, 16).ok()?;
        if offset == 0 || name != self.name {
            *self = Self { content: compose(name, inferior, tid)?, name: name.to_owned() };
        }
        let rest = self.content.get(offset..).unwrap_or_default();
        Some(match rest.split_at_checked(length) {
            Some((piece, [_, ..])) => [b"m", piece].concat(),
            _ => [b"l", rest].concat(),
        })
    }
}

fn compose(name: &str, inferior: &mut Inferior, tid: Pid) -> Option<Vec<u8>> {
    Some(match name {
        "auxv" => {
            let words = inferior.shown_auxv().flat_map(|(key, value)| [key, value]);
            words.flat_map(u64::to_le_bytes).collect()
        }
        "exec-file" => inferior.program.clone().into(),
        "libraries-svr4" => libraries(inferior).into(),
        "siginfo" => signal_info(inferior, tid),
        "threads" => threads(inferior).into(),
        _ => return None,
    })
}

fn libraries(inferior: &mut Inferior) -> String {
    let (mut libraries, program) = (inferior.libraries(), inferior.program_as_library());
    let mut list = r#"<library-list-svr4 version="1.0""#.to_owned();
    if inferior.is_lldb {
        // lldb has no other way to learn which program it is looking at.
        libraries.splice(..0, program);
    } else {
        inferior.module_ids.note_list(&libraries, program.is_some_and(|it| it.has_thread_locals));
        if !libraries.is_empty() {
            let _ = write!(list, r#" main-lm="{PROGRAM:#x}""#);
        }
    }
    list.push('>');
    // gdb knows the first namespace by this address. Given another, gdb 18 takes each library for a new
    // one at every look, and loses the breakpoints in the loader that tell it of the next.
    let namespace = inferior.loader_rendezvous().unwrap_or(0);
    for library in libraries {
        // `lm` only tells libraries apart, and comes back in `qGetTLSAddr`.
        let _ = write!(
            list,
            r#"<library name="{}" lm="{dynamic:#x}" l_addr="{:#x}" l_ld="{dynamic:#x}" lmid="{namespace:#x}"/>"#,
            xml(inferior.files.shown(&library.path).as_bytes()),
            library.bias,
            dynamic = library.dynamic,
        );
    }
    list + "</library-list-svr4>"
}

/// Where no signal is due, it is that of the trap by which a live process would have stopped.
fn signal_info(inferior: &Inferior, tid: Pid) -> Vec<u8> {
    let due = inferior.thread(tid).and_then(|thread| inferior.timeline.signal_info(thread.id));
    let trap = [libc::SIGTRAP, 0, libc::SI_KERNEL].map(i32::to_le_bytes);
    let mut info = due.unwrap_or(trap.as_flattened()).to_vec();
    info.resize(SIGINFO_BYTES, 0);
    info
}

fn threads(inferior: &Inferior) -> String {
    let mut list = "<threads>".to_owned();
    for thread in inferior.threads() {
        let (pid, tid, name) = (inferior.shown_pid.0, thread.tid.0, xml(&thread.name));
        let _ = write!(list, r#"<thread id="p{pid:x}.{tid:x}" name="{name}"/>"#);
    }
    list + "</threads>"
}

/// The text of `/proc/PID/maps`, which gdb reads to find the vDSO and for `info proc mappings`.
pub(crate) fn maps(inferior: &Inferior) -> String {
    let mut text = String::new();
    for Mapped { region, source } in inferior.mappings() {
        let (start, end, allowed) = (region.range.start.0, region.range.end.0, region.protection);
        let flags = [(allowed.read, 'r'), (allowed.write, 'w'), (allowed.execute, 'x')];
        let flags = String::from_iter(flags.map(|(set, flag)| if set { flag } else { '-' }));
        let sharing = if matches!(region.backing, Backing::Shared { .. }) { 's' } else { 'p' };
        let (offset, inode, name) = source.map_or((0, 0, String::new()), |(object, offset)| {
            (offset, u64::from(object.id.0) + 1, printable(&object.name))
        });
        let _ =
            writeln!(text, "{start:x}-{end:x} {flags}{sharing} {offset:08x} 00:00 {inode} {name}");
    }
    text
}
