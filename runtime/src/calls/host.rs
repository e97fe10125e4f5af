//! Calls that the host makes, as their shapes say.

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use hindsight_abi::call::{Arg, Blocking, NOT_BEGUN, Outcome, Output, Plan, RESTARTABLE, Role};
use hindsight_abi::call::{Shape, Wait, int, is_error, is_plain_option, may_be_modelled, plan};
use hindsight_abi::fast_path::{ANY_FILE, FileKind, Use};
use hindsight_abi::layout::{BEGUN, BOARD, SHAPES};

use super::files::{self, Status};
use super::memory::{self, Scratch, copy, read};
use super::open::Open;
use super::record::Record;
use super::{Next, Slow, arguments, calls, given, number};
use crate::linux::{self, syscall};
use crate::shared::{pointer, task, view};
use crate::{cpu, waiting};

const SYS_SHUTDOWN: u64 = 48;
const SYS_GETCWD: u64 = 79;
const SYS_EPOLL_CTL: u64 = 233;
const EPOLL_CTL_ADD: i32 = 1;
const EPOLLEXCLUSIVE: u32 = 1 << 28;
/// `O_TMPFILE | O_EXCL`.
const PRIVATE_FILE: u64 = 0o2020_0200;
const SO_PEERCRED: (i32, i32) = (1, 17);

pub fn shape(number: u64, args: &[u64; 6]) -> Option<&'static Shape> {
    let board = view(BOARD);
    let row = board.rows.get(usize::try_from(number).ok()?)?;
    let first = usize::from(row.first.load(Relaxed));
    let selector = usize::from(row.selector.load(Relaxed)).checked_sub(1);
    let value = selector.and_then(|index| args.get(index)).map(|&it| int(it).cast_unsigned());
    let mut indexes = first..first + usize::from(row.count.load(Relaxed));
    let is_chosen =
        |&index: &usize| value.is_none() || value == board.selectors.get(index).map(|it| it.get());
    let index = indexes.find(is_chosen)?;
    // SAFETY: only the VMM writes the shapes, and before any guest runs.
    Some(unsafe { &*pointer(SHAPES + (index * size_of::<Shape>()) as u64) })
}

/// What has been found out before the call.
struct Admitted {
    /// That of the descriptor in argument 0, if the call reads or writes one.
    kind: FileKind,
    /// It opens a file that it may change.
    opens_to_write: bool,
    truncates: bool,
    /// It looks up a path.
    has_path: bool,
    /// Another process may learn of it before it returns.
    sends: bool,
}

