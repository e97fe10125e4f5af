//! A world in memory, in which a seed decides all that the host's files do not.
//!
//! `files`, `net` and the kinds of open file know nothing of handles or of each other, and share
//! only a [`VirtualClock`]. This module and the three named after the world's traits join them.

mod clock;
mod convert;
mod counters;
mod description;
mod descriptors;
mod devices;
mod epoll;
mod file_system;
mod files;
mod machine;
mod net;
mod network;
mod pipe;
mod queue;
mod regular;
mod system_files;
mod tap;
mod terminal;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::rc::{Rc, Weak};
use std::time::Duration;

use hindsight_kernel::world::{
    Clock, Damage, ErrnoResult, FileId, Handle, Inherited, Interest, Model, ModelSettings, Node,
    SimulatedWorld, World,
};
use hindsight_kernel::{Errno, LaunchError, Scenario, Simulation};
use hindsight_vmm::{LeftFile, Message, Pid};

use self::clock::VirtualClock;
use self::description::Table;
pub use self::devices::Streams;
use self::devices::{Entropy, Input};
use self::files::{Inode, Route, Tree};
use self::net::{Net, Socket};
use self::tap::Tap;

struct ModelWorld {
    clock: Rc<VirtualClock>,
    entropy: Entropy,
    hardening: RefCell<fastrand::Rng>,
    tree: Tree,
    net: Rc<Net>,
    table: Table,
    inherited: Inherited,
    host_names: Vec<String>,
    directory: Vec<u8>,
    streams: Rc<dyn Streams>,
    input: Rc<Input>,
    /// The pipes that stand for standard input, output and error.
    standard: [Rc<Inode>; 3],
    /// The files whose text is made when they are opened.
    generated: BTreeMap<FileId, system_files::Generator>,
    mapped: RefCell<BTreeMap<FileId, Weak<Inode>>>,
    readiness_changed: Cell<bool>,
    tap: Tap,
    /// The time of the files that the model has made itself.
    planted: [i64; 2],
}

/// Builds the scenario's world, with these standard streams, and finds its program there.
pub fn prepare(scenario: Scenario, streams: Rc<dyn Streams>) -> Result<Simulation, LaunchError> {
    Simulation::prepare(scenario, |settings| Ok(Rc::new(ModelWorld::new(settings, streams)?)))
}

impl ModelWorld {
    fn new(settings: ModelSettings, streams: Rc<dyn Streams>) -> ErrnoResult<Self> {
        let (clock, inherited) =
            (Rc::<VirtualClock>::default(), machine::inherited(&settings.user));
        let tree = Tree::new(settings.root, settings.hidden, &clock)?;
        let who = inherited.caller();
        let mut world = Self {
            hardening: RefCell::new(fastrand::Rng::with_seed(0)),
            entropy: Rc::new(RefCell::new(fastrand::Rng::with_seed(settings.seed))),
            standard: [(); 3].map(|()| tree.new_nameless(who, libc::S_IFIFO | 0o666, "pipe:[{}]")),
            tree,
            net: Net::new(&clock, settings.host_names.len()),
            table: Table::default(),
            inherited,
            host_names: settings.host_names,
            directory: settings.directory.as_os_str().as_bytes().to_vec(),
            input: Rc::new(Input::new(&streams, &clock)),
            streams,
            generated: BTreeMap::new(),
            mapped: RefCell::default(),
            readiness_changed: Cell::new(false),
            tap: Tap::new(settings.tapped),
            planted: clock.file_time(),
            clock,
        };
        world.generated = system_files::plant(&world)?;
        world.find_absolute(&world.directory)?.directory()?;
        if let Some((path, bytes)) = settings.replaced {
            let inode = world.find_absolute(path.as_os_str().as_bytes())?;
            let mut data = inode.data()?.borrow_mut();
            data.resize(0).and_then(|()| data.write(0, &bytes))?;
        }
        Ok(world)
    }

    fn find_absolute(&self, path: &[u8]) -> ErrnoResult<Rc<Inode>> {
        let route = Route { start: Rc::clone(&self.tree.root), path, follow: true };
        self.tree.find(self.inherited.caller(), &route)
    }

    fn host_name(&self) -> &str {
        self.host_names.get(usize::from(self.clock.node.get().0)).map_or("", String::as_str)
    }

    fn note_readiness_changed(&self) {
        self.readiness_changed.set(true);
    }

    fn socket_at(&self, handle: Handle) -> ErrnoResult<Rc<Socket>> {
        self.table.object(handle, Errno::ENOTSOCK)
    }
}

impl SimulatedWorld for ModelWorld {
    fn enter(&self, node: Node) {
        self.clock.node.set(node);
    }

    fn reseed(&self, seed: u64) {
        self.entropy.borrow_mut().seed(seed);
    }

    fn pass_time(&self, time: Duration) {
        self.clock.advance(time);
    }

    fn elapsed(&self) -> Duration {
        self.clock.elapsed()
    }

    fn set_alarm(&self, time: Duration) {
        self.clock.set_alarm(time);
    }

    fn has_alarm(&self) -> bool {
        self.clock.next_alarm().is_some()
    }

    fn take_readiness_changed(&self) -> bool {
        self.readiness_changed.take()
    }

