//! A snapshot of the machine at the end of what many simulated runs have in common.
//!
//! A kernel cannot be copied, but it is quick, and it does the same again if it is told the same. So a
//! run that branches from the snapshot has a new kernel go through the start-up with no guest: the
//! machine keeps only its tables, and answers from memory. Then the snapshot takes its place. The log
//! comes out whole, and the same as if the guest had run.
//!
//! Nobody says where the start-up ends. The first run notes every answer, with a hash of all that the
//! kernel has done until then, and each later run cuts the notes off where it first does otherwise.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hindsight_replay_log::{Backing, Digest, Effect, ObjectId, UserAddr};
use hindsight_translator::Registers;
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use crate::error::VmmError;
use crate::machine::{BranchPoint, Machine};
use crate::objects::Object;
use crate::regions::Region;
use crate::space::RunExit;

const MOST_NOTED_BYTES: usize = 32 << 20;
/// About what it takes to fork a helper, and to end it.
const COST_OF_BRANCH: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub(super) enum Answer {
    Ran(u64, RunExit, Registers),
    Bytes(Vec<u8>),
    Count(usize),
    Digest(Digest, u64),
    Pages(Vec<(UserAddr, Vec<u8>)>),
}

/// What the runs of a search have in common. They must all come from one [`crate::MachinePool`].
#[derive(Clone, Default)]
pub struct StartUp(Rc<RefCell<Common>>);

#[derive(Default)]
struct Common {
    /// `None` before the first run. Once that is over, the last answer is an [`Answer::Ran`].
    notes: Option<Vec<(u128, Answer)>>,
    snapshot: Option<BranchPoint>,
    /// The guest reads and changes its shared memory only through mappings.
    is_guest_kernel: bool,
    has_strayed: bool,
    branches: u64,
}

impl Common {
    /// Keeps the notes up to the last run among the first `len`.
    fn cut(&mut self, len: usize) {
        let notes = self.notes.get_or_insert_default();
        let last_run = notes.iter().take(len).rposition(|it| matches!(it.1, Answer::Ran(..)));
        notes.truncate(last_run.map_or(0, |index| index + 1));
        tracing::debug!(answers = notes.len(), "cut the start-up");
        self.snapshot = None;
    }
}

impl StartUp {
    /// One that goes on although the guest stores to shared memory, as a kernel does from its first instant.
    pub fn of_guest_kernel() -> Self {
        Self(Rc::new(RefCell::new(Common { is_guest_kernel: true, ..Common::default() })))
    }

    /// Whether the last run left the start-up before the snapshot. It has then failed, and will not if
    /// it is made again.
    pub fn take_strayed(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().has_strayed)
    }

    /// How many runs have branched from a snapshot.
    pub fn branches(&self) -> u64 {
        self.0.borrow().branches
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// It is the first run, and notes every answer.
    Noting,
    /// It runs the guest, and takes the snapshot if it gets to the end of the notes.
    Leading,
    /// It has no guest, and gets the noted answers.
    Following,
    /// It is past the start-up, and is an ordinary run.
    Over,
}

/// One run's way through the start-up.
pub(super) struct StartUpRun {
    common: StartUp,
    role: Role,
    history: Xxh3,
    answers: usize,
    noted_bytes: usize,
    /// The objects that guests have been able to store to.
    stored_to: BTreeSet<ObjectId>,
    began: Instant,
}

impl StartUpRun {
    /// `machine` is empty.
    pub fn begin(start_up: &StartUp, machine: &mut Machine) -> Self {
        let mut common = start_up.0.borrow_mut();
        let role = match (&common.notes, &common.snapshot) {
            (None, _) => Role::Noting,
            (Some(notes), _) if notes.is_empty() => Role::Over,
            (_, Some(snapshot)) if machine.await_branch(snapshot) => Role::Following,
            _ => Role::Leading,
        };
        tracing::debug!(?role, "beginning the start-up");
        common.notes.get_or_insert_default();
        let (common, history, began) = (start_up.clone(), Xxh3::new(), Instant::now());
        Self {
            common,
            role,
            history,
            answers: 0,
            noted_bytes: 0,
            stored_to: BTreeSet::new(),
            began,
        }
    }

