//! The nodes of a simulation: which processes are whose, and starting them again.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{ExitStatus, Fact, Pid, RawSyscall};

use crate::error::RunError;
use crate::kernel::Kernel;
use crate::launch::find_program;
use crate::signal::Signal;
use crate::syscall::class::Class;
use crate::syscall::class_of;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::world::{Node, SimulatedWorld};

/// The host name of the node that runs the user's program.
pub const CHECKER_NAME: &str = "checker";
pub const MOST_NODES: usize = Node::MOST;
const SHELL: &str = "/bin/sh";
/// A shell's status for a command that it cannot find.
const NOT_STARTED: u8 = 127;
/// How long a node that has died of an allowed signal stays down.
const RESTART_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct NodeCommand {
    /// A host name that no other node has.
    pub name: String,
    /// For the shell.
    pub command: OsString,
}

/// A node's command that has ended with an error, or could not be started.
#[derive(Clone, Debug)]
pub struct NodeExit {
    pub node: String,
    /// `None` if there was no shell to start.
    pub pid: Option<Pid>,
    pub status: ExitStatus,
}

/// Who may die of which signals.
#[derive(Clone, Debug)]
pub struct Expendable {
    signals: BTreeSet<u8>,
    /// Those of the nodes. `None` if there is only the checker, whose processes then all may.
    processes: Option<BTreeSet<Pid>>,
}

impl Expendable {
    pub fn may_die(&self, pid: Option<Pid>, signal: u8) -> bool {
        self.signals.contains(&signal)
            && self.processes.as_ref().is_none_or(|all| pid.is_some_and(|it| all.contains(&it)))
    }
}

pub struct Nodes {
    pub expendable: Expendable,
    world: Rc<dyn SimulatedWorld>,
    commands: Vec<NodeCommand>,
    environment: BTreeMap<OsString, OsString>,
    /// The node of each process that has been seen.
    members: BTreeMap<Pid, Node>,
    /// The shells that were started for the commands.
    launchers: BTreeMap<Pid, Node>,
    /// The signals that processes of other nodes have sent to each node's.
    signals_sent: BTreeSet<(Node, u64)>,
    pub first_exit: Option<NodeExit>,
    starts: BTreeSet<(Duration, Node)>,
}

impl Nodes {
    pub fn new(
        world: &Rc<dyn SimulatedWorld>,
        commands: Vec<NodeCommand>,
        environment: BTreeMap<OsString, OsString>,
        signals: BTreeSet<u8>,
    ) -> Self {
        let expendable =
            Expendable { signals, processes: (!commands.is_empty()).then(BTreeSet::new) };
        let starts =
            (1..u8::MAX).zip(&commands).map(|(number, _)| (Duration::ZERO, Node(number))).collect();
        let (world, (members, launchers, signals_sent, first_exit)) =
            (Rc::clone(world), Default::default());
        Self {
            expendable,
            world,
            commands,
            environment,
            members,
            launchers,
            signals_sent,
            first_exit,
            starts,
        }
    }

    /// Without the checker.
    pub fn count(&self) -> usize {
        self.commands.len()
    }

    fn command(&self, node: Node) -> Option<&NodeCommand> {
        self.commands.get(usize::from(node.0).checked_sub(1)?)
    }

    pub fn name(&self, node: Node) -> &str {
        self.command(node).map_or(CHECKER_NAME, |command| &command.name)
    }

    pub fn names(&self) -> Vec<String> {
        [CHECKER_NAME]
            .into_iter()
            .chain(self.commands.iter().map(|it| &it.name[..]))
            .map(str::to_owned)
            .collect()
    }

    pub fn of(&self, pid: Pid) -> Node {
        self.members.get(&pid).copied().unwrap_or(Node::CHECKER)
    }

    /// Gives `node` the processes that have been made since this was last called.
    pub fn adopt_new_processes(&mut self, kernel: &Kernel, node: Node) {
        if self.count() != 0 {
            self.members.retain(|pid, _| kernel.processes.contains(*pid));
            let new =
                Vec::from_iter(kernel.processes.pids().filter(|it| !self.members.contains_key(it)));
            new.into_iter().for_each(|pid| self.add_member(pid, node));
        }
    }

    fn add_member(&mut self, pid: Pid, node: Node) {
        self.members.insert(pid, node);
        if let (Expendable { signals, processes: Some(all) }, false) =
            (&mut self.expendable, node == Node::CHECKER)
        {
            all.extend((!signals.is_empty()).then_some(pid));
        }
    }

    /// Whether the task is the shell that only starts a node's command.
    pub fn is_launcher(&self, task: &Task) -> bool {
        self.launchers.contains_key(&task.pid) && !task.process().family.has_execed
    }

    /// Some nodes but not all, one bit each.
    pub fn choose_side(&self, random: &mut fastrand::Rng) -> u64 {
        random.u64(1..(1 << self.count()) - 1) << 1
    }

    pub fn names_in(&self, side: u64) -> String {
        let members = (1..).zip(&self.commands).filter(|(number, _)| side >> number & 1 != 0);
        members.map(|(_, command)| &command.name[..]).collect::<Vec<_>>().join(", ")
    }

