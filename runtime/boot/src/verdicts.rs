//! What a run is judged by besides its status, and would be lost with the kernel: the crashes of other processes, and the
//! lines that Antithesis's SDKs write.

use core::ffi::CStr;

use crate::channel::{Channel, Frame, MOST_INPUT, MOST_OUTPUT, SDK_STREAM};
use crate::linux::{self, EPIPE, Errno, Fd, O_CREAT, O_RDONLY, O_RDWR};
use crate::strings::Text;

pub const SDK_FILE: &CStr = c"/dev/antithesis/sdk.jsonl";
const SDK_DIRECTORY: &CStr = c"/dev/antithesis";
/// SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS.
const CRASHES: [u8; 7] = [4, 5, 6, 7, 8, 11, 31];
/// That of a record of acct(5), in versions 2 and 3.
const RECORD_LEN: usize = 64;

/// Has the kernel keep a record of each process that ends, in a file that the program cannot reach.
pub fn keep_accounts() -> Result<Fd, Errno> {
    linux::mount(c"tmpfs", c"/accounts", c"tmpfs", 0, c"")?;
    let file = Fd::open(c"/accounts/ended", O_RDWR | O_CREAT)?;
    linux::start_accounting(c"/accounts/ended").map(|()| file)
}

/// Tells of the first process that each signal has killed, but for the signal that has killed the program.
pub fn send_crashes(accounts: Fd, channel: &Channel, own: Option<u8>) -> Result<(), Errno> {
    let records = accounts.tail(usize::MAX)?.as_chunks::<RECORD_LEN>().0;
    let ends = records.iter().map(|record| {
        let (status, name) = if record[1] == 3 { (4, 48) } else { (32, 36) };
        (record[status] & 0x7f, CStr::from_bytes_until_nul(&record[name..]).unwrap_or_default())
    });
    let others = CRASHES.into_iter().filter(|&signal| Some(signal) != own);
    others
        .filter_map(|signal| ends.clone().find(|it| it.0 == signal))
        .try_for_each(|(signal, name)| channel.send(Frame::Crashed(signal, name.to_bytes())))
}

/// An SDK truncates its file. So that becomes a copy of the link `/proc/self`, which leads each process to a file of its own.
pub fn make_sdk_file() -> Result<(), Errno> {
    linux::make_directory(SDK_DIRECTORY);
    linux::open_to_all(SDK_DIRECTORY)?;
    Fd::open(SDK_FILE, O_RDWR | O_CREAT)?.close();
    linux::bind_link(c"/proc/self", SDK_FILE)
}

pub fn send_sdk_lines(channel: &Channel) -> Result<(), Errno> {
    let Ok(directory) = Fd::open(SDK_DIRECTORY, O_RDONLY) else { return Ok(()) };
    directory.visit_regular_files(&mut |name| {
        let path =
            Text::format(format_args!("/dev/antithesis/{}", name.to_str().unwrap_or_default()));
        let Ok(file) = Fd::open(path.as_c_str(), O_RDONLY) else { return Ok(()) };
        let text = file.tail(usize::MAX).inspect(|_| file.close())?;
        let len = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        text[..len].chunks(MOST_OUTPUT).try_for_each(|part| {
            channel.send(Frame::Data(SDK_STREAM, part))?;
            while !matches!(channel.receive(&mut [0; MOST_INPUT]).ok_or(EPIPE)?, Frame::Taken) {}
            Ok(())
        })
    })
}
