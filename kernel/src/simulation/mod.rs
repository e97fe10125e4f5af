//! Runs a program in the model world, where the seed decides everything.
//!
//! The kernel is the one that records against the host. This module drives its main
//! loop: it moves the virtual clock, chooses the schedule, and stands between a thread and its
//! system calls to inject faults. The only thing from outside that changes a run is its early end.

mod boot;
mod chances;
mod choice;
mod driver;
mod facts;
mod faults;
mod nodes;
mod plan;
mod preemption;
mod priorities;
mod run_limit;
mod running_time;
mod script;
mod sdk;
mod timetable;
mod turn;
mod update;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{Aim, ExitStatus, Pid, Recorder};

pub use self::choice::Choice;
use self::driver::VirtualTime;
use self::nodes::Nodes;
pub use self::nodes::{CHECKER_NAME, Expendable, MOST_NODES, NodeCommand, NodeExit};
pub use self::plan::{
    ChoiceName, Decision, Fault, FaultLimits, FaultsFrom, Plan, Purpose, Script, log_uniform,
};
use self::priorities::Priorities;
use self::running_time::RunningTime;
pub use self::script::Fork;
use self::script::ScriptCursor;
pub use self::sdk::SdkOutput;
use self::timetable::Timetable;
use self::turn::{Progress, Scheduling};
use crate::error::RunError;
use crate::exec::Program;
use crate::guest_kernel::GuestKernel;
use crate::kernel::Kernel;
use crate::launch::{LaunchError, find_program};
use crate::time_limit::LiveThread;
use crate::world::{ErrnoResult, ModelSettings, Node, SimulatedWorld, User};

const ENVIRONMENT: [(&str, &str); 4] = [
    ("HOME", "/tmp"),
    ("LANG", "C"),
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("TZ", "UTC0"),
];

/// All that decides a run, besides the host's files and the input.
#[derive(Clone)]
pub struct Scenario {
    pub command: Vec<OsString>,
    /// What the command runs inside.
    pub kernel: Option<GuestKernel>,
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
    /// The signals of which a process may die, unless it is the checker's and there are other nodes.
    pub allowed_signals: BTreeSet<u8>,
    /// The file that has the plan's input, if that has one and it is not only the standard input.
    pub varied_file: Option<PathBuf>,
}