    /// The variables that the node's first process gets.
    pub fn environment(&self, node: Node) -> BTreeMap<OsString, OsString> {
        let mut environment = self.environment.clone();
        environment.entry("HINDSIGHT_NODE".into()).or_insert(self.name(node).into());
        environment
    }

    /// Starts the nodes whose time has come.
    pub fn start_due(&mut self, kernel: &mut Kernel) -> Result<(), RunError> {
        while let Some(&(due, node)) = self.starts.first()
            && due <= kernel.now()
        {
            self.starts.pop_first();
            let Some(NodeCommand { command, .. }) = self.command(node) else { continue };
            self.world.enter(node);
            let arguments = ["sh".into(), "-c".into(), command.clone()];
            let found = find_program(
                &*self.world,
                SHELL.as_ref(),
                &[],
                &arguments,
                self.environment(node),
                None,
            );
            let program = match found {
                Ok(program) => program,
                Err(error) => {
                    kernel
                        .notices
                        .once(format!("node {} does not start: {error}", self.name(node)));
                    self.note_exit(node, None, ExitStatus::Exited(NOT_STARTED));
                    continue;
                }
            };
            let (pid, mut identity) =
                (kernel.processes.allocate_id(), kernel.world.inherited().clone());
            (identity.pid, identity.group, identity.session) = (pid, pid, pid);
            kernel.start_process(program, identity)?;
            kernel.machine.note_fact(Fact::Boot { pid, node: node.0 })?;
            self.add_member(pid, node);
            self.launchers.insert(pid, node);
            kernel.processes.watch_ending(pid);
        }
        Ok(())
    }

    /// Sees each system call before it is made.
    pub fn note_call(&mut self, task: &Task, RawSyscall { number, args }: RawSyscall) {
        let process_of = |id: u64| Pid(i32::decode(id));
        let (target, signal) = match class_of(number) {
            Class::SignalsPid { signal } => (process_of(args[0]), args[signal]),
            Class::SignalsPidfd => match task.process_of_descriptor(i32::decode(args[0])) {
                Ok(pid) => (pid, args[1]),
                Err(_) => return,
            },
            _ => return,
        };
        let is_hit = |pid: &Pid| {
            let group = task.kernel.processes.get(*pid).map(|process| Pid(-process.group.0));
            *pid == target || target == Pid(-1) || group == Some(target)
        };
        let (sender, hit) = (self.of(task.pid), self.members.iter().filter(|(pid, _)| is_hit(pid)));
        let others = hit.map(|(_, &node)| node).filter(|&node| node != sender);
        self.signals_sent.extend(others.map(|node| (node, signal & u64::from(u32::MAX))));
    }

    /// Takes in the commands that have ended since this was last called.
    pub fn note_exits(&mut self, kernel: &mut Kernel) -> Result<(), RunError> {
        for (pid, status) in Vec::from_iter(kernel.processes.take_endings()) {
            let Some(node) = self.launchers.remove(&pid) else { continue };
            match signal_of(status).is_some_and(|it| self.expendable.signals.contains(&it)) {
                true => self.bring_down(kernel, node, RESTART_DELAY)?,
                false => self.note_exit(node, Some(pid), status),
            }
        }
        Ok(())
    }

    /// A node that another has stopped with a signal is not at fault.
    fn note_exit(&mut self, node: Node, pid: Option<Pid>, status: ExitStatus) {
        let signal = signal_of(status);
        let was_stopped = signal.is_some_and(|it| self.signals_sent.contains(&(node, it.into())));
        if self.first_exit.is_none() && !was_stopped && status != ExitStatus::Exited(0) {
            self.first_exit = Some(NodeExit { node: self.name(node).to_owned(), pid, status });
        }
    }

    /// Kills all the node's processes at once, and starts it again after `time`.
    pub fn bring_down(
        &mut self,
        kernel: &mut Kernel,
        node: Node,
        time: Duration,
    ) -> Result<(), RunError> {
        let due = kernel.now() + time;
        self.starts.insert((due, node));
        self.world.set_alarm(due);
        self.launchers.retain(|_, launched| *launched != node);
        self.signals_sent.retain(|&(target, _)| target != node);
        kill(kernel, |pid| self.of(pid) == node)
    }
}

/// The signal that has ended a command, however its shell puts that.
fn signal_of(status: ExitStatus) -> Option<u8> {
    match status {
        ExitStatus::Exited(code) => code.checked_sub(128).filter(|&signal| signal != 0),
        ExitStatus::Killed(signal) => Some(signal),
    }
}

pub fn kill(kernel: &mut Kernel, is_doomed: impl Fn(Pid) -> bool) -> Result<(), RunError> {
    let doomed: Vec<_> = kernel.processes.pids().filter(|&pid| is_doomed(pid)).collect();
    let status = ExitStatus::Killed(Signal::SIGKILL.number());
    doomed.into_iter().try_for_each(|pid| kernel.end_process(pid, status))
}
