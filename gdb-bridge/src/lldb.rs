//! The packets that lldb adds to gdb's protocol, as far as it needs them to find its way.
//!
//! `lldb/docs/lldb-gdb-remote.txt` in LLVM specifies them.

use hindsight_vmm::{Pid, UserAddr};

use crate::debuggee::Mapped;
use crate::inferior::Inferior;
use crate::text::{hex, printable, thread_id};

const TRIPLE: &[u8] = b"x86_64-unknown-linux-gnu";

/// Whether the packet shows that the debugger is lldb.
pub(crate) fn is_greeting(packet: &[u8]) -> bool {
    packet == b"qHostInfo"
}

/// `last_stop` is the thread of the latest stop, and the reply that reported it.
pub(crate) fn answer(
    packet: &[u8],
    inferior: &Inferior,
    last_stop: &(Pid, Vec<u8>),
) -> Option<Vec<u8>> {
    let machine = || format!("triple:{};ostype:linux;endian:little;ptrsize:8;", hex(TRIPLE));
    let reply = match str::from_utf8(packet).ok()? {
        "qHostInfo" => machine(),
        "qProcessInfo" => format!("pid:{:x};{}", inferior.shown_pid.0, machine()),
        other => match other.strip_prefix("qMemoryRegionInfo:") {
            Some(addr) => region(inferior, UserAddr(u64::from_str_radix(addr, 16).ok()?)),
            None => {
                let tid = thread_id(other.strip_prefix("qThreadStopInfo")?)?;
                if tid == last_stop.0 {
                    return Some(last_stop.1.clone());
                }
                format!("T00thread:{:x};{}", tid.0, thread_name(inferior, tid))
            }
        },
    };
    Some(reply.into())
}

/// A field of a stop reply.
pub(crate) fn thread_name(inferior: &Inferior, tid: Pid) -> String {
    let name = inferior.thread(tid).map(|thread| printable(&thread.name)).unwrap_or_default();
    format!("hexname:{};", hex(name.as_bytes()))
}

/// The fields of a stop that has no signal or breakpoint to explain it.
pub(crate) fn explanation(text: &str) -> String {
    format!("reason:exception;description:{};", hex(text.as_bytes()))
}

/// The mapping that holds `addr`, or the gap from there to the next.
fn region(inferior: &Inferior, addr: UserAddr) -> String {
    let next = inferior.mappings().into_iter().find(|mapped| addr < mapped.region.range.end);
    let Some(Mapped { region, source }) = next.clone().filter(|it| it.region.range.contains(addr))
    else {
        let end = next.map_or(u64::MAX, |mapped| mapped.region.range.start.0);
        return format!("start:{:x};size:{:x};", addr.0, end - addr.0);
    };
    let (start, end, allowed) = (region.range.start.0, region.range.end.0, region.protection);
    let flags = [(allowed.read, "r"), (allowed.write, "w"), (allowed.execute, "x")];
    let flags = flags.map(|(set, flag)| if set { flag } else { "" }).concat();
    let name = source.and_then(|(object, _)| inferior.files.shown_name(&object));
    let name = name.map(|name| format!("name:{};", hex(name.as_bytes()))).unwrap_or_default();
    format!("start:{start:x};size:{:x};permissions:{flags};{name}", end - start)
}
