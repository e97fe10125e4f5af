//! One debugger's conversation, and the filter for the packets that gdbstub has no hook for.

use gdbstub::stub::MultiThreadStopReason as GdbStop;
use hindsight_vmm::{Pid, ReplayError};

use crate::documents::{self, Documents};
use crate::execution::Execution;
use crate::inferior::Inferior;
use crate::stop::{Reason, Stop};
use crate::stub::{Answer, Stub};
use crate::target::{Target, to_gdb};
use crate::text::{hex, thread_id, unhex};
use crate::wire::{self, Wire};
use crate::{BridgeError, Guide, forks, lldb, module_ids, thread_locals, traps};

const FEATURES: &str = ";exec-events+;ReverseContinue+;ReverseStep+";
/// How much of a message goes in one packet.
const OUTPUT_BYTES: usize = 1024;

struct Session<'a, 'b> {
    wire: Wire,
    stub: Stub<'a>,
    target: Target<'a>,
    documents: Documents,
    execution: Execution<'b>,
    /// The thread that the debugger is asking about.
    selected: Pid,
    /// The only thread that `bc` and `bs` are to move, if there is one.
    alone: Option<Pid>,
    /// What the next `continue` does instead, and the process that was shown when it was asked for.
    errand: Option<(String, Pid)>,
    /// The thread of the latest stop, and the reply that reported it.
    last_stop: (Pid, Vec<u8>),
    /// The libraries that were loaded when lldb was last told to read their list.
    announced_libraries: Option<Vec<(String, u64)>>,
}

/// Serves the debugger until it leaves. If the replay broke down on the way, the debugger was told
/// and could go on looking, and the error is returned now.
pub(crate) fn serve(
    inferior: Inferior,
    wire: Wire,
    guide: &mut dyn Guide,
) -> Result<(), BridgeError> {
    let selected = inferior.pid;
    let mut target = Target::new(inferior);
    let mut session = Session {
        wire,
        stub: Stub::new(&mut target)?,
        target,
        documents: Documents::default(),
        execution: Execution::new(guide),
        selected,
        alone: None,
        errand: None,
        last_stop: (selected, b"S05".into()),
        announced_libraries: None,
    };
    let result = session.converse();
    session.execution.error.map_or(result, |error| Err(error.into()))
}

impl Session<'_, '_> {
    fn converse(&mut self) -> Result<(), BridgeError> {
        while let Some(packet) = self.wire.receive()? {
            let mut answer = self.answer(&packet)?;
            loop {
                match answer {
                    Answer::Resume => answer = self.resume()?,
                    Answer::Reply(reply) => break self.wire.send(&reply)?,
                    Answer::Farewell(reply) => return self.wire.send(&reply),
                }
            }
        }
        Ok(())
    }

    fn answer(&mut self, packet: &[u8]) -> Result<Answer, BridgeError> {
        if let Some(reply) = self.filter(packet) {
            return Ok(Answer::Reply(reply));
        }
        let text = str::from_utf8(packet).unwrap_or_default();
        if let Some(command) = text.strip_prefix("qRcmd,").and_then(unhex) {
            self.monitor(String::from_utf8_lossy(&command).trim())?;
            return Ok(Answer::Reply(b"OK".into()));
        } else if matches!(text, "bc" | "bs") {
            return self.reverse(text == "bs");
        } else if text == "QStartNoAckMode" {
            self.wire.stop_acknowledging();
        } else if let Some(tid) = text.strip_prefix("Hg") {
            self.selected = thread_id(tid).unwrap_or(self.last_stop.0);
        } else if let Some(tid) = text.strip_prefix("Hc") {
            self.alone = thread_id(tid);
        }
        let answer = self.stub.ask(&mut self.target, packet)?;
        Ok(match text {
            "?" => self.remember_stop(self.target.inferior.stop(Reason::Stepped).tid, answer),
            _ if text.starts_with("qSupported") => append(
                answer,
                &[documents::FEATURES, traps::FEATURES, forks::FEATURES, FEATURES].concat(),
            ),
            _ => answer,
        })
    }

    /// The reply, if the packet is not for gdbstub.
    fn filter(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        let Target { inferior, diversion, .. } = &mut self.target;
        if let Some(entry) = module_ids::answer(packet, inferior) {
            return Some(entry);
        }
        if packet.starts_with(b"qXfer:threads:read") {
            inferior.traps.end_command();
        }
        if lldb::is_greeting(packet) {
            (inferior.is_lldb, inferior.files.shows_links) = (true, true);
        }
        if let Some(reply) = forks::answer(packet, inferior) {
            return Some(reply);
        }
        if let Some(digits) = packet.strip_prefix(b"G") {
            let bytes = str::from_utf8(digits).ok().and_then(unhex);
            let done = bytes.and_then(|it| diversion.set_registers(inferior, self.selected, &it));
            return Some(if done.is_some() { b"OK".into() } else { b"E01".into() });
        }
        (self.documents.answer(packet, inferior, self.selected).map(|piece| wire::escape(&piece)))
            .or_else(|| inferior.traps.answer(packet, inferior.timeline, inferior.space))
            .or_else(|| thread_locals::answer(packet, inferior))
            .or_else(|| lldb::answer(packet, inferior, &self.last_stop))
    }

    fn monitor(&mut self, command: &str) -> Result<(), BridgeError> {
        let Target { inferior, diversion, .. } = &mut self.target;
        if command == "undo" {
            diversion.undo_calls(inferior).unwrap_or_else(|error| self.execution.break_down(error));
        } else if let (Some(word), Some((errand, _))) =
            (command.strip_prefix("word "), &mut self.errand)
        {
            errand.extend([" ", word]);
        } else if let Some(command) = command.strip_prefix("plan ") {
            self.errand = Some((command.to_owned(), inferior.pid));
        } else {
            let output = self.execution.guide.answer(inferior.timeline, command);
            self.errand = output.is_none().then(|| (command.to_owned(), inferior.pid));
            self.execution.messages.push(output.unwrap_or("`continue` will do that".to_owned()));
        }
        self.send_messages().map(drop)
    }

