//! The first process inside, which runs the program and passes on what it does.

use core::convert::Infallible;

use crate::channel::{Channel, Frame, MOST_INPUT, MOST_OUTPUT};
use crate::initramfs::Command;
use crate::linux::{self, Doing, ENOENT, Errno, Failure, Fd, O_RDWR};
use crate::linux::{POLLIN, POLLOUT, SEED_LEN, SIGCHLD, SIGKILL, SIGPIPE};
use crate::{FAILED, give_up, root, verdicts};

/// The major number of consoles.
const TTY: usize = 4;
const EVERY_PROCESS: usize = usize::MAX;

pub fn run() -> Result<Infallible, Failure> {
    let terminal = linux::make_character_device(c"/channel", TTY, 1)
        .and_then(|()| Fd::open(c"/channel", O_RDWR))
        .and_then(|terminal| terminal.make_raw().map(|()| terminal))
        .doing("open the channel to the outside")?;
    let channel = Channel { input: terminal, output: terminal };
    let end = supervise(&channel).unwrap_or_else(|failure| {
        let _ = channel.send(Frame::Data(2, failure.line().as_bytes()));
        Frame::Exited(FAILED)
    });
    let _ = channel.send(end);
    // The launcher ends the kernel. If init ended first, that would be a panic.
    loop {
        let _ = linux::poll([], true);
    }
}

/// Gives the frame that says how the program has ended.
fn supervise(channel: &Channel) -> Result<Frame<'static>, Failure> {
    let accounts = verdicts::keep_accounts()
        .doing("watch for crashes, for which this kernel must have CONFIG_BSD_PROCESS_ACCT")?;
    let end = start(channel)?.run(channel).doing("pass on the program's output")?;
    let own = if let Frame::Killed(signal) = end { Some(signal) } else { None };
    verdicts::send_crashes(accounts, channel, own).doing("pass on the crashes inside")?;
    verdicts::send_sdk_lines(channel).doing("pass on an SDK's lines").map(|()| end)
}

fn await_seed(channel: &Channel) -> Result<(), Errno> {
    let random = Fd::open(c"/dev/urandom", O_RDWR)?;
    channel.send(Frame::Booted)?;
    match channel.receive(&mut [0; SEED_LEN]) {
        Some(Frame::Seed(seed)) => random.reseed(&seed).map(|()| random.close()),
        _ => Err(linux::EPIPE),
    }
}

fn start(channel: &Channel) -> Result<Relay, Failure> {
    const START: &str = "start the program";
    let command = Command::read().doing(START)?;
    root::set_up()?;
    verdicts::make_sdk_file().doing("make the file for an SDK's lines")?;
    linux::change_directory(command.directory).doing("enter the working directory inside")?;
    let signals = Fd::for_signals(&[SIGCHLD, SIGPIPE]).doing(START)?;
    let [its_input, input] = Fd::pipe().doing(START)?;
    let [output, its_output] = Fd::pipe().doing(START)?;
    let [error, its_error] = Fd::pipe().doing(START)?;
    await_seed(channel).doing("seed the kernel's random numbers")?;
    let Some(program) = linux::fork().doing(START)? else {
        let its_error = if command.has_one_output { its_output } else { its_error };
        let kept = linux::keep_only([its_input, its_output, its_error]);
        let errno = kept.map_or_else(
            |errno| errno,
            |()| linux::execute(command.program, command.arguments, command.environment),
        );
        let status = if errno == ENOENT { 127 } else { 126 };
        give_up(Failure("run the program inside", Some(errno)), status)
    };
    [its_input, its_output, its_error].into_iter().for_each(Fd::close);
    Ok(Relay { program, signals, streams: [input, output, error].map(Some) })
}

struct Relay {
    program: usize,
    signals: Fd,
    /// The pipes to the program's standard streams, while they are open.
    streams: [Option<Fd>; 3],
}

impl Relay {
    /// Gives the frame that says how the program has ended, once all its output has been taken.
    fn run(mut self, channel: &Channel) -> Result<Frame<'static>, Errno> {
        let (received, output) = (linux::allocate(MOST_INPUT)?, linux::allocate(MOST_OUTPUT)?);
        let input = linux::allocate(MOST_INPUT)?;
        let (mut input_len, mut may_send, mut last_sent, mut end) = (0, true, 2, None);
        channel.send(Frame::Taken)?;
        loop {
            let wanted = |file: Option<Fd>, is_wanted, events| {
                file.filter(|_| is_wanted).map(|file| (file, events))
            };
            let interests = [
                wanted(self.streams[0], input_len != 0, POLLOUT),
                wanted(self.streams[1], may_send, POLLIN),
                wanted(self.streams[2], may_send, POLLIN),
                Some((channel.input, POLLIN)),
                Some((self.signals, POLLIN)),
            ];
            let ready = linux::poll(interests, !may_send || end.is_none())?;
            let [has_room, .., has_frame, has_signal] = ready;
            // They take turns.
            let stream = [3 - last_sent, last_sent].into_iter().find(|&it| ready[usize::from(it)]);
            match stream.and_then(|it| Some((it, self.streams[usize::from(it)]?))) {
                Some((stream, pipe)) => match pipe.read(output)? {
                    0 => self.close(stream),
                    len => {
                        channel.send(Frame::Data(stream, &output[..len]))?;
                        (may_send, last_sent) = (false, stream);
                    }
                },
                None if may_send && let Some(end) = end => return Ok(end),
                None => {}
            }
            if let Some(pipe) = self.streams[0].filter(|_| has_room) {
                let result = pipe.write_all(&input[..core::mem::take(&mut input_len)]);
                channel.send(result.map_or(Frame::Refused(0), |()| Frame::Taken))?;
            }
            if has_frame {
                match channel.receive(received).ok_or(linux::EPIPE)? {
                    Frame::Data(_, []) => self.close(0),
                    Frame::Data(_, data) => {
                        input_len = data.len();
                        input[..input_len].copy_from_slice(data);
                    }
                    Frame::Taken => may_send = true,
                    Frame::Refused(stream) => {
                        self.close(stream);
                        may_send = true;
                    }
                    Frame::Signal(signal) => linux::kill(self.program, signal),
                    Frame::Booted
                    | Frame::Seed(_)
                    | Frame::Crashed(..)
                    | Frame::Exited(_)
                    | Frame::Killed(_) => {}
                }
            }
            if has_signal {
                self.signals.take_signal()?;
                end = self.reap().or(end);
            }
        }
    }

    /// What the program has left running ends with it, as in a container.
    fn reap(&self) -> Option<Frame<'static>> {
        let ended = core::iter::from_fn(linux::reap).filter(|&(pid, _)| pid == self.program);
        let (_, [signal, code]) = ended.last()?;
        linux::kill(EVERY_PROCESS, SIGKILL);
        Some(if signal == 0 { Frame::Exited(code) } else { Frame::Killed(signal) })
    }

    fn close(&mut self, stream: u8) {
        self.streams[usize::from(stream)].take().into_iter().for_each(Fd::close);
    }
}
