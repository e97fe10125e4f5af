//! The commands that prepare a debugger for a replay.

use std::path::Path;

use hindsight_symbols::{SYSTEM_DEBUG_DIRECTORY, Search};

/// What gdb must be told before it reads any file. `links` is a directory of debug files to try first,
/// and `script` is a file that holds [`crate::GDB_COMMANDS`].
///
/// Nothing from the recording is in these commands: gdb learns its paths through the connection.
pub fn gdb_settings(search: &Search, links: Option<&Path>, script: &Path) -> Vec<String> {
    // A recording may come from a stranger, and its files can name scripts for gdb to run, or pose as
    // libthread_db.
    let mut commands = vec!["set auto-load off".to_owned()];
    let chosen = search.directories.iter().map(|directory| directory.as_path());
    let directories = links.into_iter().chain(chosen).chain([Path::new(SYSTEM_DEBUG_DIRECTORY)]);
    // gdb's list has no way to quote.
    let plain = directories.filter_map(Path::to_str).filter(|path| !path.contains([':', '\n']));
    commands.push(format!("set debug-file-directory {}", plain.collect::<Vec<_>>().join(":")));
    for (from, to) in search.source_map.rules() {
        // gdb takes off one final slash, and refuses an empty word.
        let [from, to] = [from, to].map(|path| gdb_word(&format!("{path}/")));
        commands.push(format!("set substitute-path {from} {to}"));
    }
    // Otherwise gdb goes by its own setting, which is to ask first.
    if let Some(debuginfod) = &search.debuginfod {
        // An older libdebuginfod does not know `ima:enforcing`, and would use such a server unchecked.
        commands.push(format!("set debuginfod urls {}", debuginfod.servers.usable.join(" ")));
        commands.push("set debuginfod enabled on".to_owned());
    }
    // The rest of the line is the name, as it is.
    commands.push(format!("source {}", script.display()));
    commands
}

/// The same for lldb, which runs no script from a program unless it is asked to.
pub(crate) fn lldb_settings(search: &Search, links: &Path) -> Vec<String> {
    let paths = format!("settings append target.debug-file-search-paths {}", links.display());
    let rules = search.source_map.rules().iter().map(|(from, to)| {
        let [from, to] = [from, to].map(|path| gdb_word(&format!("{path}/")).replace('`', "\\`"));
        format!("settings append target.source-map {from} {to}")
    });
    // lldb asks every server in DEBUGINFOD_URLS, with no question and no check of signatures. What else
    // it would look up is among the links.
    let may_fetch = search.debuginfod.as_ref().is_some_and(|it| it.servers.enforcing.is_empty());
    let lookup =
        (!may_fetch).then(|| "settings set symbols.enable-external-lookup false".to_owned());
    [paths].into_iter().chain(lookup).chain(rules).collect()
}

/// `text` as one argument of a command that splits its arguments as a shell would.
pub fn gdb_word(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
