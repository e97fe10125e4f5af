//! Gives findings their moments and stacks, and joins those that are one fault in the source.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_detectors::{Finding, Plan, Problem, Role, Tracer, bytes};
use hindsight_symbols::{Frame, Symbols};
use hindsight_vmm::Replay;

use super::{Suppressions, ToolRun};
use crate::backtrace::frames;
use crate::error::{AnalysisError, Result};
use crate::failure::{mappings, scene_with};
use crate::report::{self, Failure, FailureKind, Related, Scene};

/// Where an instruction ran.
struct Place {
    scene: Scene,
    stack: Vec<Frame>,
}

/// Also gives how many were suppressed. `None` if it is interrupted.
pub fn failures(
    tracer: &Tracer,
    plan: &Plan,
    findings: &[Finding],
    suppressions: &Suppressions,
    run: &mut ToolRun<'_>,
) -> Result<Option<(Vec<Failure>, u64)>> {
    let records: BTreeSet<u64> = findings
        .iter()
        .flat_map(|it| it.related.iter().map(|related| related.1).chain([it.record]))
        .collect();
    let (mut symbols, mut places) = (Symbols::new(run.search.clone()), BTreeMap::new());
    let mut visit = |record, replay: &Replay| {
        place(replay, plan, &mut symbols).map(|it| _ = places.insert(record, it))
    };
    if !records.is_empty() && !tracer.locate(records.into_iter(), run.is_interrupted, &mut visit)? {
        return Ok(None);
    }

    let (mut groups, mut suppressed) = (BTreeMap::<String, Finding>::new(), 0);
    for finding in findings {
        let other = finding.related.iter().filter(|it| it.0 == Role::OtherAccess).map(|it| it.1);
        let stacks: Vec<_> =
            [finding.record].into_iter().chain(other).map(|it| &places[&it].stack[..]).collect();
        if finding.problem == Problem::DataRace && stacks.iter().any(|stack| is_speculative(stack))
        {
            continue;
        }
        if stacks.iter().any(|stack| suppressions.hides(finding, stack)) {
            suppressed += finding.count;
            continue;
        }
        groups
            .entry(site(finding, &stacks))
            .and_modify(|first| add(first, finding))
            .or_insert(finding.clone());
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, it)| (matches!(it.problem, Problem::Leak { .. }), it.record));
    Ok(Some((
        groups.into_iter().map(|(site, it)| failure(site, &it, &places)).collect(),
        suppressed,
    )))
}

fn place(replay: &Replay, plan: &Plan, symbols: &mut Symbols) -> Result<Place> {
    let thread = replay.current_thread().ok_or(AnalysisError::NoThreadAtFailure)?;
    let (mappings, registers) = (mappings(replay, thread.space)?, replay.registers(thread.id)?);
    let mut stack =
        frames(symbols, &mappings, &registers, |at, buf| replay.read(thread.space, at, buf));
    if let Some(name) = plan.function_at(replay, thread.space, registers.rip) {
        let inlined =
            stack.iter().skip(1).take_while(|frame| frame.address == registers.rip).count();
        let name = Some(name.to_owned());
        stack.drain(..inlined);
        stack.iter_mut().take(1).for_each(|it| {
            (it.function, it.symbol, it.file, it.line) = (name.clone(), name.clone(), None, None)
        });
    }
    Ok(Place {
        scene: scene_with(replay, &thread, stack.iter().cloned().map(Into::into).collect()),
        stack,
    })
}

/// Rust's lock-free code reads memory that it knows may be changing, and then checks whether it has.
fn is_speculative(stack: &[Frame]) -> bool {
    let is_volatile = |name: &str| {
        name.contains("ptr::")
            && (name.contains("read_volatile") || name.contains("write_volatile"))
    };
    stack.iter().take(3).filter_map(|frame| frame.function.as_deref()).any(is_volatile)
}

fn is_own(frame: &Frame) -> bool {
    !report::Frame::from(frame.clone()).is_runtime()
}

/// The same in every replay of the recording.
fn site(finding: &Finding, stacks: &[&[Frame]]) -> String {
    let depth = match finding.problem {
        Problem::Leak { .. } => 12,
        Problem::DataRace => 2,
        _ => 4,
    };
    let name = |frame: &Frame| match (&frame.file, frame.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        _ => format!("{:#x}", frame.address),
    };
    let own = |stack: &&[Frame]| {
        let has_own = stack.iter().any(is_own);
        stack
            .iter()
            .filter(|frame| is_own(frame) || !has_own)
            .take(depth)
            .map(name)
            .collect::<Vec<_>>()
    };
    let places: BTreeSet<_> = stacks.iter().map(own).collect();
    format!(
        "{}:{:016x}",
        kind(finding.problem).name(),
        xxhash_rust::xxh3::xxh3_64(format!("{places:?}").as_bytes())
    )
}

fn add(first: &mut Finding, more: &Finding) {
    first.count += more.count;
    if let (Problem::Leak { bytes, indirect }, Problem::Leak { bytes: more, indirect: behind }) =
        (&mut first.problem, more.problem)
    {
        (*bytes, *indirect) = (bytes.saturating_add(more), indirect.saturating_add(behind));
    }
}

fn kind(problem: Problem) -> FailureKind {
    match problem {
        Problem::HeapOverflow => FailureKind::HeapOverflow,
        Problem::UseAfterFree => FailureKind::UseAfterFree,
        Problem::InvalidFree => FailureKind::InvalidFree,
        Problem::Leak { .. } => FailureKind::Leak,
        Problem::DataRace => FailureKind::DataRace,
    }
}

fn failure(site: String, finding: &Finding, places: &BTreeMap<u64, Place>) -> Failure {
    let Place { scene, stack } = &places[&finding.record];
    let source = stack.iter().find(|frame| is_own(frame) && frame.line.is_some());
    let message = match finding.problem {
        Problem::Leak { bytes: lost, indirect } => {
            let blocks = if finding.count == 1 {
                "1 block".to_owned()
            } else {
                format!("{} blocks", finding.count)
            };
            let behind =
                (indirect > 0).then(|| format!(", or to {} more behind that", bytes(indirect)));
            format!(
                "nothing points to {} in {blocks} from here{}",
                bytes(lost),
                behind.unwrap_or_default()
            )
        }
        _ => finding.message.clone(),
    };
    let related = finding.related.iter().map(|(role, record)| {
        let role = match role {
            Role::Allocated => report::Role::Allocated,
            Role::Freed => report::Role::Freed,
            Role::OtherAccess => report::Role::OtherAccess,
        };
        Related { role, scene: places[record].scene.clone() }
    });
    Failure {
        kind: kind(finding.problem),
        count: finding.count,
        site,
        file: source.and_then(|frame| frame.file.clone()),
        line: source.and_then(|frame| frame.line),
        expression: None,
        message,
        scene: scene.clone(),
        blame: Vec::new(),
        related: related.collect(),
    }
}
