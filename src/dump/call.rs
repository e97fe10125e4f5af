//! Writes a system call and its result.

use hindsight_kernel::{describe_syscall, errno_name};
use hindsight_replay_log::{Effect, Event, Register};

use super::blocking::Sequel;
use super::payload::Shown;
use crate::text::quoted;

/// Results from minus this to -1 are errors.
const MAX_ERRNO: i32 = 4095;
/// Larger arguments are likelier to be addresses or flags than counts.
const MAX_DECIMAL_ARGUMENT: u64 = 0xffff;
/// Results are never flags, and may be process ids.
const MAX_DECIMAL_RESULT: u64 = 0xff_ffff;
const RESTARTED: &str = "? (to be restarted)";

pub fn entry(event: &Event, call: u64, args: [u64; 6], sequel: Sequel, shown: Shown) -> String {
    let count = describe_syscall(call).map_or(args.len(), |info| info.arguments);
    let arguments: Vec<_> = args
        .into_iter()
        .zip(shown)
        .take(count)
        .map(|(value, shown)| shown.unwrap_or_else(|| argument(event, value)))
        .collect();
    let begun = format!("{}({}", name(call), arguments.join(", "));
    let has_begun = event.new_value(Register::Rip).is_some_and(|rip| rip != event.rip.0);
    match (sequel, result(event)) {
        (_, None) if !has_begun => format!("{begun}) = {RESTARTED}"),
        (Sequel::Resumed, _) | (Sequel::Nothing, None) => format!("{begun} <unfinished ...>"),
        (_, result) => format!("{begun}) = {}", result.unwrap_or_else(|| call.to_string())),
    }
}

pub fn resumed(event: &Event, call: u64, shown: Shown) -> String {
    let shown: String = shown.into_iter().flatten().map(|it| format!(" {it}")).collect();
    let restarts = event.new_value(Register::Rip).is_some();
    let unchanged = || if restarts { RESTARTED.to_owned() } else { call.to_string() };
    format!("<... {} resumed>{shown}) = {}", name(call), result(event).unwrap_or_else(unchanged))
}

fn name(call: u64) -> String {
    describe_syscall(call).map_or_else(|| format!("syscall_{call}"), |info| info.name.to_owned())
}

fn argument(event: &Event, value: u64) -> String {
    let text = event.effects.iter().find_map(|effect| match effect {
        Effect::Text { addr, bytes } if addr.0 == value => Some(quoted(bytes)),
        _ => None,
    });
    // A negative `int` may arrive with its upper half clear.
    let negative = u32::try_from(value).map(u32::cast_signed).ok();
    let negative = negative.filter(|int| (-MAX_ERRNO..0).contains(int));
    text.or(negative.map(|int| int.to_string()))
        .unwrap_or_else(|| number(value, MAX_DECIMAL_ARGUMENT))
}

/// `None` if the register that held the call's number is unchanged.
fn result(event: &Event) -> Option<String> {
    if event.effects.contains(&Effect::EndThread { thread: event.thread }) {
        let is_exec = event.effects.iter().any(|effect| matches!(effect, Effect::Program { .. }));
        return Some(if is_exec { "0" } else { "?" }.to_owned());
    }
    let value = event.new_value(Register::Rax)?;
    Some(match small_negative(value) {
        Some(negated) => match errno_name(-negated) {
            Some(name) => format!("-1 {name}"),
            None => format!("-1 (errno {})", -negated),
        },
        None => number(value, MAX_DECIMAL_RESULT),
    })
}

fn small_negative(value: u64) -> Option<i32> {
    i32::try_from(value.cast_signed()).ok().filter(|int| (-MAX_ERRNO..0).contains(int))
}

fn number(value: u64, max_decimal: u64) -> String {
    if value <= max_decimal || small_negative(value).is_some() {
        value.cast_signed().to_string()
    } else {
        format!("{value:#x}")
    }
}
