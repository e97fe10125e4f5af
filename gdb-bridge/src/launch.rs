//! The two ways to meet a debugger: starting gdb, and waiting for one to connect.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::thread::JoinHandle;

use hindsight_symbols::Search;
use hindsight_timeline::Timeline;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use crate::debug_links::DebugLinks;
use crate::debuggee::Debuggee;
use crate::files::Files;
use crate::inferior::Inferior;
use crate::keyboard::IgnoredKeys;
use crate::settings::{gdb_settings, lldb_settings};
use crate::wire::Wire;
use crate::{BridgeError, GDB_COMMANDS, Guide, session};

const SETTINGS: [&str; 2] = [
    // `run` must not start the recorded program for real.
    "set auto-connect-native-target off",
    "set print symbol-loading off",
];

/// How often to look whether gdb has given up before connecting.
const CHILD_CHECK_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Starts gdb attached to the process that paused last, and serves it until it ends.
pub fn run_gdb(
    timeline: &mut Timeline,
    search: &Search,
    guide: &mut dyn Guide,
    (program, gdb_arguments): (&Path, &[OsString]),
) -> Result<ExitStatus, BridgeError> {
    if gdb_lacks_xml(program) {
        return Err(BridgeError::GdbWithoutXml);
    }
    let links = Links::new()?;
    let socket = links.0.path().join("socket");
    let listener = UnixListener::bind(&socket).map_err(BridgeError::Connection)?;
    let inferior = Inferior::new(timeline, links.files(search))?;

    let spawned = gdb_command(program, &links, search, &socket).args(gdb_arguments).spawn();
    let mut gdb = spawned.map_err(|error| match error.kind() {
        ErrorKind::NotFound => BridgeError::GdbMissing(program.into()),
        _ => BridgeError::Gdb(error),
    })?;
    let _keys = IgnoredKeys::new();
    let served = match accept_from(&mut gdb, listener) {
        Ok(Some(stream)) => session::serve(inferior, Wire::new(stream.into()), guide),
        Ok(None) => Ok(()),
        Err(error) => Err(BridgeError::Connection(error)),
    };
    // gdb has the terminal until it ends, whatever became of the session.
    let status = gdb.wait().map_err(BridgeError::Gdb);
    served.and(status)
}

/// Whether that gdb says that it was built without its XML parser.
pub fn gdb_lacks_xml(program: &Path) -> bool {
    let output = Command::new(program).arg("--configuration").output();
    output.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("--without-expat"))
}

/// A port for one debugger. If that connects before the replay is ready, it is kept waiting.
pub struct Listener {
    address: SocketAddr,
    debugger: JoinHandle<io::Result<Wire>>,
}