    /// gdbstub would step a thread of its own choice, so it is given the forward form. Unless gdb
    /// means one thread alone it names none, and the one to step is that which it last looked at.
    fn reverse(&mut self, steps: bool) -> Result<Answer, BridgeError> {
        let packet = match (steps, self.alone) {
            (true, Some(Pid(tid))) => format!("vCont;s:{tid:x}"),
            (true, None) => format!("vCont;s:{:x};c", self.selected.0),
            (false, Some(Pid(tid))) => format!("vCont;c:{tid:x}"),
            (false, None) => "vCont;c".to_owned(),
        };
        let answer = self.stub.ask(&mut self.target, packet.as_bytes())?;
        self.target.request.backward = true;
        Ok(answer)
    }

    fn resume(&mut self) -> Result<Answer, BridgeError> {
        self.wire.program_runs();
        let Stop { tid, reason } = self.run().unwrap_or_else(|error| {
            self.execution.break_down(error);
            let Stop { tid, reason } = self.target.inferior.stop(Reason::Announced);
            Stop { tid: self.target.request.lone_step().unwrap_or(tid), reason }
        });
        let last_message = self.send_messages()?;
        if matches!(reason, Reason::Interrupted | Reason::Announced) {
            self.wire.interrupt_reported();
        }

        let inferior = &mut self.target.inferior;
        inferior.syscall = match reason {
            Reason::SyscallEntry(number) | Reason::SyscallReturn(number) => Some((tid, number)),
            _ => inferior.syscall.filter(|_| inferior.timeline.is_diverted()),
        };
        let field = match reason {
            Reason::Exec if inferior.is_lldb => "reason:exec;".to_owned(),
            Reason::Exec => format!("exec:{};", hex(inferior.program.as_bytes())),
            Reason::Fork(child) => inferior.forks.announce(inferior.leading_thread_of(child)),
            Reason::Announced | Reason::EndOfHistory { .. } if inferior.is_lldb => {
                lldb::explanation(last_message.lines().next().unwrap_or_default())
            }
            _ => reason.field(),
        };
        let stop = match reason {
            Reason::Gone => GdbStop::Exited(0),
            _ => GdbStop::SignalWithThread { tid: to_gdb(tid), signal: reason.signal() },
        };
        let answer = append(self.stub.report(&mut self.target, stop)?, &field);
        Ok(self.remember_stop(tid, answer))
    }

    /// A resume is an errand, a call, or what it seems.
    fn run(&mut self) -> Result<Stop, ReplayError> {
        let Target { inferior, request, diversion, .. } = &mut self.target;
        let (execution, interrupted) = (&mut self.execution, &mut || self.wire.interrupted());
        let was_shown_nowhere = inferior.stand_in.take().is_some();
        execution.messages.extend(forks::check_choice(inferior));
        if let Some(stop) = execution.next_news(inferior) {
            return Ok(stop);
        }
        if let Some((command, pid)) = &self.errand {
            // No other thread could be reported while gdb is getting past a breakpoint.
            if let Some(tid) = request.lone_step().filter(|_| !was_shown_nowhere) {
                inferior.show_nowhere(tid);
                return Ok(Stop { tid, reason: Reason::Stepped });
            }
            let stop = execution.run_errand(inferior, (command, *pid, request), interrupted);
            self.errand = None;
            return Ok(stop);
        }
        if let Some(caller) = diversion.caller(inferior).filter(|_| !request.backward) {
            return diversion.call(
                inferior,
                (&caller, request),
                interrupted,
                &mut execution.messages,
            );
        }
        if diversion.end(inferior)? {
            execution.messages.push("your changes to the program are undone".to_owned());
        }
        let stopped = inferior.thread(self.last_stop.0).map(|it| it.id);
        inferior.traps.prepare_run(inferior.timeline, inferior.space, stopped);
        Ok(execution.run(inferior, request, interrupted))
    }

    /// Gives the last one.
    fn send_messages(&mut self) -> Result<String, BridgeError> {
        let mut messages = std::mem::take(&mut self.execution.messages);
        for message in &messages {
            for piece in format!("hindsight: {message}\n").as_bytes().chunks(OUTPUT_BYTES) {
                self.wire.send(format!("O{}", hex(piece)).as_bytes())?;
            }
        }
        Ok(messages.pop().unwrap_or_default())
    }

    /// A stop also selects its thread.
    fn remember_stop(&mut self, tid: Pid, mut answer: Answer) -> Answer {
        if let Answer::Reply(reply) = &mut answer {
            if self.target.inferior.is_lldb && reply.starts_with(b"T") {
                reply.extend(lldb::thread_name(&self.target.inferior, tid).bytes());
                // Nothing else makes a recent lldb read the list that names the program.
                let libraries = Some(self.target.inferior.library_places());
                if std::mem::replace(&mut self.announced_libraries, libraries.clone()) != libraries
                {
                    reply.extend(Reason::Libraries.field().bytes());
                }
            }
            self.target.inferior.forks.is_looking_away = false;
            (self.selected, self.last_stop) = (tid, (tid, reply.clone()));
        }
        answer
    }
}

fn append(mut answer: Answer, text: &str) -> Answer {
    if let Answer::Reply(reply) = &mut answer {
        reply.extend(text.bytes());
    }
    answer
}
