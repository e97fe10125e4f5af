//! Forges recordings.

use std::fs;

use hindsight_replay_log::{self as log, Content, Effect, Event};

use super::Recording;

/// Replaces a recording with a well-formed one whose events `edit` has changed.
pub fn rewrite<T>(recording: &Recording, edit: impl FnOnce(&mut Vec<Event>) -> T) -> T {
    let aside = recording.path().with_extension("old");
    fs::rename(recording.path(), &aside).unwrap();
    let old = log::Recording::open(&aside).unwrap();
    let mut reader = old.events().unwrap();
    let mut events: Vec<_> = reader.by_ref().map(Result::unwrap).collect();
    let result = edit(&mut events);

    let mut writer = log::Writer::create(recording.path(), old.header()).unwrap();
    for event in &events {
        for effect in &event.effects {
            if let Effect::CreateObject { content, .. } = effect
                && let Content::Fixed(hash) | Content::Copy(hash) = content
            {
                writer.store_file(&old.open_file(*hash).unwrap().file).unwrap();
            }
        }
        writer.append(event).unwrap();
    }
    writer.finish(reader.trailer().unwrap()).unwrap();
    fs::remove_dir_all(aside).unwrap();
    result
}