    fn take_tapped_lines(&self) -> Vec<Vec<u8>> {
        self.tap.lines.take()
    }

    fn take_messages(&self) -> (u64, Vec<Message>) {
        let messages = self.net.messages.take();
        (messages.earlier, messages.last.into())
    }

    fn leftovers(&self) -> ErrnoResult<(File, Vec<LeftFile>)> {
        self.tree.leftovers(self.planted)
    }

    fn has_been_written(&self, file: Handle) -> bool {
        self.table
            .get(file)
            .is_ok_and(|it| it.inode.data().is_ok_and(|data| data.borrow().has_been_written()))
    }

    fn flip_bit(&self, file: Handle, random: &mut fastrand::Rng) -> ErrnoResult<(FileId, u64, u8)> {
        let inode = Rc::clone(&self.table.get(file)?.inode);
        let (mut data, mut byte) = (inode.data()?.borrow_mut(), [0]);
        let offset = random.u64(..data.len().max(1));
        data.read(offset, &mut byte)?;
        byte[0] ^= 1 << random.u8(..8);
        data.write(offset, &byte)?;
        Ok((inode.id(), offset, byte[0]))
    }

    fn is_on_disk(&self, id: FileId) -> bool {
        id.device == files::DISK
    }

    fn track_unsynced_writes(&self) {
        self.tree.keep_journal();
    }

    fn cut_power(
        &self,
        node: Node,
        time: Duration,
        random: &mut fastrand::Rng,
        is_wanted: &dyn Fn(FileId) -> bool,
    ) -> ErrnoResult<Damage> {
        self.net.power_off(node, time);
        let loss = self.tree.lose_power(node, random)?;
        let wanted = loss.files.iter().filter(|inode| is_wanted(inode.id()));
        let contents = wanted.map(|it| Ok((it.id(), it.data()?.borrow().copy(0, u64::MAX)?)));
        Ok(Damage {
            dropped_writes: loss.dropped,
            torn_writes: loss.torn,
            undone_entries: loss.undone_entries,
            contents: contents.collect::<ErrnoResult<_>>()?,
        })
    }

    fn partition(&self, side: u64, time: Duration) {
        self.net.partition(side, time);
    }

    fn skew_clock(&self, node: Node, nanos: i64) {
        self.clock.skew(node, nanos);
    }

    fn delay(&self, socket: Handle, time: Duration) {
        self.socket_at(socket).into_iter().for_each(|socket| socket.delay.set(time));
    }

    fn is_tcp_connection(&self, socket: Handle) -> bool {
        self.socket_at(socket).is_ok_and(|socket| socket.is_tcp() && socket.peer_name().is_ok())
    }

    fn reset(&self, socket: Handle) {
        self.note_readiness_changed();
        self.socket_at(socket).into_iter().for_each(|socket| socket.abort());
    }
}

impl Model for ModelWorld {}

impl World for ModelWorld {
    fn model(&self) -> ErrnoResult<&dyn Model> {
        Ok(self)
    }

    fn now(&self, clock: Clock) -> Duration {
        self.clock.read(clock)
    }

    fn resolution(&self, _clock: Clock) -> Duration {
        Duration::from_nanos(1)
    }

    fn timestamp(&self) -> u64 {
        u64::try_from(self.clock.now().as_nanos() * machine::GIGAHERTZ % (1 << 64)).unwrap_or(0)
    }

    /// The same for every seed, so that all seeds can share a start-up.
    fn fill_hardening_key(&self, buf: &mut [u8]) {
        self.hardening.borrow_mut().fill(buf);
    }

    fn fill_random(&self, buf: &mut [u8]) {
        self.entropy.borrow_mut().fill(buf);
    }

    fn uname(&self) -> [u8; 390] {
        machine::uname(self.host_name())
    }

    fn sysinfo(&self) -> [u8; 112] {
        machine::sysinfo(self.clock.now())
    }

    fn inherited(&self) -> &Inherited {
        &self.inherited
    }

    fn has_signal(&self) -> bool {
        false
    }

    fn take_signal(&self) -> Option<[u8; 128]> {
        None
    }

    fn was_sent_to_group(&self, _signal: u8) -> bool {
        false
    }

    fn is_recorders_own(&self, _id: Pid) -> bool {
        false
    }

    fn suspend(&self, _signal: u8) {}

    fn mute_terminal_signals(&self, _input: bool, _output: bool) {}

    /// Time jumps instead. It returns at any alarm too, and at once if nothing can ever happen.
    fn wait(&self, interests: &mut [Interest], timeout: Option<Duration>) {
        let mut look = || {
            for interest in &mut *interests {
                let wanted = interest.events | libc::POLLERR | libc::POLLHUP;
                let file = self.table.get(interest.handle);
                interest.ready = file.map_or(libc::POLLNVAL, |it| it.readiness().events & wanted);
            }
            interests.iter().any(|interest| interest.ready != 0)
        };
        let alarm = self.clock.next_alarm().map(|alarm| alarm - self.clock.now());
        if !look()
            && let Some(time) = timeout.into_iter().chain(alarm).min()
            && !time.is_zero()
        {
            self.clock.advance(time);
            look();
        }
    }
}