    fn hash(&mut self, value: &impl Serialize) {
        self.history.update(&postcard::to_stdvec(value).expect("postcard can encode it"));
    }

    /// `effect` has been applied.
    pub fn see(&mut self, effect: &Effect, machine: &Machine) {
        if self.role == Role::Over {
            return;
        }
        self.hash(effect);
        // The kernel can read what a guest stores in a shared file, without asking the machine. And a
        // private page would go on following the object of the run that made the snapshot.
        let spoils = |region: Region| match region.backing {
            Backing::Anonymous => false,
            Backing::Private { object, .. } => {
                !machine.objects.get(object).is_ok_and(Object::is_fixed)
            }
            Backing::Shared { .. } => region.protection.write,
        };
        if let Effect::Map { space, range, .. } | Effect::Protect { space, range, .. } = *effect
            && let Ok(memory) = machine.memory(space)
        {
            self.stored_to.extend(memory.regions().stored_to());
            if self.role == Role::Noting
                && !self.common.0.borrow().is_guest_kernel
                && memory.regions().within(range).any(spoils)
            {
                self.stop();
            }
        }
    }

    /// The answer, if it is to come from memory. If not, the caller finds it and passes it to
    /// [`Self::learn`].
    pub fn recall(
        &mut self,
        question: impl Serialize,
        machine: &mut Machine,
    ) -> Result<Option<Answer>, VmmError> {
        if self.role == Role::Over {
            return Ok(None);
        }
        self.hash(&question);
        let start_up = self.common.clone();
        let mut common = start_up.0.borrow_mut();
        let notes = common.notes.as_deref().unwrap_or_default();
        let noted = notes.get(self.answers).filter(|note| note.0 == self.history.digest128());
        match (self.role, noted.map(|note| note.1.clone())) {
            (Role::Following, Some(answer)) => {
                self.answers += 1;
                if let (true, Some(snapshot)) = (self.answers == notes.len(), &common.snapshot) {
                    machine.branch_from(snapshot)?;
                    common.branches += 1;
                    self.role = Role::Over;
                }
                return Ok(Some(answer));
            }
            // It stays a follower, and so every later question fails too.
            (Role::Following, None) => {
                common.cut(self.answers);
                common.has_strayed = true;
                return Err(VmmError::Strayed);
            }
            (Role::Leading, None) => {
                common.cut(self.answers);
                self.role = Role::Over;
            }
            _ => {}
        }
        Ok(None)
    }

    pub fn learn(
        &mut self,
        answer: impl FnOnce() -> Answer,
        machine: &mut Machine,
    ) -> Result<(), VmmError> {
        if self.role == Role::Over {
            return Ok(());
        }
        self.answers += 1;
        let start_up = self.common.clone();
        let mut common = start_up.0.borrow_mut();
        let notes = common.notes.get_or_insert_default();
        if self.role == Role::Noting {
            let answer = answer();
            self.noted_bytes += size_of::<(u128, Answer)>();
            self.noted_bytes += if let Answer::Bytes(bytes) = &answer { bytes.len() } else { 0 };
            notes.push((self.history.digest128(), answer));
            drop(common);
            if self.noted_bytes > MOST_NOTED_BYTES {
                self.stop();
            }
        } else if self.answers == notes.len() {
            self.role = Role::Over;
            // The host's clock decides only whether later runs take the short cut.
            if self.began.elapsed() > COST_OF_BRANCH + machine.snapshot_penalty() {
                common.snapshot = machine.branch_point(&self.stored_to)?;
            }
            if common.snapshot.is_none() {
                common.cut(0);
            }
        }
        Ok(())
    }

    fn stop(&mut self) {
        if std::mem::replace(&mut self.role, Role::Over) == Role::Noting {
            self.common.0.borrow_mut().cut(self.answers);
        }
    }
}

impl Drop for StartUpRun {
    fn drop(&mut self) {
        self.stop();
    }
}
