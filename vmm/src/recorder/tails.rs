//! The bytes that lie past the end of a file in its last page, where an object is the file itself.
//!
//! A mapping can store there, and Linux may keep what is stored for later mappings, or clear it when
//! the file grows: `mmap(2)`, "Bugs". None of that shows in the file, so replay has to be told.

use hindsight_replay_log::{ByteBuf, Effect, ObjectId, PAGE_SIZE};

use super::Recorder;
use crate::error::VmmError;
use crate::objects::tail;

impl Recorder {
    /// A guest may be about to map the object writable.
    pub fn allow_stores(&mut self, object: ObjectId) {
        self.tails.allow_stores(object);
    }

    /// The object's last page is about to be mapped, and is not now.
    pub(super) fn log_tail_for_mapping(&mut self, object: ObjectId) -> Result<(), VmmError> {
        if self.tails.note_mapping(object) {
            self.log_tail_from(object, self.object(object)?.len)?;
        }
        Ok(())
    }

    /// Logs what the file shows from `offset` to the end of that page, unless an outsider has cut that off.
    pub(super) fn log_tail_from(&mut self, object: ObjectId, offset: u64) -> Result<(), VmmError> {
        if offset.is_multiple_of(PAGE_SIZE) {
            return Ok(());
        }
        self.halt_users(object);
        let Ok(mut bytes) = tail::read(&*self.followed_file(object)?.get()?, offset) else {
            return Ok(());
        };
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        self.change(Effect::WriteTail { object, offset, bytes: ByteBuf::from(bytes) })
    }
}
