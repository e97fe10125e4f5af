//! Which descriptors and files the fast path may deal with.

use core::sync::atomic::Ordering::SeqCst;

use hindsight_abi::board::file_hash;
use hindsight_abi::call::{int, is_error};
use hindsight_abi::fast_path::{FileClass, FileKind, MODELLED_WORDS, STATUS_MASK, description};
use hindsight_abi::layout::{BOARD, FILE_CLASSES, MAPPED_STATUS};

use super::memory::read;
use super::{Slow, calls, given};
use crate::linux::{self, syscall};
use crate::shared::{settings, view};

/// Requires that the kernel need not see a call on this descriptor. Linux refuses a negative one.
#[inline]
pub fn require_plain(argument: u64) -> Result<(), Slow> {
    let Ok(descriptor) = u32::try_from(int(argument)) else { return Ok(()) };
    let bit = (descriptor as usize).min(64 * MODELLED_WORDS - 1);
    let is_modelled = given().modelled[bit / 64].get() >> (bit % 64) & 1 != 0;
    if is_modelled || is_too_high(descriptor.into()) { Err(Slow) } else { Ok(()) }
}

pub fn is_too_high(descriptor: u64) -> bool {
    descriptor >= given().descriptor_limit.get().into()
}

/// What the fast path asks of a `struct stat`.
#[derive(Clone, Copy)]
pub struct Status {
    device: u64,
    inode: u64,
    pub kind: FileKind,
    is_character_device: bool,
}

impl Status {
    pub fn from_stat(at: u64) -> Self {
        Self::new(read(at), read(at + 8), read(at + 24), read(at + 40))
    }

    pub fn from_statx(at: u64) -> Self {
        let [major, minor] = [136, 140].map(|offset| u64::from(read::<u32>(at + offset)));
        let device = (major & 0xfff) << 8 | minor & 0xff | (minor & !0xff) << 12;
        Self::new(device, read(at + 32), read::<u16>(at + 28).into(), 0)
    }

    fn new(device: u64, inode: u64, mode: u32, special_device: u64) -> Self {
        let kind = FileKind::of(mode, special_device);
        Self { device, inode, kind, is_character_device: mode >> 12 & 15 == 2 }
    }

    /// Makes a call that fills a `struct stat`, whose address `call` is given.
    fn ask(call: impl FnOnce(u64) -> u64) -> Option<Self> {
        let mut stat = core::mem::MaybeUninit::<[u64; 18]>::uninit();
        let at = stat.as_mut_ptr().expose_provenance() as u64;
        (!is_error(call(at))).then(|| Self::from_stat(at))
    }

    pub fn of_descriptor(descriptor: u64) -> Option<Self> {
        // SAFETY: it writes one `struct stat`.
        Self::ask(|at| unsafe { syscall(linux::SYS_FSTAT, [descriptor, at]) })
    }

    pub fn of_path(directory: u64, path: u64) -> Option<Self> {
        // SAFETY: it writes one `struct stat`.
        Self::ask(|at| unsafe { syscall(linux::SYS_NEWFSTATAT, [directory, path, at]) })
    }

    /// Whether the path that led here may have led through what the kernel makes up, or to an output.
    pub fn is_followed(&self) -> bool {
        let board = view(BOARD);
        let is_this = |[device, inode]: &[hindsight_abi::Word; 2]| {
            (device.get(), inode.get()) == (self.device, self.inode)
        };
        self.device == board.proc_device.get() || board.followed.iter().any(is_this)
    }

    pub fn may_be_terminal(&self) -> bool {
        self.is_character_device && self.kind == FileKind::Other
    }

    pub fn class(&self) -> Class {
        Class(self.kind as u32 | u32::from(file_hash(self.device, self.inode)) << 16)
    }
}

/// As [`FileClass::kind_and_hash`].
#[derive(Clone, Copy)]
pub struct Class(u32);

impl Class {
    #[inline]
    pub fn kind(self) -> FileKind {
        FileKind::from_class(self.0)
    }

    #[inline]
    pub fn may_be_mapped(self) -> bool {
        self.kind() == FileKind::Stored
            && view(BOARD).mapped[(self.0 >> 16) as usize].load(SeqCst) != 0
    }

    /// The call is going to change the file. Whoever maps that from now on waits for the call.
    #[inline]
    pub fn require_unmapped(self) -> Result<(), Slow> {
        if self.kind() == FileKind::Stored {
            calls().changing.store((self.0 >> 16) + 1, SeqCst);
        }
        if self.may_be_mapped() { Err(Slow) } else { Ok(()) }
    }
}

fn entry(descriptor: u64) -> &'static FileClass {
    FileClass::entry(view(FILE_CLASSES), int(descriptor).cast_unsigned())
}

/// A descriptor that is not open goes to the slow path.
#[inline]
pub fn class_of(argument: u64) -> Result<Class, Slow> {
    if let Some(known) = entry(argument).get(given().epoch.get(), int(argument).cast_unsigned()) {
        return Ok(Class(known));
    }
    let class = Status::of_descriptor(argument).ok_or(Slow)?.class();
    remember(argument, class);
    Ok(class)
}

pub fn remember(descriptor: u64, class: Class) {
    let known = entry(descriptor);
    known.epoch.set(given().epoch.get());
    known.descriptor.set(int(descriptor).cast_unsigned());
    known.kind_and_hash.set(class.0);
}

/// The number has been given to another file.
pub fn forget(descriptor: u64) {
    entry(descriptor).epoch.set(0);
}

/// A call of `mmap` is on its way to the kernel, which need not borrow the descriptor if it knows the file by its status.
pub fn describe_mapped([_, _, _, flags, descriptor, _]: [u64; 6]) {
    let Ok(number) = u32::try_from(int(descriptor)) else { return };
    if flags & (linux::MAP_TYPE | linux::MAP_ANONYMOUS) != linux::MAP_PRIVATE
        || require_plain(descriptor).is_err()
    {
        return;
    }
    let no_path = 0_u8;
    let path = (&raw const no_path).expose_provenance() as u64;
    let request =
        [descriptor, path, linux::AT_EMPTY_PATH, STATUS_MASK.into(), MAPPED_STATUS.address()];
    // SAFETY: only the last writes memory, and that is one `struct statx`.
    let is_described = unsafe {
        syscall(linux::SYS_FCNTL, [descriptor, linux::F_GETFL]) & (linux::O_ACCMODE | linux::O_PATH)
            == 0
            && syscall(linux::SYS_FCNTL, [descriptor, linux::F_GETLEASE]) != linux::F_WRLCK
            && syscall(linux::SYS_STATX, request) == 0
    };
    if is_described {
        calls().described.set(description(settings().task.get(), number));
    }
}
