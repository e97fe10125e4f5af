//! Runs a program in the model world, where the seed decides everything.
//!
//! The kernel is the one that records against the host. This module takes the place of its main
//! loop: it moves the virtual clock, chooses the schedule, and stands between a thread and its
//! system calls to inject faults. The only thing from outside that changes a run is its early end.

mod chances;
mod choice;
mod faults;
mod nodes;
mod plan;
mod preemption;
mod priorities;
mod running_time;
mod script;
mod turn;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{ExitStatus, Pid, Recorder};

use self::nodes::Nodes;
pub use self::nodes::{CHECKER_NAME, MOST_NODES, NodeCommand, NodeExit};
use self::plan::Purpose;
pub use self::plan::{Decision, Fault, Plan};
use self::priorities::Priorities;
use self::running_time::RunningTime;
use self::script::Following;
pub use self::script::{Fork, Script};
use self::turn::Progress;
use crate::errno::Errno;
use crate::error::RunError;
use crate::exec::Program;
use crate::kernel::Kernel;
use crate::launch::LaunchError;
use crate::time_limit::LiveThread;
use crate::world::{FileSystem, Location, ModelSettings, ModelWorld, Node, Streams, User, World};

const ENVIRONMENT: [(&str, &str); 4] = [
    ("HOME", "/tmp"),
    ("LANG", "C"),
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("TZ", "UTC0"),
];

/// The kernel waits for some things, such as locks, by trying again and again. If nothing else has
/// happened for this long, it never will.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(60);

/// The running time that nodes get to start in, however soon the user's program ends.
const START_UP: Duration = Duration::from_millis(250);

/// All that decides a run, besides the host's files and the input.
#[derive(Clone)]
pub struct Scenario {
    pub command: Vec<OsString>,
    pub nodes: Vec<NodeCommand>,
    /// Added to the fixed environment.
    pub environment: Vec<(OsString, OsString)>,
    /// Where to look for a program that is not in the run's own `PATH`.
    pub further_path: OsString,
    /// Absolute, and free of symbolic links, as the hidden paths are.
    pub directory: PathBuf,
    pub hidden: Vec<PathBuf>,
    pub user: User,
    pub plan: Plan,
    /// The virtual running time after which it ends as a hang.
    pub hang_after: Option<Duration>,
}

/// Watches a run from outside.
pub trait Supervisor {
    /// A one-line warning.
    fn notice(&mut self, text: &str);
    /// Asked at every stop.
    fn wants_to_stop(&mut self) -> bool;
    /// Sees the threads of a run that has not finished, before they are killed.
    fn inspect(&mut self, ending: Ending, machine: &mut Recorder, threads: &[LiveThread]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The user's program has ended.
    Finished(ExitStatus),
    /// No thread can ever run again.
    Deadlock,
    /// It has had all its running time.
    Hang,
    /// The supervisor wanted it.
    Stopped,
}

/// A fault that has happened.
#[derive(Clone, Debug)]
pub struct Injected {
    pub decision: Decision,
    pub fault: Fault,
    pub node: String,
    pub pid: Pid,
    pub tid: Pid,
    /// How many system calls the log holds before the one at which it happened.
    pub system_call: u64,
    /// Since the run began.
    pub time: Duration,
    pub description: String,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub ending: Ending,
    /// The first node whose command ended badly by itself.
    pub node_exit: Option<NodeExit>,
    pub faults: Vec<Injected>,
    pub preemptions: Vec<Decision>,
    /// Where a run with a script could have gone another way.
    pub forks: Vec<Fork>,
    /// The virtual time that it took.
    pub elapsed: Duration,
}

/// A run whose program has been found, opened and checked.
pub struct Simulation {
    driver: Driver,
    program: Program,
}

struct Driver {
    world: Rc<ModelWorld>,
    plan: Plan,
    nodes: Nodes,
    priorities: Priorities,
    progress: BTreeMap<Pid, Progress>,
    /// How many chances of each fault each node has had.
    chances: BTreeMap<(Node, Fault), u64>,
    /// How many more requests for memory each thread is refused, if it makes no other call first.
    refusals: BTreeMap<Pid, u8>,
    /// How often each thread has called `vassert_choose`.
    choices: BTreeMap<Pid, u64>,
    following: Following,
    running_time: RunningTime,
    hang_after: Option<Duration>,
    system_calls: u64,
    injected: Vec<Injected>,
    preemptions: Vec<Decision>,
}

impl Simulation {
    pub fn prepare(scenario: Scenario, streams: Rc<dyn Streams>) -> Result<Self, LaunchError> {
        let Scenario { command, nodes, plan, directory, hidden, user, .. } = scenario;
        let name = command.first().ok_or(LaunchError::NoCommand)?;
        let names =
            [CHECKER_NAME.to_owned()].into_iter().chain(nodes.iter().map(|it| it.name.clone()));
        let settings = ModelSettings {
            seed: plan.random(Purpose::Entropy, &[]).u64(..),
            user,
            root: "/".into(),
            directory: directory.clone(),
            hidden,
            host_names: names.collect(),
        };
        let world = ModelWorld::new(settings, streams);
        let world = Rc::new(world.map_err(|errno| LaunchError::Directory { directory, errno })?);
        if plan.allows(Fault::PowerLoss) {
            world.track_unsynced_writes();
        }
        let fixed = ENVIRONMENT.map(|(name, value)| (name.into(), value.into()));
        let environment: BTreeMap<OsString, OsString> =
            fixed.into_iter().chain(scenario.environment).collect();
        let path =
            search(&world, name, [&environment[OsStr::new("PATH")], &scenario.further_path])?;
        let nodes = Nodes::new(&world, nodes, environment);
        let words: Vec<_> = command.iter().map(OsString::as_os_str).collect();
        let program = nodes.program(Node::CHECKER, &path, &words)?;
        let driver = Driver {
            world,
            priorities: Priorities::new(&plan),
            plan,
            nodes,
            progress: BTreeMap::new(),
            chances: BTreeMap::new(),
            refusals: BTreeMap::new(),
            choices: BTreeMap::new(),
            following: Following::default(),
            running_time: RunningTime::default(),
            hang_after: scenario.hang_after,
            system_calls: 0,
            injected: Vec::new(),
            preemptions: Vec::new(),
        };
        Ok(Self { driver, program })
    }

