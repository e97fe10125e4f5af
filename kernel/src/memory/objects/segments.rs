//! The host's System V segments, which are followed as files are for as long as a guest has one mapped.

use hindsight_vmm::{Follow, ObjectFile, ObjectId, VmmError};

use super::{MappedFiles, Objects};
use crate::errno::Errno;
use crate::world::{Caller, Credentials};

impl Objects {
    pub fn segment(&self, id: i32) -> Option<ObjectId> {
        self.segments.get(&id).copied()
    }

    pub fn has_segments(&self) -> bool {
        !self.segments.is_empty()
    }

    pub fn is_segment(&self, object: ObjectId) -> bool {
        self.segments.values().any(|&it| it == object)
    }
}

impl MappedFiles<'_> {
    /// The object that is the segment, ready for a mapping of all of it by someone who may read it.
    pub fn segment_object(
        &mut self,
        id: i32,
        key: i32,
        credentials: &Credentials,
    ) -> Result<ObjectId, VmmError> {
        let object = match self.objects.segment(id) {
            Some(object) => object,
            None => {
                let mut file = Err(Errno::EACCES.into());
                self.world.act_as(Caller { credentials, umask: 0 }, &mut || {
                    file = ObjectFile::segment(id)
                })?;
                let name = format!("/SYSV{key:08x} (deleted)");
                self.machine.follow_file(name.as_bytes(), file?, Follow::Shadow, false)?
            }
        };
        self.objects.segments.insert(id, object);
        self.objects.requested.insert(object);
        self.machine.prepare_mapping(object, 0..self.machine.object(object)?.len).map(|()| object)
    }

    pub(super) fn release_if_unmapped_segment(&mut self, object: ObjectId) -> Result<(), VmmError> {
        if !self.objects.is_segment(object) || self.machine.is_mapped(object) {
            return Ok(());
        }
        self.objects.segments.retain(|_, it| *it != object);
        self.machine.release_object(object)
    }
}
