//! The model through the world's traits, with no guest.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use hindsight_kernel::world::{
    Address, CacheOp, Connections, Descriptors, End, FileChanges, FileSystem, Location,
    ModelSettings, Node, User,
};
use hindsight_vmm::Stream;

use super::net::{Family, Name};
use super::*;

const SECOND: Duration = Duration::from_secs(1);

struct Silence;

impl Streams for Silence {
    fn read(&self, _buf: &mut [u8]) -> usize {
        0
    }

    fn write(&self, _stream: Stream, _bytes: &[u8]) {}
}

/// A checker and two nodes, whose root is this crate's directory.
fn world() -> ModelWorld {
    let settings = ModelSettings {
        tapped: Vec::new(),
        replaced: None,
        seed: 1,
        user: User { uid: 0, gid: 0, groups: Vec::new() },
        root: env!("CARGO_MANIFEST_DIR").into(),
        directory: "/".into(),
        hidden: vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src/lib.rs")],
        host_names: ["checker", "a", "b"].map(String::from).to_vec(),
    };
    ModelWorld::new(settings, Rc::new(Silence)).unwrap()
}

fn at(path: &str) -> Location<'_> {
    Location::new(path.as_bytes())
}

fn end(handle: Handle) -> End {
    End { handle, offset: None, is_always_ready: false }
}

impl ModelWorld {
    fn put(&self, path: &str, bytes: &[u8]) -> Handle {
        let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC;
        let file = self.open(self.inherited.caller(), at(path), flags, 0o644).unwrap().handle;
        assert_eq!(self.write(end(file), bytes, 0), Ok(bytes.len()));
        file
    }

    fn take(&self, handle: Handle) -> ErrnoResult<Vec<u8>> {
        let mut buf = vec![0; 1 << 14];
        self.read(end(handle), &mut buf, 0).map(|len| buf[..len].to_vec())
    }

    fn get(&self, path: &str) -> ErrnoResult<Vec<u8>> {
        self.take(self.open(self.inherited.caller(), at(path), libc::O_RDONLY, 0)?.handle)
    }

    fn sync_path(&self, path: &str) {
        let file = self.open(self.inherited.caller(), at(path), libc::O_RDONLY, 0).unwrap().handle;
        self.cache_op(file, CacheOp::Sync).unwrap();
    }

    fn socket_on(&self, node: u8, kind: i32) -> Handle {
        self.enter(Node(node));
        self.socket(self.inherited.caller(), libc::AF_INET, kind, 0).unwrap().handle
    }

    fn with_address<T>(address: &str, call: impl FnOnce(Address) -> T) -> T {
        let bytes = Family::Inet.encode(&Name::Inet(address.parse::<SocketAddr>().unwrap()));
        call(Address { bytes: &bytes, directory: Handle(-1) })
    }

    fn dial(&self, socket: Handle, address: &str) -> ErrnoResult<()> {
        Self::with_address(address, |address| {
            self.connect(self.inherited.caller(), socket, address)
        })
    }

    fn await_event(&self, handle: Handle, events: i16) {
        let mut interest = [Interest::new(handle, events)];
        while interest[0].ready == 0 {
            let could_jump = self.has_alarm();
            self.wait(&mut interest, None);
            assert!(could_jump || interest[0].ready != 0, "it would wait for ever");
        }
    }

    /// The ends of a TCP connection from node 1 to node 2.
    fn connection(&self) -> [Handle; 2] {
        let (listener, client) =
            (self.socket_on(2, libc::SOCK_STREAM), self.socket_on(1, libc::SOCK_STREAM));
        Self::with_address("0.0.0.0:80", |address| {
            self.bind(self.inherited.caller(), listener, address)
        })
        .unwrap();
        self.listen(self.inherited.caller(), listener, 1).unwrap();
        assert_eq!(self.dial(client, "127.0.0.1:80"), Err(Errno::ECONNREFUSED));
        assert_eq!(self.dial(client, "10.0.0.3:80"), Err(Errno::EINPROGRESS));
        self.await_event(client, libc::POLLOUT);
        assert_eq!(self.dial(client, "10.0.0.3:80"), Ok(()));
        [client, self.accept(listener, 0).unwrap().0.handle]
    }
}

/// What `look` sees after node 1 has done `work` and lost power, over many seeds.
fn after_power_loss<T: Ord>(
    work: impl Fn(&ModelWorld),
    look: impl Fn(&ModelWorld) -> T,
) -> BTreeSet<T> {
    let outcome = |seed| {
        let world = world();
        world.track_unsynced_writes();
        world.put("state", b"old");
        world.enter(Node(1));
        work(&world);
        world.cut_power(Node(1), SECOND, &mut fastrand::Rng::with_seed(seed), &|_| false).unwrap();
        look(&world)
    };
    (0..100).map(outcome).collect()
}