/// Requires that the call touches nothing that the kernel models, and adds its strings to `record`.
#[inline(always)]
fn admit(shape: &Shape, args: &[u64; 6], record: &mut Record) -> Result<Admitted, Slow> {
    let mut admitted = Admitted {
        kind: FileKind::Other,
        opens_to_write: false,
        truncates: false,
        has_path: false,
        sends: shape.wait == Wait::Output || [linux::SYS_CLOSE, SYS_SHUTDOWN].contains(&number()),
    };
    let (mut directory, mut path, mut previous) = (linux::AT_FDCWD, 0, 0);
    for (&arg, &value) in shape.args.iter().zip(args) {
        match arg {
            Arg::Fd | Arg::Source | Arg::NewFd => files::require_plain(value)?,
            Arg::Sink => {
                files::require_plain(value)?;
                files::class_of(value)?.require_unmapped()?;
                admitted.sends = true;
            }
            Arg::Dir => {
                files::require_plain(value)?;
                directory = value;
            }
            Arg::Path(_) | Arg::Name if value != 0 => {
                let text = memory::string(value)?;
                let starts_in_model =
                    given().is_cwd_modelled.get() != 0 && text.first() != Some(&b'/');
                if arg != Arg::Name && (starts_in_model || may_be_modelled(text)) {
                    return Err(Slow);
                }
                record.add(value, value, text.len() as u64, true);
                (path, admitted.has_path) = (value, !text.is_empty());
            }
            Arg::OpenFlags if value & PRIVATE_FILE == PRIVATE_FILE => return Err(Slow),
            Arg::OpenFlags => {
                admitted.opens_to_write = value & (linux::O_ACCMODE | linux::O_TRUNC) != 0;
                admitted.truncates = value & linux::O_TRUNC != 0;
            }
            Arg::OptionName => {
                let option = (int(previous), int(value));
                if !is_plain_option(option.0, option.1) || option == SO_PEERCRED {
                    return Err(Slow);
                }
            }
            Arg::Mask if value != 0 => return Err(Slow),
            _ => {}
        }
        previous = value;
    }
    if shape.wait == Wait::Poll && given().may_poll.get() == 0
        || number() == SYS_GETCWD && given().is_cwd_modelled.get() != 0
    {
        return Err(Slow);
    }
    if number() == SYS_EPOLL_CTL && int(args[1]) == EPOLL_CTL_ADD {
        memory::require(args[3], 4, Use::Load)?;
        if read::<u32>(args[3]) & EPOLLEXCLUSIVE != 0 {
            calls().has_used_exclusive.set(1);
        }
    }
    if matches!(shape.wait, Wait::Input | Wait::Output) {
        admitted.kind = files::class_of(args[0])?.kind();
    }
    if admitted.truncates {
        // The path may lead elsewhere by the time of the call.
        calls().changing.store(ANY_FILE, SeqCst);
    }
    if admitted.truncates
        && let Some(found) = Status::of_path(directory, path)
        && (found.class().may_be_mapped() || found.is_followed() || !found.kind.never_waits())
    {
        return Err(Slow);
    }
    Ok(admitted)
}

#[inline(never)]
pub fn call() -> Result<Next, Slow> {
    let (number, args) = (number(), arguments());
    let shape = shape(number, &args).ok_or(Slow)?;
    let (mut record, mut scratch) = (Record::begin(), Scratch::new());
    let admitted = admit(shape, &args, &mut record)?;
    let plan = plan(&mut scratch, shape, args, 0, admitted.kind.never_waits())?;
    // Nobody may map the file between the look at it and the truncation.
    let blocking = match admitted.truncates {
        true => Blocking::Pinned,
        false => Blocking::of(shape, &plan, admitted.kind),
    };
    let open = (shape.outcome == Outcome::Opened)
        .then(|| Open::of(shape, &plan.args, admitted.truncates))
        .flatten();
    let (number, made) = open.as_ref().map_or((number, plan.args), Open::call);
    if admitted.sends {
        record.send();
    }
    let result = if blocking == Blocking::Pinned {
        let result = waiting::call_pinned(number, &made);
        calls().changing.store(0, Release);
        result
    } else if shape.wait == Wait::Poll && given().is_in_herd.get() != 0 {
        waiting::poll_at_once(number, &made, blocking).ok_or(Slow)?
    } else {
        calls().changing.store(0, Release);
        publish(&plan, &scratch);
        let start = cpu::timestamp();
        view(BEGUN).timestamp.set(start);
        let result = waiting::call(task(), number, &made, blocking);
        calls().waited.add(cpu::timestamp().wrapping_sub(start));
        result
    };
    if let Some(open) = open {
        open.finish(result);
        if open.is_doubtful(result) {
            return Err(Slow);
        }
    }
    // The kernel may have a number for `F_DUPFD` that the host keeps back.
    if result == NOT_BEGUN
        || number == linux::SYS_FCNTL && result == linux::EMFILE.wrapping_neg()
        || admitted.has_path && has_found_followed(shape, &plan, result)
    {
        return Err(Slow);
    }
    let is_cut_short = result == RESTARTABLE
        || result == linux::EINTR.wrapping_neg()
        || task().is_interrupted.get() != 0 && result < plan.whole_len;
    if is_cut_short
        || !take_descriptors(shape, &admitted, &scratch, result)
        || !are_ordinary(&scratch, args[0], result, record.room())
    {
        publish(&plan, &scratch);
        waiting::hand_over(task(), result);
    }
    if shape.wait == Wait::Input && calls().first_input.get() == NOT_BEGUN {
        calls().first_input.set(result);
    }
    scratch.outputs().for_each(|output| deliver(&output, result, &mut record));
    Ok(record.commit(result))
}

