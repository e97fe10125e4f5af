//! `hindsight completions` and `hindsight man`, both made from the definitions of the arguments.

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::arguments::Arguments;
use crate::status::Status;
use crate::terminal;

const CLOSING: &str = r#".SH "EXIT STATUS"
\fBrecord\fR and \fBrun\fR end as the program did, or with 124 if it timed out or deadlocked, 125 if Hindsight failed,
126 if the program cannot be executed and 127 if it was not found.
.PP
The others end with 0 if all passed, 1 if an assertion failed, \fB\-\-strict\fR objected or \fBexplore\fR found a failure,
2 for wrong usage or if they cannot start,
3 if the replay diverged and 4 if the recording is damaged.
.SH ENVIRONMENT
.TP
HINDSIGHT_PLATFORM
The default for \fB\-\-platform\fR.
.TP
HINDSIGHT_LABEL
The default for \fB\-\-label\fR.
.TP
XDG_DATA_HOME
Recordings go to \fIhindsight\fR below it. The default is \fI~/.local/share\fR.
.TP
XDG_CACHE_HOME
Translated code, unpacked packs, checkpoints and unfinished reports are kept in \fIhindsight\fR below it. The default is \fI~/.cache\fR.
.SH SECURITY
\fBrecord\fR is not a sandbox: the program acts on the real host.
A recording holds the program's environment and everything that it read, and is made private to the user.
.SH "SEE ALSO"
\fBgdb\fR(1)
"#;

pub fn completions(shell: Shell) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "hindsight", &mut script);
    terminal::answer(script).map(|()| Status::Passed)
}

/// One page, with a section for each verb.
pub fn man_page() -> Result<Status> {
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    let (top, mut page) = (Man::new(command.clone()), Vec::new());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    top.render_options_section(&mut page)?;
    for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
        page.extend(section(verb)?.into_bytes());
    }
    page.extend(CLOSING.as_bytes());
    terminal::answer(page).map(|()| Status::Passed)
}

fn section(verb: &Command) -> Result<String> {
    let (man, mut text) = (Man::new(verb.clone()), Vec::new());
    man.render_synopsis_section(&mut text)?;
    man.render_description_section(&mut text)?;
    man.render_options_section(&mut text)?;
    let heading = format!(".SH \"HINDSIGHT {}\"\n", verb.get_name().to_uppercase());
    let body = String::from_utf8(text)?.replace(".SH SYNOPSIS\n", "");
    Ok(heading + &body.replace(".SH DESCRIPTION\n", ".PP\n").replace(".SH OPTIONS\n", ""))
}