impl Listener {
    pub fn new(socket: TcpListener) -> io::Result<Self> {
        let mut address = socket.local_addr()?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let accept = || Ok(Wire::new(accept_debugger(socket)?.into()));
        Ok(Self { address, debugger: std::thread::Builder::new().spawn(accept)? })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves the debugger until it leaves. `announce` gets the words of two commands that connect,
    /// gdb's and lldb's.
    pub fn serve(
        self,
        timeline: &mut Timeline,
        search: &Search,
        guide: &mut dyn Guide,
        announce: &mut dyn FnMut([Vec<String>; 2]),
    ) -> Result<(), BridgeError> {
        let (links, address) = (Links::new()?, self.address);
        let inferior = Inferior::new(timeline, links.files(search))?;
        let mut gdb = vec!["gdb".to_owned()];
        for setting in links.gdb_settings(search) {
            gdb.extend(["-iex".to_owned(), setting]);
        }
        gdb.extend(["-ex".to_owned(), format!("target remote {address}")]);
        let mut lldb = vec!["lldb".to_owned()];
        for command in lldb_settings(search, &links.debug_files()) {
            lldb.extend(["-O".to_owned(), command]);
        }
        lldb.extend(["-o".to_owned(), format!("gdb-remote {address}")]);
        announce([gdb, lldb]);

        let wire = self.debugger.join().expect("accepting does not panic");
        session::serve(inferior, wire.map_err(BridgeError::Connection)?, guide)
    }
}

/// The program of a process, for a front end that wants a file before it connects.
pub struct ProgramFile {
    /// The recording's copy.
    pub stored: PathBuf,
    /// The path under which gdb can fetch it, if its debug information is in another file.
    pub split: Option<String>,
}

/// The program of the process that paused last.
pub fn program_file(timeline: &mut Timeline, search: &Search) -> Result<ProgramFile, BridgeError> {
    let links = Links::new()?;
    let inferior = Inferior::new(timeline, links.files(search))?;
    let object = inferior.timeline.executable(inferior.space).ok_or(BridgeError::NoProgram)?.object;
    let stored = object.stored.ok_or(BridgeError::NoProgram)?;
    let split = search.debug_files(&stored, &object.name).separate.map(|_| inferior.program);
    Ok(ProgramFile { stored, split })
}

/// A temporary directory of links, for a debugger on this machine.
struct Links(TempDir);

impl Links {
    fn new() -> Result<Self, BridgeError> {
        let links = Self(private_directory().map_err(BridgeError::TemporaryDirectory)?);
        for directory in [links.sysroot(), links.debug_files()] {
            fs::create_dir(directory).map_err(BridgeError::TemporaryDirectory)?;
        }
        fs::write(links.commands(), GDB_COMMANDS).map_err(BridgeError::TemporaryDirectory)?;
        Ok(links)
    }

    fn sysroot(&self) -> PathBuf {
        self.0.path().join("root")
    }

    fn debug_files(&self) -> PathBuf {
        self.0.path().join("debug")
    }

    fn commands(&self) -> PathBuf {
        self.0.path().join("commands.gdb")
    }

    fn gdb_settings(&self, search: &Search) -> Vec<String> {
        gdb_settings(search, Some(&self.debug_files()), &self.commands())
    }

    fn files(&self, search: &Search) -> Files {
        Files::new(self.sysroot(), DebugLinks::new(self.debug_files(), search))
    }
}

/// Its path goes into gdb commands and a socket address, so it must be plain and short.
fn private_directory() -> io::Result<TempDir> {
    let is_plain = |path: &PathBuf| {
        let bytes = path.as_os_str().as_encoded_bytes();
        let plain = bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(byte));
        plain && path.is_absolute() && bytes.len() <= 72
    };
    let parent = Some(std::env::temp_dir()).filter(is_plain).unwrap_or_else(|| "/tmp".into());
    tempfile::Builder::new()
        .prefix("hindsight-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
}

fn gdb_command(program: &Path, links: &Links, search: &Search, socket: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("-quiet");
    let settings = links.gdb_settings(search);
    for setting in settings.iter().map(String::as_str).chain(SETTINGS) {
        command.args(["-iex", setting]);
    }
    command.args(["-ex", &format!("set sysroot {}", links.sysroot().display())]);
    command.args(["-ex", &format!("target remote {}", socket.display())]);
    command
}

/// None if gdb ends without connecting.
fn accept_from(gdb: &mut Child, listener: UnixListener) -> io::Result<Option<UnixStream>> {
    while gdb.try_wait()?.is_none() {
        match poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&CHILD_CHECK_PERIOD)) {
            Ok(0) | Err(rustix::io::Errno::INTR) => {}
            Ok(_) => return Ok(Some(listener.accept()?.0)),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(None)
}

/// Passes over connections that close without a word, as those that wait for a port do.
fn accept_debugger(listener: TcpListener) -> io::Result<TcpStream> {
    loop {
        let (stream, _) = listener.accept()?;
        if stream.peek(&mut [0]).is_ok_and(|len| len > 0) {
            stream.set_nodelay(true)?;
            return Ok(stream);
        }
    }
}