/// Watches a run from outside.
pub trait Supervisor {
    /// A one-line warning.
    fn notice(&mut self, text: &str);
    /// Asked at every stop.
    fn wants_to_stop(&mut self) -> bool;
    /// Sees the threads of a run that has not finished, before they are killed.
    fn inspect(&mut self, ending: Ending, machine: &mut Recorder, threads: &[LiveThread]);
    /// Whether the recording is to keep the nodes' messages and the files that guests have written.
    fn wants_details(&self, ending: Ending) -> bool;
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

#[derive(Clone, Debug)]
pub struct Outcome {
    pub ending: Ending,
    /// The first node whose command ended badly by itself.
    pub node_exit: Option<NodeExit>,
    pub faults: Vec<Decision>,
    pub preemptions: Vec<Decision>,
    /// Where a run with a script could have gone another way.
    pub forks: Vec<Fork>,
    /// The virtual time that it took.
    pub elapsed: Duration,
    pub running_time: Duration,
    pub system_calls: u64,
    /// How many of the recording's events are a guest kernel's boot.
    pub boot_events: u64,
    /// Whether it may have come to an assertion.
    pub has_met_sites: bool,
    /// The plan's aims that were reached.
    pub aims: Vec<Aim>,
    pub choices: Vec<Choice>,
    /// Whether it ever had two threads.
    pub had_rivals: bool,
    /// The processes that may die of an allowed signal.
    pub expendable: Expendable,
    pub sdk: SdkOutput,
}

/// A run whose program has been found, opened and checked.
pub struct Simulation {
    simulator: Simulator,
    program: Program,
}

struct Simulator {
    world: Rc<dyn SimulatedWorld>,
    plan: Plan,
    /// The run's own, while a guest kernel boots by another.
    after_boot: Option<Plan>,
    boot_events: u64,
    nodes: Nodes,
    priorities: Priorities,
    progress: BTreeMap<Pid, Progress>,
    /// How many chances of each fault each node has had.
    chances: BTreeMap<(Node, Fault), u64>,
    /// How many more requests for memory each thread is refused, if it makes no other call first.
    refusals: BTreeMap<Pid, u8>,
    /// How often each thread has called `vassert_choose`.
    choices: BTreeMap<Pid, u64>,
    script_cursor: ScriptCursor,
    running_time: RunningTime,
    hang_after: Option<Duration>,
    system_calls: u64,
    injected: Vec<Decision>,
    preemptions: Vec<Decision>,
    timetable: Option<Timetable>,
    scheduling: Scheduling,
    /// `None` until there is a second thread.
    reached: Option<Vec<Aim>>,
    chosen: Vec<Choice>,
    /// Until when each node is paused.
    pauses: BTreeMap<Node, Duration>,
    sdk: SdkOutput,
}

impl Simulation {
    /// `build` makes the world that the scenario describes.
    pub fn prepare(
        scenario: Scenario,
        build: impl FnOnce(ModelSettings) -> ErrnoResult<Rc<dyn SimulatedWorld>>,
    ) -> Result<Self, LaunchError> {
        let Scenario { command, nodes, plan, directory, hidden, user, .. } = scenario;
        let name = command.first().ok_or(LaunchError::NoCommand)?;
        let names =
            [CHECKER_NAME.to_owned()].into_iter().chain(nodes.iter().map(|it| it.name.clone()));
        let fixed = ENVIRONMENT
            .into_iter()
            .chain(sdk::ENVIRONMENT)
            .map(|(name, value)| (name.into(), value.into()));
        let mut environment: BTreeMap<OsString, OsString> =
            fixed.chain(scenario.environment).collect();
        let kernel = scenario.kernel.map(GuestKernel::simulated);
        if kernel.is_some() {
            // No other file comes out of it.
            environment.extend(sdk::ENVIRONMENT.map(|(name, value)| (name.into(), value.into())));
        }
        let replaced = scenario.varied_file.zip(plan.input.clone());
        let (plan, after_boot) = match kernel {
            Some(_) => (boot::plan(), Some(plan)),
            None => (plan, None),
        };
        let settings = ModelSettings {
            tapped: sdk::files(&environment, &directory),
            replaced,
            seed: plan.entropy(),
            user,
            root: "/".into(),
            directory: directory.clone(),
            hidden,
            host_names: names.collect(),
        };
        let world = build(settings).map_err(|errno| LaunchError::Directory { directory, errno })?;
        if plan.allows(Fault::PowerLoss) {
            world.track_unsynced_writes();
        }
        let lists = [environment[OsStr::new("PATH")].clone(), scenario.further_path];
        let nodes = Nodes::new(&world, nodes, environment, scenario.allowed_signals);
        let directories = Vec::from_iter(lists.iter().flat_map(std::env::split_paths));
        let (environment, kernel) = (nodes.environment(Node::CHECKER), kernel.as_ref());
        let program = find_program(&*world, name, &directories, &command, environment, kernel)?;
        let simulator = Simulator {
            world,
            priorities: Priorities::new(&plan),
            timetable: Timetable::draw(&plan, nodes.count()),
            scheduling: Scheduling::draw(&plan),
            reached: None,
            chosen: Vec::new(),
            pauses: BTreeMap::new(),
            sdk: SdkOutput::default(),
            plan,
            after_boot,
            boot_events: 0,
            nodes,
            progress: BTreeMap::new(),
            chances: BTreeMap::new(),
            refusals: BTreeMap::new(),
            choices: BTreeMap::new(),
            script_cursor: ScriptCursor::default(),
            running_time: RunningTime::default(),
            hang_after: scenario.hang_after,
            system_calls: 0,
            injected: Vec::new(),
            preemptions: Vec::new(),
        };
        Ok(Self { simulator, program })
    }

    /// Runs until the user's program ends, kills what is left, and finishes the recording.
    pub fn run(
        self,
        recorder: Recorder,
        supervisor: &mut dyn Supervisor,
    ) -> Result<Outcome, RunError> {
        let Self { mut simulator, program } = self;
        let mut kernel = Kernel::new(recorder, simulator.world.clone());
        kernel.scheduler.set_policy(simulator.priorities.clone());
        kernel.start_first_process(program)?;
        simulator.note_start(&mut kernel.machine)?;
        simulator.nodes.adopt_new_processes(&kernel, Node::CHECKER);
        let ending = kernel.run(&mut VirtualTime::new(&mut simulator, supervisor))?;
        simulator.nodes.note_exits(&mut kernel)?;
        if !matches!(ending, Ending::Finished(_)) {
            let threads = kernel.live_threads();
            supervisor.inspect(ending, &mut kernel.machine, &threads);
        }
        nodes::kill(&mut kernel, |_| true)?;
        simulator.note_end(&mut kernel.machine, supervisor.wants_details(ending))?;
        let has_met_sites = kernel.machine.has_skipped_sites();
        kernel
            .machine
            .finish(kernel.processes.first_status().expect("the first process has ended"))?;
        simulator.read_sdk_output();
        if simulator.are_faults_waiting() {
            supervisor.notice(
                "no fault could come, as no SDK has said setup_complete; --faults-from 0 does not wait for that",
            );
        }
        Ok(Outcome {
            ending,
            faults: simulator.injected,
            preemptions: simulator.preemptions,
            forks: simulator.script_cursor.forks,
            elapsed: simulator.world.elapsed(),
            running_time: simulator.running_time.get(),
            system_calls: simulator.system_calls,
            boot_events: simulator.boot_events,
            has_met_sites,
            had_rivals: simulator.reached.is_some(),
            aims: simulator.reached.unwrap_or_default(),
            choices: simulator.chosen,
            expendable: simulator.nodes.expendable,
            node_exit: simulator.nodes.first_exit,
            sdk: simulator.sdk,
        })
    }
}
