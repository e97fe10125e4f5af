//! Opens a recording.

use std::path::Path;
use std::sync::Arc;

use crate::chunk::{ChunkReader, Kind};
use crate::directory::{Directory, FILES, LOG};
use crate::error::{Damage, LogError};
use crate::references::SourceCache;
use crate::store::{self, StoredFile};
use crate::window::{self, OpenWindow, WindowHead};
use crate::{Events, FileHash, Header, Secret, Trailer, contents, decode};

#[derive(Clone, Debug)]
pub struct Recording {
    pub(crate) root: Arc<Directory>,
    header: Arc<Header>,
    label: Option<Arc<str>>,
    /// Stands before the first event.
    pub(crate) log: ChunkReader,
    cache: Arc<SourceCache>,
    window: Option<Arc<OpenWindow>>,
}

impl Recording {
    /// Checks the version and reads the header. Other damage is found when it is reached.
    pub fn open(path: &Path) -> Result<Self, LogError> {
        let root = Arc::new(Directory::open(path)?);
        let (first, head) = Self::open_first_file(&root, path)?;
        if head.is_none() {
            return Ok(first);
        }
        window::open(&root, || Self::open_first_file(&root, path))
    }

    /// Also gives what that says of a window.
    fn open_first_file(
        root: &Arc<Directory>,
        path: &Path,
    ) -> Result<(Self, Option<WindowHead>), LogError> {
        // A missing or alien log is damage only in what otherwise looks like a recording.
        let stranger = |error: LogError| {
            let foreign = error.is_damage() && !contents::has_stored_files(root);
            if foreign { LogError::NotARecording { path: path.into() } } else { error }
        };
        let (file, _) = root.open_file(LOG).map_err(stranger)?;
        let mut log = ChunkReader::new(file, root.path_of(LOG)).map_err(stranger)?;
        let header = match log.read()? {
            Some(chunk) if chunk.kind == Kind::Header => decode::whole(&chunk.content),
            Some(_) => Err(Damage::Sequence),
            None => Err(Damage::NoHeader),
        };
        let header = header.map_err(|damage| log.damaged(damage))?;
        let label = optional::<String>(&mut log, Kind::Label)?.map(Arc::from);
        let head = optional(&mut log, Kind::Window)?;
        let (root, header) = (Arc::clone(root), Arc::new(header));
        let cache = Arc::new(SourceCache::new(Arc::clone(&root)));
        Ok((Self { root, header, label, log, cache, window: None }, head))
    }

    pub(crate) fn first_segment(&self) -> Option<u64> {
        self.window.as_ref().map(|it| it.head.segment)
    }

    pub(crate) fn with_window(self, window: OpenWindow) -> Self {
        Self { window: Some(window.into()), ..self }
    }

    /// How many events its first stands for, if it starts from a snapshot of a run that was under way.
    pub fn events_dropped(&self) -> Option<u64> {
        self.window.as_ref().and_then(|window| window.head.events_dropped())
    }

    /// What looked secret at the start of the run, if that has been dropped.
    pub(crate) fn earlier_secrets(&self) -> &[Secret] {
        self.window.as_ref().map_or(&[], |window| &window.head.secrets)
    }

    /// Absolute, with no symbolic link in it. For a pack, its unpacked copy.
    pub fn path(&self) -> &Path {
        self.root.path()
    }

    /// The same, but for a pack the pack itself.
    pub fn origin(&self) -> &Path {
        self.root.origin()
    }

    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// The version of the format that it was written in.
    pub fn format(&self) -> u32 {
        self.log.version
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The size that the log had when it was opened.
    pub fn log_bytes(&self) -> u64 {
        self.log.file.len()
    }

    /// Tells this recording from others without reading all of it: the start of a log has the
    /// program and its environment, and the end has the digest of all memory.
    pub fn identity(&self) -> Result<u128, LogError> {
        self.log.hash_ends(self.log_bytes())
    }

    /// `None` if the recording is incomplete. It too decodes no event.
    pub fn trailer(&self) -> Result<Option<Trailer>, LogError> {
        let mut log = self.log.clone();
        let trailer = log.find(Kind::Trailer)?.map(|chunk| decode::whole(&chunk.content));
        trailer.transpose().map_err(|damage| log.damaged(damage))
    }

    pub fn events(&self) -> Result<Events, LogError> {
        self.events_from(0)
    }

    /// The events from that number on. Earlier chunks are skipped unread.
    pub fn events_from(&self, number: u64) -> Result<Events, LogError> {
        let mut log = self.log.clone();
        let first = log.skip_to_event(number);
        let mut events = Events::new(log, first, Arc::clone(&self.cache));
        events.skip_to(number)?;
        Ok(events)
    }

    /// Opens a stored file and checks its content against the hash.
    pub fn open_file(&self, hash: FileHash) -> Result<StoredFile, LogError> {
        store::get(&self.root.open_child(FILES)?, hash)
    }
}

/// Takes the next chunk if it is of this kind. Damage to its bytes is found by whoever reads on.
fn optional<T: serde::de::DeserializeOwned>(
    log: &mut ChunkReader,
    kind: Kind,
) -> Result<Option<T>, LogError> {
    let mut ahead = log.clone();
    let Some(chunk) = ahead.read_if(kind) else { return Ok(None) };
    *log = ahead;
    decode::whole(&chunk.content).map(Some).map_err(|damage| log.damaged(damage))
}
