//! The process outside, which boots the kernel and stands in for the program.

use core::convert::Infallible;
use core::ffi::CStr;

use crate::channel::{Channel, Frame, MOST_INPUT, MOST_OUTPUT, SDK_STREAM};
use crate::initramfs::{self, Command};
use crate::linux::{
    self, Doing, EPIPE, Errno, Failure, Fd, O_APPEND, O_CREAT, O_RDONLY, O_RDWR, POLLIN,
};
use crate::linux::{SIGCHLD, SIGIO, SIGKILL, SIGPIPE};
use crate::strings::{Strings, Text};
use crate::verdicts::SDK_FILE;
use crate::{FAILED, filter, give_up};

/// The user's come after these, and so prevail.
const KERNEL_ARGUMENTS: [&CStr; 8] = [
    c"mem=1G",
    c"initrd=/proc/self/fd/3",
    c"con=none",
    c"con0=fd:0,fd:1",
    c"con1=fd:4,fd:5",
    // Most of a boot would go to timing a delay loop and RAID's checksums, and to starting a process for
    // each old terminal, serial line and slab.
    c"pty.legacy_count=0",
    c"lpj=10000000",
    // The last two would make a directory and a socket on the host.
    c"initcall_blacklist=raid6_select_algo,calibrate_xor_blocks,ssl_init,slab_sysfs_init,make_umid_init,mconsole_init",
];
const MEMORY_BYTES: usize = 1 << 30;
/// The directories that may hold the kernel's memory, as variables.
const TEMPORARY: [&CStr; 3] = [c"TMPDIR=/dev/shm", c"TMPDIR=/tmp", c"TMPDIR=/var/tmp"];
/// SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM and SIGTERM are passed on.
const SIGNALS: [u8; 10] = [1, 2, 3, 6, 10, 12, 14, 15, SIGPIPE, SIGCHLD];
/// A simulation adds it to the kernel's arguments.
const SIMULATED: &CStr = c"hindsight.simulated";
const SHOWN_BYTES: usize = 2048;

pub fn run(arguments: Strings, environment: Strings) -> Result<Infallible, Failure> {
    const BOOT: &str = "boot the kernel";
    let mut words = arguments.iter().skip(1);
    let file = words.next().unwrap_or_default();
    let further = words.clone().take_while(|&it| it != c"--");
    let mut words = words.skip(further.clone().count() + 1);
    let [input, output, error] = [0, 1, 2].map(|fd| Fd(fd).identity().ok());
    // What is opened below must not pass for a standard stream.
    for _ in [input, output, error].iter().filter(|it| it.is_none()) {
        Fd::open(c"/dev/null", O_RDONLY).doing(BOOT)?;
    }
    let command = Command {
        has_one_output: output == error,
        directory: linux::working_directory().doing("find the working directory")?,
        program: words.next().unwrap_or_default(),
        arguments: Strings::collect(words).doing(BOOT)?,
        environment,
    };
    let is_simulated = further.clone().any(|it| it == SIMULATED);
    let arguments = Strings::collect([file].into_iter().chain(KERNEL_ARGUMENTS).chain(further));
    let signals = Fd::for_signals(&SIGNALS).doing(BOOT)?;
    let kernel = arguments.and_then(|it| Kernel::boot(file, it, &command)).doing(BOOT)?;
    let end = kernel.relay(signals, is_simulated);
    // Its group goes first and all at once, as a process that outlived it would run wild and crash. It may not have one yet.
    linux::kill(kernel.pid.wrapping_neg(), SIGKILL);
    linux::kill(kernel.pid, SIGKILL);
    match end? {
        Some(Frame::Exited(code)) => linux::exit(code),
        Some(Frame::Killed(signal)) => linux::die_of(signal),
        _ => {
            let _ = kernel.show_last_messages();
            Err(Failure("go on: the kernel has stopped, with the messages above", None))
        }
    }
}

struct Kernel {
    pid: usize,
    channel: Channel,
    messages: Fd,
}

impl Kernel {
    fn boot(file: &CStr, arguments: Strings, command: &Command) -> Result<Self, Errno> {
        let (initramfs, messages) = (initramfs::make(command)?, Fd::in_memory(c"kernel.log")?);
        let ([its_input, output], [input, its_output]) = (Fd::pipe()?, Fd::pipe()?);
        let null = Fd::open(c"/dev/null", O_RDONLY)?;
        let environment = Strings::collect([temporary_directory(), c"HOME=/"].into_iter())?;
        let Some(pid) = linux::fork()? else {
            let errno = linux::die_with_parent()
                .and_then(|()| {
                    linux::keep_only([null, messages, messages, initramfs, its_input, its_output])
                })
                .and_then(|()| filter::install())
                .map_or_else(|errno| errno, |()| linux::execute(file, arguments, environment));
            give_up(Failure("run the kernel", Some(errno)), FAILED)
        };
        [initramfs, its_input, its_output, null].into_iter().for_each(Fd::close);
        Ok(Self { pid, channel: Channel { input, output }, messages })
    }

