//! What all the real processes of a recording have in common, and the news that they bring.
//!
//! The kernel's thread sleeps on one futex, the bell, whatever it waits for. Tasks ring it, and so does
//! the recorder's own handler of signals.

#![allow(unsafe_code)] // the bell as a signal's handler reaches it, and the timestamp counter

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use hindsight_abi::board::{Bell, MOST_SHAPES, NEWS_WORDS, file_hash, has_subleaves};
use hindsight_abi::call::Shape;
use hindsight_abi::direct::ShortStints;
use hindsight_abi::layout::{BELL, BOARD, BOARD_FILE, SHAPES, SHORT_STINTS};
use hindsight_replay_log::Pid;
use rustix::event::Timespec;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use rustix::thread::futex;
use zerocopy::IntoBytes;

use super::arena::Arena;
use super::deaths::Deaths;
use super::host_vdso::HostVdso;
use super::lifeline::Lifeline;
use super::process::{Dying, HostProcess};
use super::task::{HostTask, State};
use crate::error::{Doing, VmmError};
use crate::helper::Shared;

static RUNG: AtomicPtr<AtomicU32> = AtomicPtr::new(std::ptr::null_mut());
static HAS_SIGNAL: AtomicBool = AtomicBool::new(false);
static ARE_STOPS_DUE: AtomicBool = AtomicBool::new(false);
static HAS_CHILD_CHANGED: AtomicBool = AtomicBool::new(false);

/// Ends the recorder's wait for its guests, as it has got a signal, which may be the news that one of its
/// children has ended or stopped. Safe in a signal's handler on the recording thread.
pub fn wake_recorder(is_from_child: bool) {
    if is_from_child { &HAS_CHILD_CHANGED } else { &HAS_SIGNAL }.store(true, SeqCst);
    // SAFETY: the board clears the pointer before its memory goes, on the thread that handles signals, and once
    // its own thread has ended.
    if let Some(rung) = unsafe { RUNG.load(SeqCst).as_ref() } {
        rung.fetch_add(1, SeqCst);
        let _ = futex::wake(rung, futex::Flags::empty(), 1);
    }
}

/// Has the recorder look for processes that have been stopped.
pub(super) fn ask_for_stops() {
    ARE_STOPS_DUE.store(true, SeqCst);
    wake_recorder(true);
}

pub fn timestamp() -> u64 {
    // SAFETY: every x86-64 processor has `rdtsc`, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Something that has happened to a real process. Ids are the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The detached call of this task is over.
    CallEnded(Pid),
    /// The host has given the task a signal, with this `siginfo_t`.
    Signal { pid: Pid, tid: Pid, info: [u8; 128] },
    /// An outsider has sent the process `SIGKILL`.
    Killed(Pid),
    /// An outsider has sent it `SIGSTOP`.
    Stopped(Pid),
    /// The recorder itself has got a signal.
    Outside,
}

/// The shapes with which the fast path may make a system call.
pub struct ShapeRow {
    pub number: usize,
    /// The argument whose value chooses among the shapes, if there are several.
    pub selector: Option<u8>,
    pub shapes: Vec<(u32, Shape)>,
}

pub struct Board {
    pub(super) shared: Shared,
    pub(super) arena: Arena,
    pub(super) deaths: Deaths,
    pub(super) processes: RefCell<BTreeMap<Pid, Rc<HostProcess>>>,
    /// The parent of each process that has ended and has not been reaped.
    zombies: RefCell<BTreeMap<Pid, Option<Pid>>>,
    /// By their numbers.
    tasks: RefCell<Vec<Option<Rc<HostTask>>>>,
    free_numbers: RefCell<Vec<usize>>,
    pub(super) groups: RefCell<BTreeMap<Pid, Weak<Lifeline>>>,
    notices: RefCell<VecDeque<Notice>>,
    /// How many mapped files have each hash.
    mapped: RefCell<BTreeMap<u16, u32>>,
    pub(super) last_epoch: Cell<u64>,
    /// See [`Self::limit_turn`].
    pub(super) turn: Cell<(Instant, bool)>,
    pub(super) vdso: Option<HostVdso>,
    pub(super) executable: OnceCell<OwnedFd>,
    started: (Instant, u64),
}

fn bits(word: &AtomicU64) -> impl Iterator<Item = usize> + use<> {
    let set = word.swap(0, SeqCst);
    std::iter::successors(Some(set), |&set| Some(set & set.wrapping_sub(1)))
        .take_while(|&set| set != 0)
        .map(|set| set.trailing_zeros() as usize)
}

