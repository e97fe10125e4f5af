//! What is known about a failed assertion, for the terminal and for the report.

use anyhow::{Context, Result};
use hindsight_analysis::{Blame, blame};
use hindsight_kernel::{describe_syscall, signal_name};
use hindsight_symbols::{Mapping, Search, Symbols};
use hindsight_timeline::{Observer, StopReason, Timeline, Writer};
use hindsight_vmm::{Failure, FailureKind, Moment};
use hindsight_vmm::{Replay, SpaceId, ThreadInfo, UserAddr};

use crate::report::{self, Frame, Scene};
use crate::{mappings, text};

pub struct FailureDetails {
    pub failure: Failure,
    /// `None` if the program's file has no record of the site.
    pub site: Option<hindsight_symbols::Site>,
    pub moment: Moment,
    scene: Scene,
    /// Likeliest first. Empty until [`Self::find_blame`].
    pub blame: Vec<Suspect>,
}

/// The last write to some memory that the assertion read.
pub struct Suspect {
    /// Just before the write.
    pub moment: Moment,
    entry: report::Blame,
}

impl FailureDetails {
    /// `replay` must still stand at the failure.
    pub fn gather(replay: &Replay, failure: Failure, search: &Search) -> Result<Self> {
        let thread = replay.current_thread().context("no thread is at the failed assertion")?;
        let mut symbols = Symbols::new(search.clone());
        let scene = scene(replay, &mut symbols, &thread)?;
        let site = match failure.check.and_then(|number| replay.check_text(number)) {
            Some(text) => Some(check_site(text, &scene.backtrace)),
            None => symbols.site(&file_mappings(replay, thread.space)?, failure.site.0),
        };
        Ok(Self { failure, site, moment: replay.moment(), scene, blame: Vec::new() })
    }

    /// `timeline` must stand at the failure, and is left there. Says false if it is interrupted.
    pub fn find_blame(
        &mut self,
        timeline: &mut Timeline,
        search: &Search,
        observer: &mut dyn Observer,
    ) -> Result<bool> {
        if self.failure.kind != FailureKind::False {
            return Ok(true);
        }
        let Some(writers) = blame(timeline, observer)? else { return Ok(false) };
        let (bookmark, mut symbols) = (timeline.bookmark()?, Symbols::new(search.clone()));
        let count = writers.len();
        for Blame { range, moment, thread, by } in writers {
            if timeline.seek(moment, observer)? == StopReason::Interrupted {
                break;
            }
            let scene = scene(timeline, &mut symbols, &thread)?;
            let entry = report::Blame {
                address: range.start.to_string(),
                size: range.len(),
                syscall: syscall(by),
                by: cause(by),
                scene: Scene { moment: moment.to_string(), ..scene },
            };
            self.blame.push(Suspect { moment, entry });
        }
        timeline.return_to(&bookmark)?;
        Ok(self.blame.len() == count)
    }

    /// As a report has it, apart from the id of its site.
    pub fn entry(&self) -> report::Failure {
        let site = self.site.as_ref();
        report::Failure {
            kind: kind(self.failure.kind),
            count: 1,
            site: String::new(),
            file: site.map(|site| site.file.clone()),
            line: site.map(|site| site.line),
            expression: site.map(|site| site.expression.clone()),
            message: lossy(&self.failure.message),
            scene: self.scene.clone(),
            blame: self.blame.iter().map(|suspect| suspect.entry.clone()).collect(),
        }
    }

    /// The report for the terminal.
    pub fn lines(&self) -> Vec<String> {
        self.entry().lines()
    }

    /// For a debugger, which shows the source itself.
    pub fn blame_lines(&self) -> Vec<String> {
        self.entry().blame_lines(false)
    }
}

/// A check stands at the entry of its function, which is the outermost of the calls inlined there.
fn check_site(text: &str, backtrace: &[Frame]) -> hindsight_symbols::Site {
    let here = backtrace.iter().take_while(|frame| frame.address == backtrace[0].address).last();
    let file = here.and_then(|frame| frame.file.clone().or(frame.module.clone()));
    let line = here.and_then(|frame| frame.line).unwrap_or(0);
    hindsight_symbols::Site { file: file.unwrap_or_default(), line, expression: text.to_owned() }
}

fn syscall(writer: Writer) -> Option<String> {
    let Writer::Syscall(number) = writer else { return None };
    Some(describe_syscall(number).map_or(number.to_string(), |call| call.name.to_owned()))
}

fn cause(writer: Writer) -> Option<String> {
    Some(match writer {
        Writer::Instruction => return None,
        Writer::Syscall(_) => format!("the system call {}", syscall(writer)?),
        Writer::Signal(signal) => format!("the delivery of {}", signal_name(signal)),
        Writer::Kernel => "the kernel".to_owned(),
    })
}

pub fn kind(kind: FailureKind) -> report::FailureKind {
    match kind {
        FailureKind::False => report::FailureKind::False,
        FailureKind::Crashed => report::FailureKind::AssertionCrashed,
        FailureKind::Timeout => report::FailureKind::AssertionTimeout,
    }
}

pub fn verdict(of: FailureKind) -> &'static str {
    kind(of).verdict()
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl From<hindsight_symbols::Frame> for Frame {
    fn from(frame: hindsight_symbols::Frame) -> Self {
        let hindsight_symbols::Frame { address, function, file, line, module } = frame;
        let (address, module) = (format!("{address:#x}"), module.as_deref().map(lossy));
        Self { function, file, line, address, module }
    }
}

fn scene(replay: &Replay, symbols: &mut Symbols, thread: &ThreadInfo) -> Result<Scene> {
    let mappings = file_mappings(replay, thread.space)?;
    let [general @ .., next_instruction, _, _, _] = replay.registers(thread.id)?.to_array();
    let mut read = |address, buffer: &mut [u8]| {
        replay.read(thread.space, UserAddr(address), buffer).is_ok_and(|n| n == buffer.len())
    };
    let frames = symbols.backtrace(&mappings, general, next_instruction, &mut read).into_iter();
    Ok(Scene {
        moment: replay.moment().to_string(),
        time: text::time(replay.clock()),
        pid: thread.pid.0,
        tid: thread.tid.0,
        thread: lossy(&thread.name),
        backtrace: frames.map(Frame::from).collect(),
    })
}

pub fn file_mappings(replay: &Replay, space: SpaceId) -> Result<Vec<Mapping>> {
    Ok(mappings::of_files(replay.regions(space)?, |object| replay.object(object).ok()))
}