#[test]
fn the_hosts_files_are_seen_normalised_and_never_changed() {
    let (world, manifest) = (world(), Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"));
    let original = std::fs::read(&manifest).unwrap();
    assert_eq!(world.get("Cargo.toml").unwrap(), original);
    assert_eq!(
        world.stat(world.inherited.caller(), at("src")).unwrap().modified,
        files::HOST_FILE_TIME
    );
    assert_eq!(world.get("src/lib.rs"), Err(Errno::ENOENT));
    world.put("Cargo.toml", b"new");
    world.rename(world.inherited.caller(), at("Cargo.toml"), at("src/moved"), 0).unwrap();
    world.rename(world.inherited.caller(), at("src"), at("other"), 0).unwrap();
    assert_eq!(world.get("Cargo.toml"), Err(Errno::ENOENT));
    assert_eq!(world.get("other/moved").unwrap(), b"new");
    assert!(world.get("other/files/mod.rs").is_ok());
    assert_eq!(std::fs::read(&manifest).unwrap(), original);
}

#[test]
fn replacing_a_file_is_safe_only_with_both_syncs() {
    let states = |syncs_file: bool, syncs_directory: bool| {
        let replace = |world: &ModelWorld| {
            world.put("new", b"new");
            syncs_file.then(|| world.sync_path("new"));
            world.rename(world.inherited.caller(), at("new"), at("state"), 0).unwrap();
            syncs_directory.then(|| world.sync_path("."));
        };
        let text = |world: &ModelWorld| String::from_utf8(world.get("state").unwrap()).unwrap();
        Vec::from_iter(after_power_loss(replace, text))
    };
    assert_eq!(states(true, true), ["new"]);
    assert_eq!(states(true, false), ["new", "old"]);
    assert_eq!(states(false, true), ["", "\0\0\0", "new"]);
}

#[test]
fn a_write_is_torn_only_between_sectors() {
    let overwrite = |world: &ModelWorld| {
        let file = world.put("state", &[1; 1024]);
        world.sync_path("state");
        world.write(End { offset: Some(0), ..end(file) }, &[2; 1024], 0).unwrap();
    };
    let sectors = |first, second| [[first; 512], [second; 512]].concat();
    let expected = [sectors(1, 1), sectors(1, 2), sectors(2, 1), sectors(2, 2)];
    assert!(after_power_loss(overwrite, |world| world.get("state").unwrap()) == expected.into());
}

#[test]
fn a_loss_of_power_spares_what_other_nodes_wrote() {
    let write_elsewhere = |world: &ModelWorld| {
        world.enter(Node(2));
        world.put("theirs", b"kept");
    };
    let seen = after_power_loss(write_elsewhere, |world| world.get("theirs").ok());
    assert_eq!(seen, [Some(b"kept".to_vec())].into());
}

#[test]
fn a_partition_holds_a_stream_back_until_it_heals() {
    let world = world();
    let [client, server] = world.connection();
    world.partition(0b10, 60 * SECOND);
    world.write(end(client), b"hello", 0).unwrap();
    world.pass_time(59 * SECOND);
    assert_eq!(world.take(server), Err(Errno::EAGAIN));
    world.await_event(server, libc::POLLIN);
    assert_eq!(world.take(server).unwrap(), b"hello");
}

#[test]
fn a_peer_learns_of_a_loss_of_power_only_when_it_is_over() {
    let world = world();
    let [client, server] = world.connection();
    world.cut_power(Node(2), SECOND, &mut fastrand::Rng::with_seed(0), &|_| false).unwrap();
    world.close(server).unwrap();
    world.pass_time(SECOND / 2);
    assert_eq!(world.take(client), Err(Errno::EAGAIN));
    world.await_event(client, libc::POLLIN);
    assert_eq!(world.take(client), Err(Errno::ECONNRESET));
    assert_eq!(world.write(end(client), b"x", 0), Err(Errno::EPIPE));
}

#[test]
fn only_the_nodes_have_addresses() {
    let world = world();
    let socket = world.socket_on(0, libc::SOCK_STREAM);
    assert_eq!(world.dial(socket, "10.0.0.4:80"), Err(Errno::EHOSTUNREACH));
    assert_eq!(world.dial(socket, "192.0.2.1:80"), Err(Errno::ENETUNREACH));
}