#[inline(always)]
fn publish(plan: &Plan, scratch: &Scratch) {
    let begun = view(BEGUN);
    begun.args.iter().zip(plan.args).for_each(|(word, value)| word.set(value));
    begun.whole_len.set(plan.whole_len);
    begun.output_count.set(scratch.output_count() as u64);
}

/// Whether the call has only asked about a file, and that is one which the kernel follows.
fn has_found_followed(shape: &Shape, plan: &Plan, result: u64) -> bool {
    let is_followed = |(&arg, &at): (&Arg, &u64)| match arg {
        Arg::Stat => Status::from_stat(at).is_followed(),
        Arg::Statx => Status::from_statx(at).is_followed(),
        _ => false,
    };
    !is_error(result) && shape.args.iter().zip(&plan.args).any(is_followed)
}

/// Notes the descriptors that the call has made. False if the kernel must see them.
#[inline(always)]
fn take_descriptors(shape: &Shape, admitted: &Admitted, scratch: &Scratch, result: u64) -> bool {
    let take = |descriptor: u64| {
        files::forget(descriptor);
        !files::is_too_high(descriptor)
    };
    match shape.outcome {
        Outcome::Value => true,
        // It may be `/dev/tty`.
        _ if is_error(result) => result != linux::ENXIO.wrapping_neg(),
        Outcome::Descriptor => take(result),
        Outcome::Pair => scratch.outputs().all(|output| {
            let [first, second] = read::<[u32; 2]>(output.host);
            take(first.into()) & take(second.into())
        }),
        Outcome::Opened => {
            take(result)
                && Status::of_descriptor(result).is_some_and(|status| {
                    files::remember(result, status.class());
                    let is_mapped = admitted.opens_to_write && status.class().may_be_mapped();
                    !(is_mapped || status.is_followed() || status.may_be_terminal())
                })
        }
    }
}

/// Whether the outputs are all that the host has written, need no translation, and fit in `room`.
#[inline(always)]
fn are_ordinary(scratch: &Scratch, descriptor: u64, result: u64, room: u64) -> bool {
    let mut needed = 0;
    for output in scratch.outputs() {
        let len = output.filled(result, read);
        let is_direct = output.host == output.guest;
        if output.role == Role::Control && len != 0
            || is_direct && len < output.room && may_have_written_more(&output, descriptor, result)
        {
            return false;
        }
        needed += Record::piece_len(len);
    }
    needed <= room
}

/// A read that fails part of the way, or that bypasses the page cache, can write more than it says.
fn may_have_written_more(output: &Output, descriptor: u64, result: u64) -> bool {
    // SAFETY: it changes no memory.
    let flags = || unsafe { syscall(linux::SYS_FCNTL, [descriptor, linux::F_GETFL]) };
    is_error(result) || output.room.is_multiple_of(512) && flags() & linux::O_DIRECT != 0
}

#[inline(always)]
fn deliver(output: &Output, result: u64, record: &mut Record) {
    let (&Output { guest, host, role, .. }, len) = (output, output.filled(result, read));
    let is_same = || (0..len).all(|offset| read::<u8>(guest + offset) == read(host + offset));
    if len == 0 || matches!(role, Role::Updated | Role::PollList) && is_same() {
        return;
    }
    if host != guest {
        copy(guest, host, len);
    }
    record.add(guest, host, len, false);
}
