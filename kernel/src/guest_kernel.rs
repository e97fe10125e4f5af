//! Running a program inside User-Mode Linux. The first process is then the launcher of `runtime/boot`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use hindsight_vmm::{BOOT_NAME, BOOT_PROGRAM, VmmError, has_section};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::errno::Errno;
use crate::exec::{Invocation, Program, fixed_start};
use crate::file::OpenFile;
use crate::kernel::Kernel;
use crate::launch::{LaunchError, search_path};
use crate::world::{Contents, FileId, FileVersion, Kind, World};

/// Where User-Mode Linux is linked to run.
const START: u64 = 0x6000_0000;

#[derive(Clone)]
pub struct GuestKernel {
    /// Its path, or its name in `PATH`.
    pub file: OsString,
    /// For its command line.
    pub arguments: Vec<OsString>,
}

impl GuestKernel {
    /// Tells the launcher that the files outside are the model's.
    pub(crate) fn simulated(mut self) -> Self {
        self.arguments.insert(0, "hindsight.simulated".into());
        self
    }

    /// The launcher that boots it, and has it carry out the invocation.
    pub(crate) fn launcher(
        &self,
        world: &dyn World,
        directories: &[PathBuf],
        inside: Invocation,
    ) -> Result<Program, LaunchError> {
        let refuse = |cause: String| LaunchError::Kernel { file: self.file.clone(), cause };
        let (path, file) = search_path(world, &self.file, directories).map_err(|errno| {
            refuse(errno.map_or("it was not found in PATH".into(), |it| it.to_string()))
        })?;
        if fixed_start(&file) != Some(START) {
            return Err(refuse("it is not User-Mode Linux, as Debian's linux.uml is".into()));
        }
        let own = self.arguments.iter().map(|it| it.as_bytes().to_vec());
        let arguments = [BOOT_NAME.to_vec(), path].into_iter().chain(own);
        let arguments = arguments.chain([b"--".to_vec(), inside.path]).chain(inside.arguments);
        let invocation =
            Invocation { path: BOOT_NAME.to_vec(), arguments: arguments.collect(), ..inside };
        Program::resolve(launcher_file()?, invocation, &mut |_| Err(Errno::ENOENT))
            .map_err(|cause| refuse(cause.to_string()))
    }
}

fn launcher_file() -> io::Result<Contents> {
    let mut file = File::from(memfd_create("hindsight-boot", MemfdFlags::CLOEXEC)?);
    file.write_all(BOOT_PROGRAM)?;
    let it = file.metadata()?;
    let version = FileVersion {
        id: FileId { device: it.dev(), inode: it.ino() },
        len: it.len(),
        modified: [it.mtime(), it.mtime_nsec()],
        changed: [it.ctime(), it.ctime_nsec()],
    };
    Ok(Contents { file, path: BOOT_NAME.to_vec(), version, mode: libc::S_IFREG | 0o755 })
}

impl Kernel {
    /// A guest kernel only reads its programs. Those that have assertions are stored too, for their records.
    pub fn store_if_asserting(&mut self, file: &OpenFile) -> Result<(), VmmError> {
        if self.has_guest_kernel
            && file.kind() == Kind::Regular
            && let Ok(contents) = self.world.contents(file.handle())
            && has_section(&contents.file, b"vassert_sites")
        {
            self.mapped_files().program_object(&contents)?;
        }
        Ok(())
    }
}
