//! `hindsight pack` and `hindsight unpack`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use hindsight_replay_log::{LogError, Outline, Recording, Secret, is_being_recorded, write_pack};
use hindsight_symbols::{SYSTEM_DEBUG_DIRECTORY, Search, SourceFile, Symbols};

use crate::arguments::{PackArguments, UnpackArguments};
use crate::attachments::{Attachments, search_in};
use crate::status::Status;
use crate::{keys, terminal, text};

/// Debug information can name any file, and one that is larger than this is no source.
const MOST_SOURCE_BYTES: u64 = 256 << 20;

pub fn run(arguments: &PackArguments) -> Result<Status> {
    let (path, output) = (arguments.recording.resolve()?, &arguments.output);
    if output.symlink_metadata().is_ok() {
        return Err(LogError::Exists { path: output.clone() }.into());
    }
    let recipients = keys::recipients(&arguments.encrypt_to)?;
    let was_running = is_being_recorded(&path);
    let recording = Recording::open(&path)?;
    let (index, read) = crate::verify::read_log(&recording);
    read?;
    let search = search_in(&recording, arguments.places.search())?;
    let mut gathered = Gathered::default();
    if arguments.debug_info || arguments.sources {
        for file in index.files() {
            let stored = recording.open_file(file.hash)?.path;
            file.names.iter().for_each(|name| gathered.add(arguments, &search, &stored, name));
        }
    }
    let hashes: Vec<_> = index.files().iter().map(|file| file.hash).collect();
    let bytes = write_pack(&recording, &hashes, &gathered.attachments.0, &recipients, output)?;

    if was_running && !is_being_recorded(&path) {
        // It ended meanwhile, so the start of its log tells of an end that this pack lacks.
        std::fs::remove_file(output)?;
        return run(arguments);
    }
    if index.trailer().is_none() {
        terminal::warn_incomplete();
    }
    if let Some(started) = Outline::of(&recording)?.started {
        gathered.warn_of_changes(UNIX_EPOCH + Duration::from_nanos(started));
    }
    name_secrets(&recording.secrets(), output, !recipients.is_empty());
    gathered.summarise(arguments, bytes);
    Ok(Status::Passed)
}

fn name_secrets(secrets: &[Secret], pack: &Path, is_encrypted: bool) {
    let heading = format!("{} holds what looks secret", pack.display());
    match (secrets, is_encrypted) {
        ([], _) => {}
        (_, true) => terminal::say(format_args!("{heading}, for its recipients to read:")),
        (_, false) => {
            terminal::warn(format_args!("{heading}, and is not encrypted (see --encrypt-to):"))
        }
    }
    terminal::say_lines(secrets.iter().map(|secret| match secret {
        Secret::Variable(name) => format!("  the variable {name}"),
        Secret::File(path) => format!("  the file {}", text::printable(path)),
        Secret::Arguments(path) => format!("  the arguments of {}", text::printable(path)),
    }));
}

pub fn unpack(arguments: &UnpackArguments) -> Result<Status> {
    arguments.identities.load()?;
    match hindsight_replay_log::unpack(&arguments.pack, &arguments.output) {
        Ok(_) => Ok(Status::Passed),
        Err(error) if error.is_damage() && Recording::open(&arguments.output).is_ok() => {
            terminal::say(error);
            terminal::say(format_args!("{} has what came before", arguments.output.display()));
            Ok(Status::Damaged)
        }
        Err(error) => Err(error.into()),
    }
}

#[derive(Default)]
struct Gathered {
    attachments: Attachments,
    debug_files: BTreeSet<PathBuf>,
    sources: BTreeSet<PathBuf>,
    missing_sources: BTreeSet<String>,
}

impl Gathered {
    /// Adds what belongs to the `stored` file, which the program knew as `name`.
    fn add(&mut self, arguments: &PackArguments, search: &Search, stored: &Path, name: &[u8]) {
        let (debug_files, mut symbols) =
            (search.debug_files(stored, name), Symbols::new(search.clone()));
        // Distributions ship their libraries' debug files without the sources.
        let is_system = debug_files.iter().any(|it| it.path.starts_with(SYSTEM_DEBUG_DIRECTORY));
        if arguments.debug_info {
            for file in debug_files.iter() {
                if self.attachments.add_debug_file(file, name) {
                    self.debug_files.insert(file.path.clone());
                } else {
                    terminal::warn(format_args!("a pack has no name for {}", file.path.display()));
                }
            }
            for SourceFile { compiled, found } in symbols.split_files(stored, name) {
                match found.filter(|it| self.attachments.add_split_file(&compiled, it)) {
                    Some(found) => drop(self.debug_files.insert(found)),
                    None => terminal::warn(format_args!(
                        "{} is missing from the pack",
                        text::printable(compiled)
                    )),
                }
            }
        }
        if arguments.sources {
            for SourceFile { compiled, found } in symbols.source_files(stored, name) {
                match found.filter(|it| is_source(it) && self.attachments.add_source(&compiled, it))
                {
                    Some(found) => self.sources.insert(found),
                    None if is_system => false,
                    None => self.missing_sources.insert(compiled),
                };
            }
        }
    }

    fn warn_of_changes(&self, started: SystemTime) {
        let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified());
        let mut changed =
            self.sources.iter().filter(|it| modified(it).is_ok_and(|it| it > started));
        if let Some(first) = changed.next() {
            let others = match changed.count() {
                0 => String::new(),
                count => format!(", and so are {count} other sources"),
            };
            terminal::warn(format_args!("{} is newer than the recording{others}", first.display()));
        }
    }

    fn summarise(&self, arguments: &PackArguments, bytes: u64) {
        if arguments.verbose {
            let added = self.debug_files.iter().chain(&self.sources);
            terminal::say_lines(added.map(|path| format!("added    {}", path.display())));
            terminal::say_lines(self.missing_sources.iter().map(|path| format!("missing  {path}")));
        }
        let mut summary = format!("packed {}: {}", arguments.output.display(), text::size(bytes));
        if arguments.debug_info {
            summary += &format!("; separate debug files: {}", self.debug_files.len());
        }
        if arguments.sources {
            let (found, missing) = (self.sources.len(), self.missing_sources.len());
            summary += &format!("; sources: {found} found, {missing} missing");
        }
        terminal::say(summary);
    }
}

fn is_source(path: &Path) -> bool {
    let metadata = std::fs::File::open(path).and_then(|file| file.metadata());
    let is_live = |path: PathBuf| ["/proc", "/sys"].iter().any(|tree| path.starts_with(tree));
    metadata.is_ok_and(|it| it.len() <= MOST_SOURCE_BYTES)
        && !path.canonicalize().is_ok_and(is_live)
}
