//! Writing a checkpoint. Only the pages that the last one lacks are stored again.

use std::io;

use hindsight_replay_log::{AddrRange, Backing, ByteBuf, Effect, PAGE_SIZE, Protection, SpaceId};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::folder::{Folder, Writer};
use super::{Head, Heartbeat, Manifest, Source, Target, invalid};
use crate::PAGE;
use crate::index;
use crate::machine::{Snapshot, ThreadInfo, set_all_registers};
use crate::regions::Region;
use crate::replay::Saved;
use crate::space::Memory;

const FRAME_BYTES: u64 = 256 * PAGE_SIZE;

#[derive(Default)]
pub struct Saver {
    files: Vec<String>,
    /// Where the pages of the last checkpoint are, by the hash of their content.
    known: FxHashMap<u128, Source>,
    pub last_pages: u64,
}

struct Saving<'a, 'b> {
    saver: &'a Saver,
    file: Writer<'b>,
    heartbeat: Heartbeat<'a>,
    manifest: Manifest,
    known: FxHashMap<u128, Source>,
    /// The pages of the next frame.
    pending: Vec<u8>,
}

impl Saver {
    pub fn save(
        &mut self,
        folder: &Folder,
        name: &str,
        saved: &Saved,
        heartbeat: Heartbeat<'_>,
    ) -> io::Result<Head> {
        let (manifest, known, pending) = Default::default();
        let mut saving =
            Saving { saver: self, file: folder.create(name)?, heartbeat, manifest, known, pending };
        saving.objects(&saved.machine)?;
        for (&space, (memory, program)) in &saved.machine.spaces {
            saving.space(space, memory)?;
            saving.manifest.after.extend(program.clone().map(|it| Effect::Program {
                space,
                object: it.object,
                auxv: it.auxv,
            }));
        }
        saving.threads(&saved.machine);
        saving.flush()?;

        let Saving { mut file, mut manifest, known, .. } = saving;
        manifest.files = self.files.iter().cloned().chain([name.to_owned()]).collect();
        manifest.pages.sort_by_key(|&(source, _)| source);
        let head =
            Head { spot: saved.spot, place: saved.place.clone(), manifest: file.value(&manifest)? };
        file.finish(&head)?;
        *self = Self { files: manifest.files, known, last_pages: manifest.pages.len() as u64 };
        Ok(head)
    }
}

impl Saving<'_, '_> {
    fn objects(&mut self, machine: &Snapshot) -> io::Result<()> {
        for (object, it, is_released) in machine.objects.table.iter() {
            self.manifest.before.extend(it.creation(object));
            self.manifest.after.extend(is_released.then_some(Effect::ReleaseObject { object }));
            for (&offset, page) in machine.objects.contents.get(&object).into_iter().flatten() {
                self.page(Target::Object(object, offset), page)?;
            }
        }
        Ok(())
    }

    fn space(&mut self, space: SpaceId, memory: &Memory) -> io::Result<()> {
        self.manifest.before.push(Effect::CreateSpace { space });
        let mut buffer = vec![0; index(FRAME_BYTES)];
        for (Region { range, protection, backing }, runs) in
            memory.written_runs().map_err(invalid)?
        {
            self.manifest.before.push(Effect::Map { space, range, protection, backing });
            let small = memory.small_pages_in(range).into_iter();
            self.manifest.before.extend(small.map(|range| Effect::HugePages {
                space,
                range,
                wanted: false,
            }));
            for run in runs {
                if !protection.write {
                    let range = AddrRange::new(run.start, run.end);
                    self.manifest.before.push(Effect::Protect {
                        space,
                        range,
                        protection: Protection::READ_WRITE,
                    });
                    self.manifest.after.push(Effect::Protect { space, range, protection });
                }
                for start in run.clone().step_by(buffer.len()) {
                    let bytes = &mut buffer[..index(FRAME_BYTES.min(run.end - start))];
                    memory.read_protected(start, bytes).map_err(invalid)?;
                    for (address, page) in (start..).step_by(PAGE).zip(bytes.chunks(PAGE)) {
                        if backing != Backing::Anonymous || page != [0; PAGE] {
                            self.page(Target::Space(space, address), page)?;
                        }
                    }
                    (self.heartbeat)();
                }
            }
        }
        Ok(())
    }

    fn threads(&mut self, machine: &Snapshot) {
        for it in machine.threads.values() {
            let ThreadInfo { id: thread, space, pid, tid, ref name } = it.info;
            self.manifest.after.extend([
                Effect::CreateThread { thread, space, pid, tid, parent: None },
                Effect::NameThread { thread, name: ByteBuf::from(name.clone()) },
                set_all_registers(thread, &it.registers),
            ]);
            let image = it.vector.as_ref().map(|state| ByteBuf::from(state.image()));
            self.manifest.after.extend(image.map(|image| Effect::VectorState { thread, image }));
        }
    }

    fn page(&mut self, target: Target, bytes: &[u8]) -> io::Result<()> {
        let hash = xxh3_128(bytes);
        let source =
            self.known.get(&hash).or(self.saver.known.get(&hash)).copied().unwrap_or_else(|| {
                let (file, page) = (self.saver.files.len(), self.pending.len() / PAGE);
                self.pending.extend_from_slice(bytes);
                Source { file, frame: self.file.next_frame().0, page }
            });
        self.known.insert(hash, source);
        self.manifest.pages.push((source, target));
        if self.pending.len() as u64 >= FRAME_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.bytes(&self.pending)?;
        self.pending.clear();
        Ok(())
    }
}
