//! Opens a recording and reads its events in order.

use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::chunk::{ChunkReader, Kind};
use crate::directory::{Directory, FILES, LOG};
use crate::error::{Damage, LogError};
use crate::limits::Limit;
use crate::store::{self, StoredFile};
use crate::{Event, FileHash, Header, Trailer, contents, decode};

#[derive(Clone, Debug)]
pub struct Recording {
    root: Arc<Directory>,
    header: Arc<Header>,
    label: Option<Arc<str>>,
    /// Stands after the header and the label.
    log: ChunkReader,
    log_bytes: u64,
}

impl Recording {
    /// Checks the version and reads the header. Other damage is found when it is reached.
    pub fn open(path: &Path) -> Result<Self, LogError> {
        let root = Directory::open(path)?;
        // A missing or alien log is damage only in what otherwise looks like a recording.
        let stranger = |error: LogError| {
            let foreign = error.is_damage() && !contents::has_stored_files(&root);
            if foreign { LogError::NotARecording { path: path.into() } } else { error }
        };
        let (file, log_bytes) = root.open_file(LOG).map_err(stranger)?;
        let mut log = ChunkReader::new(file, root.path_of(LOG)).map_err(stranger)?;
        let header = match log.read()? {
            Some(chunk) if chunk.kind == Kind::Header => decode::whole(&chunk.content),
            Some(_) => Err(Damage::Sequence),
            None => Err(Damage::NoHeader),
        };
        let header = header.map_err(|damage| log.damaged(damage))?;
        let (mut ahead, mut label) = (log.clone(), None);
        if let Ok(Some(chunk)) = ahead.read()
            && chunk.kind == Kind::Label
        {
            let text = decode::whole::<String>(&chunk.content).map_err(|it| ahead.damaged(it))?;
            (log, label) = (ahead, Some(text.into()));
        }
        Ok(Self { root: Arc::new(root), header: Arc::new(header), label, log, log_bytes })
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
        self.log_bytes
    }

    /// Tells this recording from others without reading all of it: the start of a log has the
    /// program and its environment, and the end has the digest of all memory.
    pub fn identity(&self) -> Result<u128, LogError> {
        self.log.hash_ends(self.log_bytes)
    }

    /// `None` if the recording is incomplete. It too decodes no event.
    pub fn trailer(&self) -> Result<Option<Trailer>, LogError> {
        let mut log = self.log.clone();
        let trailer = log.find(Kind::Trailer)?.map(|chunk| decode::whole(&chunk.content));
        trailer.transpose().map_err(|damage| log.damaged(damage))
    }

    pub fn events(&self) -> Result<Events, LogError> {
        Ok(Events {
            log: self.log.clone(),
            content: Vec::new(),
            position: 0,
            count: 0,
            ended: false,
            trailer: None,
            most_bytes: Limit::Event.bytes(),
        })
    }

    /// The events from that number on. Earlier chunks are skipped unread.
    pub fn events_from(&self, number: u64) -> Result<Events, LogError> {
        let mut events = self.events()?;
        events.count = events.log.skip_to_event(number);
        while events.count < number && events.next().transpose()?.is_some() {}
        Ok(events)
    }

    /// Opens a stored file and checks its content against the hash.
    pub fn open_file(&self, hash: FileHash) -> Result<StoredFile, LogError> {
        store::get(&self.root.open_child(FILES)?, hash)
    }
}

/// The events of a recording. Nothing follows an error.
#[derive(Clone)]
pub struct Events {
    log: ChunkReader,
    /// The current chunk of whole events, and how much of it has been decoded.
    content: Vec<u8>,
    position: usize,
    count: u64,
    ended: bool,
    trailer: Option<Trailer>,
    /// The size of an event past which it is refused.
    pub(crate) most_bytes: usize,
}

impl Iterator for Events {
    type Item = Result<Event, LogError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let item = self.read().map(|event| event.map(Event::upgraded)).transpose();
        self.ended = !matches!(item, Some(Ok(_)));
        self.count += 1;
        item
    }
}

impl Events {
    /// Once the iterator has given `None`: the trailer, unless the recording is incomplete.
    pub fn trailer(&self) -> Option<Trailer> {
        self.trailer
    }

    fn read(&mut self) -> Result<Option<Event>, LogError> {
        let mut pieces = Vec::new();
        while self.position == self.content.len() {
            let Some(chunk) = self.log.read()? else { return Ok(None) };
            if chunk.first_event != self.count {
                return Err(self.log.damaged(Damage::Sequence));
            }
            match (chunk.kind, pieces.is_empty()) {
                (Kind::Events, true) => (self.content, self.position) = (chunk.content, 0),
                (Kind::Piece, _) => self.join(&mut pieces, &chunk.content)?,
                (Kind::LastPiece, false) => {
                    self.join(&mut pieces, &chunk.content)?;
                    return self.located(decode::whole(&pieces)).map(Some);
                }
                (Kind::Trailer, true) => {
                    let trailer = self.located(decode::whole(&chunk.content))?;
                    self.log.expect_end()?;
                    self.trailer = Some(trailer);
                    return Ok(None);
                }
                _ => return Err(self.log.damaged(Damage::Sequence)),
            }
        }
        let (event, len) = self.located(decode::first(&self.content[self.position..]))?;
        self.position += len;
        Ok(Some(event))
    }

    fn join(&self, pieces: &mut Vec<u8>, piece: &[u8]) -> Result<(), LogError> {
        if pieces.len() + piece.len() > self.most_bytes {
            return Err(self.log.damaged(Damage::TooLarge(Limit::Event)));
        }
        let reserved = pieces.try_reserve_exact(piece.len());
        reserved.map_err(|_| self.log.failed(io::ErrorKind::OutOfMemory.into()))?;
        pieces.extend_from_slice(piece);
        Ok(())
    }

    fn located<T>(&self, decoded: Result<T, Damage>) -> Result<T, LogError> {
        decoded.map_err(|damage| self.log.damaged(damage))
    }
}