    /// Gives the frame that says how the program has ended, unless the kernel ends first.
    fn relay(&self, signals: Fd, is_simulated: bool) -> Result<Option<Frame<'static>>, Failure> {
        const RELAY: &str = "pass on the program's input and output";
        let buffer = linux::allocate(MOST_OUTPUT).doing(RELAY)?;
        let (mut is_up, mut may_send, mut has_input) = (false, false, true);
        let mut sdk_file = None;
        loop {
            let input = (may_send && has_input).then_some(Fd::STDIN);
            let files = [Some(self.channel.input), Some(signals), input];
            let [has_frame, has_signal, is_input_ready] =
                linux::poll(files.map(|file| Some((file?, POLLIN))), true).doing(RELAY)?;
            if has_frame {
                match self.channel.receive(buffer) {
                    Some(Frame::Data(SDK_STREAM, lines)) => {
                        if is_simulated {
                            let file = sdk_file.map_or_else(
                                || Fd::open(SDK_FILE, O_RDWR | O_CREAT | O_APPEND),
                                Ok,
                            );
                            file.and_then(|it| sdk_file.insert(it).write_all(lines))
                                .doing("write an SDK's lines")?;
                        }
                        self.send(Frame::Taken);
                    }
                    Some(Frame::Crashed(signal, name)) => {
                        self.repeat_crash(signal, name, is_simulated).doing("pass on a crash")?;
                    }
                    Some(Frame::Data(stream, data)) => match Fd(stream.into()).write_all(data) {
                        Err(EPIPE) => self.send(Frame::Refused(stream)),
                        result => {
                            result.doing("write the program's output")?;
                            self.send(Frame::Taken);
                        }
                    },
                    Some(Frame::Booted) => {
                        self.send(Frame::Seed(
                            linux::draw_seed().doing("draw a seed for the kernel")?,
                        ));
                    }
                    Some(Frame::Taken) => (is_up, may_send) = (true, true),
                    Some(Frame::Refused(_)) => has_input = false,
                    Some(Frame::Exited(code)) => return Ok(Some(Frame::Exited(code))),
                    Some(Frame::Killed(signal)) => return Ok(Some(Frame::Killed(signal))),
                    Some(Frame::Signal(_) | Frame::Seed(_)) | None => return Ok(None),
                }
            } else if has_signal {
                match signals.take_signal().doing(RELAY)? {
                    SIGCHLD if linux::reap().is_some() => return Ok(None),
                    SIGCHLD | SIGPIPE => {}
                    signal if is_up => self.send(Frame::Signal(signal)),
                    signal => return Ok(Some(Frame::Killed(signal))),
                }
            }
            if is_input_ready && has_input {
                // `nohup` leaves an input that cannot be read.
                let len = Fd::STDIN.read(&mut buffer[..MOST_INPUT]).unwrap_or(0);
                (may_send, has_input) = (false, len != 0);
                self.send(Frame::Data(0, &buffer[..len]));
            }
        }
    }

    /// A child dies in the same way, so that the recording has the crash. A simulation fails for it, and so says whose it is.
    fn repeat_crash(&self, signal: u8, name: &[u8], is_simulated: bool) -> Result<(), Errno> {
        let line = Text::format(format_args!(
            "hindsight: signal {signal} killed {} inside\n",
            name.escape_ascii()
        ));
        let _ = if is_simulated { Fd::STDERR } else { self.messages }.write_all(line.as_bytes());
        linux::fork()?.map_or_else(|| linux::die_of(signal), linux::await_child)
    }

    /// If the kernel has gone, the channel's other direction says so.
    fn send(&self, frame: Frame) {
        let _ = self.channel.send(frame);
        // That is its interrupt, which the model's pipes do not raise.
        linux::kill(self.pid, SIGIO);
    }

    fn show_last_messages(&self) -> Result<(), Errno> {
        let tail = self.messages.tail(SHOWN_BYTES)?;
        let lines = tail.split_inclusive(|&byte| byte == b'\n');
        lines.skip((tail.len() == SHOWN_BYTES).into()).try_for_each(|it| Fd::STDERR.write_all(it))
    }
}

/// The first with room, or else that with most. Docker's /dev/shm is small, and no code can run from it.
fn temporary_directory() -> &'static CStr {
    let room = |it: &&CStr| linux::room_for_code(&it["TMPDIR=".len()..]).min(MEMORY_BYTES);
    TEMPORARY.into_iter().rev().max_by_key(room).unwrap_or_default()
}
