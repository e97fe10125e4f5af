//! `hindsight dump`: a line for each event in the style of strace.

mod blocking;
mod call;
mod payload;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use hindsight_kernel::signal_name;
use hindsight_replay_log::{
    Cause, Effect, Event, Exception, ExitStatus, Instruction, Pid, Register, ThreadId,
};

use crate::arguments::DumpArguments;
use crate::confine::confine;
use crate::status::Status;
use crate::terminal::{self, Unbuffered};
use crate::text::{self, shell_word};
use blocking::Lookahead;
use payload::Payloads;

/// Where the text of an effect is cut off. One can hold a mebibyte of bytes.
const LONGEST_EFFECT: usize = 256;

const ARGUMENTS: [Register; 6] =
    [Register::Rdi, Register::Rsi, Register::Rdx, Register::R10, Register::R8, Register::R9];

pub fn run(arguments: &DumpArguments) -> Result<Status> {
    let recording = arguments.recording.open()?;
    let platform = arguments.platform.resolve()?;
    confine(&["/dev/kvm".into()]).context("cannot confine the replay")?;
    let command: Vec<_> = recording.header().command.iter().map(|word| shell_word(word)).collect();
    let mut printer = Printer {
        command: command.join(" "),
        shows_effects: arguments.effects,
        lookahead: Lookahead::new(recording.events()?),
        payloads: Payloads::new(&recording, platform),
        threads: BTreeMap::new(),
    };
    let mut out = BufWriter::new(Unbuffered(io::stdout()));
    let mut events = recording.events()?;
    for (number, event) in (0..).zip(&mut events) {
        let written = printer.print(&mut out, number, &event?);
        if written.is_err() {
            return terminal::check_output(written).map(|()| Status::Passed);
        }
    }
    terminal::check_output(out.flush())?;
    if events.trailer().is_none() {
        terminal::warn_incomplete();
    }
    Ok(Status::Passed)
}

struct Printer<'a> {
    payloads: Payloads<'a>,
    command: String,
    shows_effects: bool,
    lookahead: Lookahead,
    threads: BTreeMap<ThreadId, Thread>,
}

#[derive(Default)]
struct Thread {
    tid: Pid,
    pid: Pid,
    /// The number and the arguments of its latest system call.
    call: (u64, [u64; 6]),
}

impl Printer<'_> {
    fn print(&mut self, out: &mut impl Write, number: u64, event: &Event) -> io::Result<()> {
        let mut tid = self.threads.get(&event.thread).map(|thread| thread.tid);
        let mut lines = vec![self.describe(number, event)];
        for effect in &event.effects {
            match *effect {
                Effect::CreateThread { thread, pid, tid: created, .. } => {
                    self.threads.insert(thread, Thread { tid: created, pid, ..Thread::default() });
                    tid.get_or_insert(created);
                }
                // A thread of a snapshot may be in a call.
                Effect::Registers { thread, ref values } if number == 0 => {
                    let value =
                        |wanted| values.iter().find(|it| it.0 == wanted).map_or(0, |it| it.1);
                    let call = (value(Register::Rax), ARGUMENTS.map(value));
                    self.threads.entry(thread).and_modify(|it| it.call = call);
                }
                Effect::StartProcess { pid, .. } if number != 0 => {
                    lines.push(format!("+++ made process {pid} +++"));
                }
                Effect::Exec { ref arguments, .. } if number != 0 => {
                    let words: Vec<_> = text::words(arguments).map(shell_word).collect();
                    lines.push(format!("+++ runs {} +++", words.join(" ")));
                }
                Effect::EndThread { thread } => drop(self.threads.remove(&thread)),
                Effect::EndProcess { status: ExitStatus::Exited(code), .. } => {
                    lines.push(format!("+++ exited with {code} +++"));
                }
                Effect::EndProcess { status: ExitStatus::Killed(signal), .. } => {
                    lines.push(format!("+++ killed by {} +++", signal_name(signal)));
                }
                _ => {}
            }
        }
        let moment = event.moment(number).map_or("start".to_owned(), |it| it.to_string());
        let tid = tid.unwrap_or_default();
        lines.iter().try_for_each(|line| writeln!(out, "{moment:<28} {tid} {line}"))?;
        if self.shows_effects {
            event.effects.iter().try_for_each(|effect| print_effect(out, effect))?;
        }
        Ok(())
    }

    fn describe(&mut self, number: u64, event: &Event) -> String {
        let thread = self.threads.get_mut(&event.thread);
        let (pid, latest) = thread.as_ref().map(|it| (it.pid, it.call)).unwrap_or_default();
        let result = event.new_value(Register::Rax);
        let happening = match event.cause {
            Cause::Syscall { number: call, args } => {
                if let Some(thread) = thread {
                    thread.call = (call, args);
                }
                let sequel = self.lookahead.sequel(number, event.thread);
                let shown = self.payloads.describe(
                    (number, event),
                    pid,
                    (call, args),
                    result.or(Some(call)),
                );
                return call::entry(event, call, args, sequel, shown);
            }
            Cause::SyscallEnd => {
                let shown =
                    self.payloads.describe((number, event), pid, latest, result.or(Some(latest.0)));
                return call::resumed(event, latest.0, shown);
            }
            Cause::Start if event.effects.iter().any(|it| matches!(it, Effect::Resume { .. })) => {
                return format!("+++ a snapshot of {} +++", self.command);
            }
            Cause::Start => return format!("+++ started {} +++", self.command),
            Cause::Signal(signal) => signal_name(signal),
            Cause::Preempt => "preempted".to_owned(),
            Cause::Outside => "memory changed from outside".to_owned(),
            Cause::Instruction(Instruction::FarTransfer) => "far transfer".to_owned(),
            Cause::Instruction(instruction) => format!("{instruction:?}").to_lowercase(),
            Cause::Fault(Exception::Interrupt(vector)) => format!("interrupt {vector:#x}"),
            Cause::Fault(exception) => format!("{exception:?} fault"),
        };
        format!("--- {happening} ---")
    }
}

/// The text is derived from the type, so a new kind of effect needs nothing here.
fn print_effect(out: &mut impl Write, effect: &Effect) -> io::Result<()> {
    let mut text = io::Cursor::new([0; LONGEST_EFFECT]);
    let ending = if write!(text, "{effect:x?}").is_ok() { "" } else { "..." };
    let text = String::from_utf8_lossy(text.get_ref());
    writeln!(out, "    {}{ending}", text.trim_end_matches('\0'))
}