impl Board {
    pub(crate) fn new() -> Result<Rc<Self>, VmmError> {
        const ACTION: &str = "prepare for the guests' processes";
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).doing(ACTION)?;
        let board = Self {
            shared: Shared::new(BOARD_FILE, BOARD_FILE.end)?,
            arena: Arena::new()?,
            deaths: Deaths::new().doing(ACTION)?,
            processes: RefCell::default(),
            zombies: RefCell::default(),
            tasks: RefCell::default(),
            free_numbers: RefCell::default(),
            groups: RefCell::default(),
            notices: RefCell::default(),
            mapped: RefCell::default(),
            last_epoch: Cell::new(0),
            turn: Cell::new((Instant::now(), false)),
            vdso: HostVdso::find(),
            executable: OnceCell::new(),
            started: (Instant::now(), timestamp()),
        };
        board.shared.view(BOARD).clock_offset.set(board.vdso.as_ref().map_or(0, |it| it.clock));
        RUNG.store(std::ptr::from_ref(&board.bell().rung).cast_mut(), SeqCst);
        Ok(Rc::new(board))
    }

    pub(super) fn bell(&self) -> &Bell {
        self.shared.view(BELL)
    }

    pub(crate) fn short_stints(&self) -> &ShortStints {
        self.shared.view(SHORT_STINTS)
    }

    /// Call before any guest runs.
    pub fn publish_shapes(&self, rows: impl Iterator<Item = ShapeRow>) {
        let (board, mut next) = (self.shared.view(BOARD), 0);
        let small = |value: usize| u8::try_from(value).expect("there are few shapes");
        for ShapeRow { number, selector, shapes } in rows {
            let row = &board.rows[number];
            row.first.store(small(next), Relaxed);
            row.count.store(small(shapes.len()), Relaxed);
            row.selector.store(selector.map_or(0, |index| index + 1), Relaxed);
            for (value, shape) in shapes {
                assert!(next < MOST_SHAPES, "the board has room for all shapes");
                board.selectors[next].set(value);
                self.shared.put(SHAPES + (next * size_of::<Shape>()) as u64, shape);
                next += 1;
            }
        }
    }

    /// Keeps the fast path from `/proc`, and from opening the `outputs` or the runtime's own file. Files
    /// are named by their device and inode. Gives the name of the runtime's.
    pub fn follow(&self, proc_device: u64, outputs: &[[u64; 2]]) -> [u64; 2] {
        let runtime = self.executable.get().and_then(|file| rustix::fs::fstat(file).ok());
        let runtime = runtime.map_or([0; 2], |it| [it.st_dev, it.st_ino]);
        let board = self.shared.view(BOARD);
        board.proc_device.set(proc_device);
        for (place, file) in board.followed.iter().zip([runtime].iter().chain(outputs)) {
            place.iter().zip(file).for_each(|(word, &value)| word.set(value));
        }
        runtime
    }

    /// Keeps the fast path from changing a file, or takes one such request back.
    pub(crate) fn note_mapped(&self, [device, inode]: [u64; 2], is_mapped: bool) {
        let (hash, mut counts) = (file_hash(device, inode), self.mapped.borrow_mut());
        let count = counts.entry(hash).or_default();
        *count = if is_mapped { *count + 1 } else { count.saturating_sub(1) };
        self.shared.view(BOARD).mapped[usize::from(hash)].store((*count != 0).into(), SeqCst);
    }

    /// From now on each task saves its vector state before it waits, be that in a call or for its turn.
    pub(crate) fn have_vectors_saved(&self) {
        self.shared.view(BOARD).saves_vectors.set(1);
    }

    /// Lets the fast path give this answer to `cpuid` from now on, if there is room.
    pub(crate) fn publish_leaf(&self, [leaf, subleaf]: [u32; 2], answer: [u32; 4]) {
        let (board, subleaf) =
            (self.shared.view(BOARD), if has_subleaves(leaf) { subleaf } else { 0 });
        let (known, free) = board.leaves.split_at(board.leaf_count.load(Relaxed) as usize);
        let is_new = known.iter().all(|it| (it[0].get(), it[1].get()) != (leaf, subleaf));
        if let Some(place) = free.first().filter(|_| is_new) {
            place
                .iter()
                .zip([leaf, subleaf].into_iter().chain(answer))
                .for_each(|(word, it)| word.set(it));
            board.leaf_count.fetch_add(1, SeqCst);
        }
    }

    /// Lets threads in a VM count on from a reading of the clock, once the counter's rate is known.
    pub fn calibrate(&self) {
        const BASELINE: Duration = Duration::from_millis(10);
        const CLOCK_SOURCE: &str =
            "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        static IS_STEADY: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            std::fs::read(CLOCK_SOURCE).is_ok_and(|name| name == b"tsc\n")
        });
        let (period, elapsed) =
            (&self.shared.view(BOARD).timestamp_period, self.started.0.elapsed());
        if !period.is_set() && elapsed >= BASELINE && *IS_STEADY {
            let counts = u128::from(timestamp().wrapping_sub(self.started.1)).max(1);
            // Linux may slow its clock by 500 parts in a million.
            period.set(((elapsed.as_nanos() << 32) / counts * 998 / 1000).try_into().unwrap_or(0));
        }
    }

    /// The next number of [`Bell::sequence`], for something that the VMM does. It is above `last`, which was the
    /// one before, whatever a guest has stored there.
    pub(crate) fn next_in_sequence(&self, last: u64) -> u64 {
        let found = self.bell().sequence.fetch_add(2, SeqCst) | 1;
        if (last + 2..last + (1 << 40)).contains(&found) {
            return found;
        }
        self.bell().sequence.store((last | 1) + 3, SeqCst);
        (last | 1) + 2
    }

    /// The next call that the kernel makes for a guest is detached after about `time`. It `is_contested` if the kernel has
    /// other threads to see to.
    pub fn limit_turn(&self, time: Duration, is_contested: bool) {
        self.turn.set((Instant::now() + time, is_contested));
    }

    pub(super) fn add_process(&self, process: &Rc<HostProcess>) -> Result<(), VmmError> {
        self.processes.borrow_mut().insert(process.pid, process.clone());
        self.deaths.add(process).doing("watch a guest's process")
    }

    /// A number for a new task, which [`Self::add_task`] then takes.
    pub(super) fn free_number(&self) -> Result<usize, VmmError> {
        let next = self.free_numbers.borrow().last().copied().unwrap_or(self.tasks.borrow().len());
        let is_free = next < 64 * NEWS_WORDS;
        is_free.then_some(next).ok_or_else(|| VmmError::Refused(rustix::io::Errno::AGAIN.into()))
    }

    pub(super) fn add_task(&self, task: &Rc<HostTask>) {
        let mut tasks = self.tasks.borrow_mut();
        if self.free_numbers.borrow_mut().pop().is_none() {
            tasks.push(None);
        }
        tasks[task.number] = Some(task.clone());
        task.process.tasks.borrow_mut().insert(task.number);
    }

    pub(super) fn remove_task(&self, task: &HostTask) {
        if task.state.replace(State::Gone) != State::Gone {
            self.tasks.borrow_mut()[task.number] = None;
            self.free_numbers.borrow_mut().push(task.number);
            task.process.tasks.borrow_mut().remove(&task.number);
        }
    }

    pub(super) fn remove_tasks(&self, process: &HostProcess) {
        for number in process.tasks.take() {
            let task = self.tasks.borrow()[number].clone();
            task.inspect(|task| self.remove_task(task));
        }
    }

    /// Ends a process, unless it has ended, and says whether it had not.
    pub fn end_process(&self, pid: Pid) -> bool {
        self.kill(pid).is_some()
    }

    /// The same, but only dropping the result waits for it.
    pub(crate) fn kill(&self, pid: Pid) -> Option<Dying> {
        let process = self.processes.borrow_mut().remove(&pid)?;
        self.deaths.remove(&process);
        self.remove_tasks(&process);
        self.zombies.borrow_mut().insert(pid, process.parent);
        Some(Dying::new(process))
    }

    /// The process has been found to be dying.
    pub(crate) fn lose_process(&self, pid: Pid) {
        if self.end_process(pid) {
            self.notices.borrow_mut().push_back(Notice::Killed(pid));
        }
    }

    /// Reaps a process that has ended, unless that is for another to do. Gives that other.
    pub fn reap(&self, pid: Pid) -> Option<Pid> {
        let parent = self.zombies.borrow_mut().remove(&pid)?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let id = WaitId::Pid(super::process::host_pid(pid));
        waitid(id, options).err().and(parent)
    }

    /// Leaves no process behind, nor a zombie for an `init` that may never reap it.
    fn end_all(&self) {
        let living = Vec::from_iter(self.processes.borrow().keys().copied());
        living.into_iter().for_each(|pid| _ = self.end_process(pid));
        let ended = Vec::from_iter(self.zombies.borrow().keys().copied());
        ended.into_iter().for_each(|pid| _ = self.reap(pid));
    }

    /// A guest has continued the process.
    pub fn resume_process(&self, pid: Pid) {
        self.processes.borrow().get(&pid).inspect(|process| process.resume());
    }

    /// Whether [`Self::collect`] would find anything.
    pub(super) fn has_news(&self) -> bool {
        self.bell().has_news.load(SeqCst) != 0
            || HAS_SIGNAL.load(SeqCst)
            || HAS_CHILD_CHANGED.load(SeqCst)
    }

    /// Turns all news into notices.
    pub(super) fn collect(&self) {
        if !self.has_news() {
            return;
        }
        let (bell, mut stopped) = (self.bell(), Vec::new());
        let mut has_child_changed = HAS_CHILD_CHANGED.swap(false, SeqCst);
        let summaries = bits(&bell.has_news).filter(|&index| index < bell.summary.len());
        let words =
            summaries.flat_map(|high| bits(&bell.summary[high]).map(move |low| 64 * high + low));
        for number in words.flat_map(|high| bits(&bell.news[high]).map(move |low| 64 * high + low))
        {
            let Some(task) = self.tasks.borrow().get(number).cloned().flatten() else { continue };
            has_child_changed |= self.take_signal(&task, &mut stopped);
            self.settle(&task);
        }
        if has_child_changed {
            self.find_deaths();
            let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
            if ARE_STOPS_DUE.swap(false, SeqCst)
                | matches!(waitid(WaitId::All, options), Ok(Some(_)))
            {
                stopped.extend(self.processes.borrow().keys());
            }
        }
        stopped.into_iter().for_each(|pid| self.check_stopped(pid));
        if HAS_SIGNAL.swap(false, SeqCst) {
            self.notices.borrow_mut().push_back(Notice::Outside);
        }
    }

    /// Has the next collection look at the task, whether or not it has posted news.
    pub(super) fn look_at(&self, task: &HostTask) {
        let (bell, number) = (self.bell(), task.number);
        bell.news[number / 64].fetch_or(1 << (number % 64), SeqCst);
        bell.summary[number / 4096].fetch_or(1 << (number / 64 % 64), SeqCst);
        bell.has_news.fetch_or(1 << (number / 4096), SeqCst);
    }

    pub(super) fn settle(&self, task: &HostTask) {
        if task.settle() {
            self.notices.borrow_mut().push_back(Notice::CallEnded(task.tid));
        }
    }

    /// Says whether it was about a child, and so not for the guest, whose kernel has its own news of those.
    fn take_signal(&self, task: &HostTask, stopped: &mut Vec<Pid>) -> bool {
        let block = task.block();
        if block.has_signal.load(SeqCst) == 0 {
            return false;
        }
        let (words, mut info) = (block.signal.each_ref().map(|word| word.get()), [0; 128]);
        block.has_signal.store(0, SeqCst);
        let _ = futex::wake(&block.has_signal, futex::Flags::empty(), 1);
        let [signal, _, code, _, sender, ..]: [i32; 12] = zerocopy::transmute!(words);
        if signal == libc::SIGCHLD && code > 0 {
            stopped.extend((code == libc::CLD_STOPPED).then_some(Pid(sender)));
            return true;
        }
        if signal == libc::SIGCONT {
            task.process.is_halted.set(false);
        }
        info[..size_of_val(&words)].copy_from_slice(words.as_bytes());
        self.notices.borrow_mut().push_back(Notice::Signal {
            pid: task.pid(),
            tid: task.tid,
            info,
        });
        false
    }

    pub(super) fn find_deaths(&self) {
        while let Some(pid) = self.deaths.any() {
            self.lose_process(pid);
        }
    }

    /// If it is continued after this look, the news of that comes later than the notice.
    pub(super) fn check_stopped(&self, pid: Pid) {
        let process = self.processes.borrow().get(&pid).cloned();
        if let Some(process) = process.filter(|it| !it.is_halted.get() && it.is_stopped()) {
            process.is_halted.set(true);
            self.notices.borrow_mut().push_back(Notice::Stopped(pid));
        }
    }

    /// `None` if there is no notice, and else whether one should end a run at once.
    pub(super) fn urgency(&self) -> Option<bool> {
        let notices = self.notices.borrow();
        notices.front().map(|_| notices.iter().any(|it| !matches!(it, Notice::CallEnded(_))))
    }

    pub fn next_notice(&self) -> Option<Notice> {
        self.collect();
        self.notices.borrow_mut().pop_front()
    }

    /// Sleeps unless the bell has been rung since it read `rung`, or `is_due`.
    pub(crate) fn sleep(&self, rung: u32, time: Option<Duration>, is_due: impl Fn() -> bool) {
        let bell = self.bell();
        bell.is_vmm_asleep.store(1, SeqCst);
        if !is_due() && !self.has_news() {
            let time = time.and_then(|time| Timespec::try_from(time).ok());
            let _ = futex::wait(&bell.rung, futex::Flags::empty(), rung, time.as_ref());
        }
        bell.is_vmm_asleep.store(0, Relaxed);
    }

    /// How often the bell has been rung.
    pub(crate) fn rung(&self) -> u32 {
        self.bell().rung.load(SeqCst)
    }

    pub(crate) fn has_notice(&self) -> bool {
        self.collect();
        self.urgency().is_some()
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.deaths.stop_watching();
        RUNG.store(std::ptr::null_mut(), SeqCst);
        self.end_all();
    }
}
