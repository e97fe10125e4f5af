//! `hindsight debug --print-launch-json`: a configuration for VS Code's C/C++ extension.
//!
//! The extension starts `hindsight debug --listen` as its debug server, and connects gdb to it.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use hindsight_gdb_bridge::{GDB_COMMANDS, ProgramFile, gdb_settings, gdb_word};
use hindsight_symbols::Search;
use serde_json::{Value, json};

use crate::data_directory;
use crate::debug::WAITING;

/// The server has to replay up to its place first.
const SERVER_TIMEOUT_MILLISECONDS: u32 = 24 * 60 * 60 * 1000;

/// Serves what this very command would, at `address`.
pub fn compose(
    recording: &Path,
    (gdb, program): (&Path, &ProgramFile),
    search: &Search,
    address: SocketAddr,
    is_latest: bool,
) -> Result<Value> {
    let mut arguments = own_arguments()?;
    arguments.insert(1, format!("--listen={address}"));
    if is_latest {
        // Another may be the latest by then.
        arguments.insert(1, text(recording)?.to_owned());
    }
    let words: Vec<_> = arguments.iter().map(|argument| server_word(argument)).collect();
    let command = |text: String| json!({ "text": text, "ignoreFailures": true });
    let script = data_directory::install("gdb", "commands.gdb", GDB_COMMANDS.as_bytes())?;
    let mut setup = gdb_settings(search, None, &script);
    setup.push("-enable-pretty-printing".to_owned());
    // Only under its own name does gdb find a debug file that lies beside the program.
    let reload = program.split.iter().map(|path| gdb_word(&format!("target:{path}")));
    let reload = reload.map(|path| command(format!("-file-exec-and-symbols {path}")));
    let name = recording.file_name().unwrap_or_default().to_string_lossy();
    // The extension has a working directory of its own.
    let gdb = if gdb.components().count() > 1 { std::path::absolute(gdb)? } else { gdb.into() };
    Ok(json!({
        "version": "0.2.0",
        "configurations": [{
            "name": format!("Hindsight: {name}"),
            "type": "cppdbg",
            "request": "launch",
            "program": text(&program.stored)?,
            "cwd": text(&std::env::current_dir()?)?,
            "MIMode": "gdb",
            "miDebuggerPath": text(&gdb)?,
            "miDebuggerServerAddress": address.to_string(),
            "debugServerPath": text(&std::env::current_exe()?)?,
            "debugServerArgs": words.join(" "),
            "serverStarted": WAITING,
            "filterStderr": true,
            "serverLaunchTimeout": SERVER_TIMEOUT_MILLISECONDS,
            "stopAtConnect": true,
            "setupCommands": setup.into_iter().map(command).collect::<Value>(),
            "postRemoteConnectCommands": reload.collect::<Value>(),
        }],
    }))
}

/// From the verb on, without this option and `--listen`.
fn own_arguments() -> Result<Vec<String>> {
    let mut kept = Vec::new();
    let mut arguments = std::env::args_os().skip(1);
    while let Some(argument) = arguments.next() {
        let argument = argument.into_string().map_err(|word| anyhow!("{word:?} is not UTF-8"))?;
        match argument.as_str() {
            "--listen" => drop(arguments.next()),
            "--print-launch-json" => {}
            _ if argument.starts_with("--listen=") => {}
            _ => kept.push(argument),
        }
    }
    Ok(kept)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("JSON cannot hold {path:?}, which is not UTF-8"))
}

/// The extension splits the server's arguments as .NET does: backslashes count only before a quote.
fn server_word(argument: &str) -> String {
    if !argument.is_empty() && !argument.contains(|c: char| c.is_whitespace() || c == '"') {
        return argument.to_owned();
    }
    let doubled = |part: &str| part.to_owned() + &part[part.trim_end_matches('\\').len()..];
    format!("\"{}\"", argument.split('"').map(doubled).collect::<Vec<_>>().join("\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_quoted_for_dotnet() {
        assert_eq!(server_word(r"a\b"), r"a\b");
        assert_eq!(server_word(r#"a "b\" c\"#), r#""a \"b\\\" c\\""#);
    }
}
