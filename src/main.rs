//! The `hindsight` command: arguments, messages and reports.
//!
//! Standard output belongs to the guest, or to the answer that a verb was asked for. Everything
//! else goes to standard error.

mod arguments;
mod attachments;
mod blame_progress;
mod cflags;
mod confine;
mod console;
mod data_directory;
mod debug;
mod debug_info;
mod doctor;
mod dump;
mod explore;
mod extract;
mod gdb_commands;
mod info;
mod interrupt;
mod keys;
mod launch_json;
mod logging;
mod ls;
mod manual;
mod pack;
mod place;
mod process_choice;
mod ps;
mod record;
mod replay;
mod report;
mod retention;
mod rm;
mod run;
mod save;
mod signal_exit;
mod status;
mod story;
mod symptoms;
mod terminal;
mod text;
mod timeout;
mod travel;
mod vendor;
mod verify;
mod watchdog;

use std::process::ExitCode;

use clap::Parser;

use arguments::{Arguments, Verb};
use status::Status;

fn main() -> ExitCode {
    let verb = match Arguments::try_parse() {
        Ok(arguments) => arguments.verb,
        Err(error) => return explain_usage(&error),
    };
    logging::start();
    let result = match verb {
        Verb::Record(arguments) => return record::run(&arguments),
        Verb::Run(arguments) => return run::run(&arguments),
        Verb::Explore(arguments) => explore::run(&arguments),
        Verb::Extract(arguments) => extract::run(&arguments),
        Verb::Replay(arguments) => replay::run(&arguments),
        Verb::Save(arguments) => save::run(&arguments),
        Verb::Merge(arguments) => report::merge::run(&arguments),
        Verb::Debug(arguments) => debug::run(&arguments),
        Verb::Info(arguments) => info::run(&arguments),
        Verb::Ps(arguments) => ps::run(&arguments),
        Verb::Dump(arguments) => dump::run(&arguments),
        Verb::Ls(arguments) => ls::run(&arguments),
        Verb::Rm(arguments) => rm::run(&arguments),
        Verb::Verify(recording) => verify::run(&recording),
        Verb::Pack(arguments) => pack::run(&arguments),
        Verb::Unpack(arguments) => pack::unpack(&arguments),
        Verb::Doctor(arguments) => doctor::run(&arguments),
        Verb::Completions { shell } => manual::completions(shell),
        Verb::Man => manual::man_page(),
        Verb::Cflags => cflags::run(),
        Verb::Vendor { directory } => vendor::run(&directory),
    };
    let status = result.unwrap_or_else(|error| {
        terminal::say_error(&error);
        Status::of(&error)
    });
    status.into()
}

fn explain_usage(error: &clap::Error) -> ExitCode {
    if error.use_stderr() {
        terminal::say_lines(error.render().to_string().lines().map(str::to_owned));
    } else {
        let _ = error.print();
    }
    if !error.use_stderr() {
        ExitCode::SUCCESS
    } else if std::env::args_os()
        .nth(1)
        .is_some_and(|verb| verb == "record" || verb == "run" || verb == "simulate")
    {
        // A 2 would pass for the program's own status.
        record::FAILED.into()
    } else {
        Status::CannotStart.into()
    }
}
