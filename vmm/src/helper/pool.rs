//! What the helpers of one machine have in common, and what becomes of those that are done with.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use hindsight_abi::layout::{
    CACHE, CONTROL_PAGE, DATA, DIRECTORY, PLATFORM, REPLY, RING, SETTINGS, SHARED, WRITABLE,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{Pid, Resource, Signal, WaitOptions, getrlimit, kill_process, waitpid};

use super::mailbox::{Doors, Spinning};
use super::real::Board;
use super::shared::Shared;
use crate::error::{Doing, VmmError};
use crate::index;

/// Killed helpers that are not yet waited for. Their memory is freed on another core meanwhile.
const MOST_DYING: usize = 8;
const MOST_SPARE: usize = 8;
/// Under a lower limit on the address space, most of the cache is written through its file.
const ROOM_FOR_CACHE: u64 = 2 << 30;

/// The memory of a helper, and whether it was checked after the guest last ran. A real one's lookup table is then empty too.
type Used = (Rc<Shared>, bool);

pub struct HelperPool {
    /// The memory of the code cache.
    pub cache: Rc<Shared>,
    /// Carries descriptors. Every helper has the far end, and only the one that is asked reads it.
    pub(super) socket: OwnedFd,
    pub(super) far_end: OwnedFd,
    /// It has one if its helpers are real processes.
    pub board: Option<Rc<Board>>,
    pub(super) is_memory_unlimited: bool,
    pub(super) spinning: RefCell<Spinning>,
    pub(super) doors: Rc<Doors>,
    dying: RefCell<VecDeque<(Pid, Used)>>,
    /// The memory of helpers that are gone, whose pages need not be faulted in again.
    spare: RefCell<Vec<Used>>,
}

impl HelperPool {
    pub fn new(is_real: bool) -> Result<Rc<Self>, VmmError> {
        let (socket, far_end) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .doing("connect to a helper process")?;
        let is_tight = getrlimit(Resource::As).current.is_some_and(|limit| limit < ROOM_FOR_CACHE);
        let mapped = if is_tight { CACHE.start..DIRECTORY.start } else { CACHE };
        let (cache, (spinning, dying, spare)) =
            (Rc::new(Shared::new(mapped, CACHE.end)?), Default::default());
        let board = is_real.then(Board::new).transpose()?;
        let is_memory_unlimited = super::queue::is_memory_unlimited();
        Ok(Rc::new(Self {
            doors: Rc::new(Doors::new(Rc::clone(&cache))),
            cache,
            socket,
            far_end,
            board,
            is_memory_unlimited,
            spinning,
            dying,
            spare,
        }))
    }

    /// Under a low limit on the address space the cache is written through its file, by stores of any size.
    pub fn can_patch_cache(&self) -> bool {
        self.cache.reaches(CACHE.end)
    }

    pub fn note_busy_cores(&self, count: usize) {
        self.spinning.borrow_mut().busy = count;
    }

    /// Memory for a new helper. Its settings, control words and platform's part are zeros.
    pub(super) fn memory(&self) -> Result<Rc<Shared>, VmmError> {
        self.reap(MOST_DYING);
        let mut spare = self.spare.borrow_mut();
        // A real task holds its memory for as long as it could touch it.
        let unused = spare.iter().rposition(|(shared, _)| Rc::strong_count(shared) == 1);
        let Some((shared, is_checked)) = unused.map(|index| spare.remove(index)) else {
            let end = if self.board.is_some() { DATA.end } else { RING.end };
            return Ok(Rc::new(Shared::new(DATA.start..end, SHARED.end)?));
        };
        if !is_checked {
            shared.discard(WRITABLE)?;
        }
        let table_sum = shared.control().table_sum.get();
        for range in [SETTINGS.range(), REPLY, CONTROL_PAGE] {
            shared.write(range.start, &vec![0; index(range.end - range.start)]);
        }
        shared.control().table_sum.set(table_sum);
        shared.discard(PLATFORM)?;
        Ok(shared)
    }

    /// Unless the memory `is_checked` for wild stores, the next helper gets none of what was writable.
    pub(super) fn retire(&self, pid: Pid, used: Used) {
        // Until it is reaped, the pid is still our child's.
        let _ = kill_process(pid, Signal::KILL);
        self.dying.borrow_mut().push_back((pid, used));
        self.reap(MOST_DYING);
    }

    /// The same for the memory of a real helper.
    pub(super) fn recycle(&self, used: Used) {
        let mut spare = self.spare.borrow_mut();
        if spare.len() < MOST_SPARE {
            spare.push(used);
        }
    }

    /// Runs `start`, which makes a task. Helpers that are dying count against a limit on those, so if
    /// it is refused, it gets another chance when they are gone.
    pub(super) fn with_room<T>(
        &self,
        start: impl Fn() -> Result<T, VmmError>,
    ) -> Result<T, VmmError> {
        let has_dying = !self.dying.borrow().is_empty();
        match start() {
            Err(VmmError::Host { source, .. })
                if has_dying && source.raw_os_error() == Some(libc::EAGAIN) =>
            {
                self.reap(0);
                start()
            }
            result => result,
        }
    }

    /// Takes in the helpers that have ended, and waits for as many as leaves `most`.
    fn reap(&self, most: usize) {
        let (mut dying, mut spare) = (self.dying.borrow_mut(), self.spare.borrow_mut());
        while let Some(&(pid, _)) = dying.front() {
            let how = if dying.len() > most { WaitOptions::empty() } else { WaitOptions::NOHANG };
            if matches!(rustix::io::retry_on_intr(|| waitpid(Some(pid), how)), Ok(None)) {
                break;
            }
            let room = MOST_SPARE - spare.len();
            spare.extend(dying.pop_front().into_iter().map(|(_, used)| used).take(room));
        }
    }
}

impl Drop for HelperPool {
    fn drop(&mut self) {
        self.reap(0);
    }
}
