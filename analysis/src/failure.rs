//! What is known about a failed assertion.

use hindsight_symbols::{Mapping, Search, Symbols};
use hindsight_timeline::{Observer, StopReason, Timeline, Writer};
use hindsight_vmm::{Failure, FailureKind, Moment, Replay, Site, SpaceId, ThreadInfo};

use crate::catalog::Catalog;
use crate::error::{AnalysisError, Result};
use crate::report::{self, Frame, Scene};
use crate::{Blame, backtrace, blame, file_mappings};

/// A report's words for a write that was not an instruction's.
#[derive(Default)]
pub struct WriterText {
    /// The name of the system call, if it was one.
    pub syscall: Option<String>,
    /// Completes "written by …".
    pub by: Option<String>,
}

/// The names of system calls and signals are the kernel's, which a replay does not have.
pub type DescribeWriter = fn(Writer) -> WriterText;

pub struct FailureDetails {
    pub failure: Failure,
    /// `None` if the program's file has no record of the site.
    pub site: Option<hindsight_symbols::Site>,
    pub moment: Moment,
    scene: Scene,
    /// Likeliest first, each with the stack of its thread. Empty until [`Self::find_blame`].
    blame: Vec<(Blame, Scene)>,
}

impl FailureDetails {
    /// `replay` must still stand at the failure.
    pub fn gather(replay: &Replay, failure: Failure, search: &Search) -> Result<Self> {
        let thread = replay.current_thread().ok_or(AnalysisError::NoThreadAtFailure)?;
        let mut symbols = Symbols::new(search.clone());
        let scene = scene(replay, &mut symbols, &thread)?;
        let site = match failure.check.and_then(|number| replay.check_text(number)) {
            Some(text) => Some(check_site(text, &scene.backtrace)),
            None if let Some(page @ Site::Page(..)) = replay.site(&failure) => {
                let report::Site { file, line, expression, .. } =
                    Catalog::new(replay.recording(), None).site(page);
                file.zip(line).zip(expression).map(|((file, line), expression)| {
                    hindsight_symbols::Site {
                        file: search.source_map.apply(&file),
                        line,
                        expression,
                    }
                })
            }
            None => symbols.site(&mappings(replay, thread.space)?, failure.site.0),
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
        for writer in writers {
            if timeline.seek(writer.write.moment, observer)? == StopReason::Interrupted {
                break;
            }
            let scene = scene(timeline, &mut symbols, &writer.write.thread)?;
            let scene = Scene { moment: writer.write.moment.to_string(), ..scene };
            self.blame.push((writer, scene));
        }
        timeline.return_to(&bookmark)?;
        Ok(self.blame.len() == count)
    }

    /// The moment just before the write that most likely made the assertion false.
    pub fn likeliest_cause(&self) -> Option<Moment> {
        self.blame.first().map(|(blame, _)| blame.write.moment)
    }

    /// As a report has it, apart from the id of its site.
    pub fn entry(&self, describe: DescribeWriter) -> report::Failure {
        let blame_entry = |(blame, scene): &(Blame, Scene)| {
            let (WriterText { syscall, by }, range) = (describe(blame.write.by), blame.write.range);
            report::Blame {
                address: range.start.to_string(),
                size: range.len(),
                syscall,
                by,
                confirmed: blame.is_confirmed,
                scene: scene.clone(),
            }
        };
        let site = self.site.as_ref();
        report::Failure {
            kind: self.failure.kind.into(),
            count: 1,
            site: String::new(),
            file: site.map(|site| site.file.clone()),
            line: site.map(|site| site.line),
            expression: site.map(|site| site.expression.clone()),
            message: lossy(&self.failure.message),
            scene: self.scene.clone(),
            blame: self.blame.iter().map(blame_entry).collect(),
            related: Vec::new(),
        }
    }
}

/// A check stands at the entry of its function, which is the outermost of the calls inlined there.
fn check_site(text: &str, backtrace: &[Frame]) -> hindsight_symbols::Site {
    let here = backtrace.iter().take_while(|frame| frame.address == backtrace[0].address).last();
    let file = here.and_then(|frame| frame.file.clone().or(frame.module.clone()));
    let line = here.and_then(|frame| frame.line).unwrap_or(0);
    hindsight_symbols::Site { file: file.unwrap_or_default(), line, expression: text.to_owned() }
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(crate) fn scene(replay: &Replay, symbols: &mut Symbols, thread: &ThreadInfo) -> Result<Scene> {
    let (mappings, registers) = (mappings(replay, thread.space)?, replay.registers(thread.id)?);
    let read = |at, buf: &mut [u8]| replay.read(thread.space, at, buf);
    Ok(scene_with(replay, thread, backtrace(symbols, &mappings, &registers, read)))
}

pub(crate) fn scene_with(replay: &Replay, thread: &ThreadInfo, backtrace: Vec<Frame>) -> Scene {
    Scene {
        moment: replay.moment().to_string(),
        time: report::time(replay.clock()),
        pid: thread.pid.0,
        tid: thread.tid.0,
        thread: lossy(&thread.name),
        backtrace,
    }
}

pub(crate) fn mappings(replay: &Replay, space: SpaceId) -> Result<Vec<Mapping>> {
    Ok(file_mappings(replay.regions(space)?, |object| replay.object(object).ok()))
}