    /// Runs until the user's program ends, kills what is left, and finishes the recording.
    pub fn run(
        self,
        recorder: Recorder,
        supervisor: &mut dyn Supervisor,
    ) -> Result<Outcome, RunError> {
        let Self { mut driver, program } = self;
        let mut kernel = Kernel::new(recorder, driver.world.clone());
        kernel.scheduler.policy = Box::new(driver.priorities.clone());
        kernel.stamp_clock();
        kernel.start_process(program, driver.world.inherited().clone())?;
        driver.nodes.adopt_new_processes(&kernel, Node::CHECKER);
        let ending = driver.drive(&mut kernel, supervisor)?;
        if !matches!(ending, Ending::Finished(_)) {
            let threads = kernel.live_threads();
            supervisor.inspect(ending, &mut kernel.machine, &threads);
        }
        nodes::kill(&mut kernel, |_| true)?;
        kernel.machine.finish(kernel.status.expect("the first process has ended"))?;
        let Driver { world, injected: faults, preemptions, following, nodes, .. } = driver;
        Ok(Outcome {
            ending,
            node_exit: nodes.first_exit,
            faults,
            preemptions,
            forks: following.forks,
            elapsed: world.elapsed(),
        })
    }
}

/// The path of a program, as `execvp` finds it.
fn search(
    world: &ModelWorld,
    name: &OsStr,
    lists: [&OsString; 2],
) -> Result<OsString, LaunchError> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let candidates = lists.into_iter().flat_map(std::env::split_paths).map(|it| it.join(name));
    let mut unfit = None;
    for path in candidates.map(PathBuf::into_os_string) {
        let (who, at) = (world.user(), Location::new(path.as_bytes()));
        if world.stat(who, at).is_ok_and(|stat| stat.kind() == crate::file::Kind::Regular) {
            match world.access(who, at, libc::X_OK.cast_unsigned()) {
                Err(Errno::EACCES) => unfit = unfit.or(Some(path)),
                _ => return Ok(path),
            }
        }
    }
    unfit.ok_or_else(|| LaunchError::NotInPath { program: name.into() })
}

impl Driver {
    fn drive(
        &mut self,
        kernel: &mut Kernel,
        supervisor: &mut dyn Supervisor,
    ) -> Result<Ending, RunError> {
        let mut running: Option<(Pid, Node)> = None;
        // When the last sleep ends that was begun before all threads came to wait.
        let mut horizon = None;
        // Whether the nodes have yet to reach their first wait.
        let mut is_starting = self.nodes.count() != 0;
        loop {
            kernel.notices.send(&mut |text| supervisor.notice(text));
            self.nodes.note_exits(kernel);
            let used = self.running_time.get();
            match kernel.status {
                Some(_) if is_starting && used < START_UP => {}
                Some(status) => return Ok(Ending::Finished(status)),
                None if self.hang_after.is_some_and(|it| used > it) => return Ok(Ending::Hang),
                None => {}
            }
            if supervisor.wants_to_stop() {
                return Ok(Ending::Stopped);
            }
            if let Some((tid, node)) = running {
                let processes = kernel.processes.len();
                let is_ready = kernel.make_ready(tid)?;
                horizon = horizon.filter(|_| !is_ready);
                if !is_ready || !self.advance(kernel, tid)? {
                    running = None;
                }
                if kernel.processes.len() > processes {
                    self.running_time.add_process();
                }
                if running.is_none() || kernel.processes.len() != processes {
                    self.nodes.adopt_new_processes(kernel, node);
                }
                continue;
            }
            self.nodes.start_due(kernel)?;
            kernel.notice_hangups();
            self.choose_successor();
            running = self.next_turn(kernel);
            if running.is_none() {
                if is_starting && kernel.scheduler.policy.holds_until().is_none() {
                    is_starting = false;
                    if kernel.status.is_some() {
                        continue;
                    }
                }
                if self.is_deadlocked(kernel, &mut horizon) {
                    return Ok(Ending::Deadlock);
                }
                let before = kernel.now();
                kernel.idle()?;
                self.running_time.add_wait(kernel.now().saturating_sub(before));
            }
        }
    }

    fn next_turn(&self, kernel: &mut Kernel) -> Option<(Pid, Node)> {
        let (tid, _) = kernel.next_turn().or_else(|| {
            kernel.attend(kernel.now());
            kernel.poll(Some(Duration::ZERO));
            kernel.next_turn()
        })?;
        let node = self.nodes.of(kernel.threads.get(&tid)?.pid);
        self.world.enter(node);
        Some((tid, node))
    }

    /// Call when no thread is ready.
    fn is_deadlocked(&self, kernel: &Kernel, horizon: &mut Option<Duration>) -> bool {
        let (now, last) = (kernel.now(), kernel.scheduler.last_deadline());
        let horizon = *horizon.get_or_insert(last.unwrap_or(now));
        let only_retries =
            |last| now > horizon + LONGEST_STANDSTILL && last < now + LONGEST_STANDSTILL;
        !self.world.has_alarm()
            && kernel.timers.next_wall_expiry().is_none()
            && kernel.scheduler.policy.holds_until().is_none()
            && last.is_none_or(only_retries)
    }
}
