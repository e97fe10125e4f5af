//! The functions whose calls the detectors understand.

use hindsight_abi::trace::Record;
use hindsight_vmm::{Hook, Scan, Until};

use crate::{Signature, ToolError};

/// The x86 numbers of the registers that hold arguments, and of those that a function must keep.
const ARGUMENTS: [u8; 6] = [7, 6, 2, 1, 8, 9];
const CALLEE_SAVED: [u8; 6] = [3, 5, 12, 13, 14, 15];
const MOST_CUSTOM: usize = 128;

/// Who defines a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Libc,
    Jemalloc,
    /// The C++ library.
    Operators,
    /// The user has named it.
    Custom,
}

/// Which function must free a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Malloc,
    New,
    NewArray,
}

#[derive(Clone, Debug)]
pub enum Meaning {
    Allocator(Signature, Family),
    /// It returns the bytes that the block in argument 0 may use.
    UsableSize,
    /// It calls `malloc` or `free` for this family.
    Operator(Family),
    /// It is judged by what it is meant to touch, and not by its instructions.
    Bytes(Bytes),
    Sync(Sync),
    Exit,
    /// `_exit`.
    ExitAtOnce,
    /// It registers a handler for `exit`.
    AtExit,
}

/// What a function of strings touches. `n` is argument 2.
#[derive(Clone, Copy, Debug)]
pub enum Bytes {
    /// It reads what its scans cover.
    Read,
    /// It reads as much of both strings as its scan covers.
    Compare,
    /// It copies `n` elements.
    Copy,
    /// It copies what its scan covers.
    CopyString,
    /// It reads what its scan covers, and writes `n` elements.
    CopyPadded,
    /// It copies what its second scan covers to the end of its first.
    Append,
    /// The same for at most `n` elements, to which it adds a terminator.
    AppendSome,
    /// It writes as many elements as this argument says.
    Fill(usize),
    /// It reads back from the last of `n` elements.
    Backward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sync {
    Init,
    Lock,
    Unlock,
    /// `flockfile`, which has no result.
    LockStream,
    ReadLock,
    /// That of a reader-writer lock.
    WriteLock,
    UnlockEither,
    /// On a condition variable, with the mutex in argument 1.
    Wait,
    Barrier,
    Once,
    Join,
}

pub struct Function {
    pub name: String,
    pub owner: Owner,
    pub meaning: Meaning,
    pub scans: [Option<Scan>; 2],
    /// The bytes of a string's element.
    pub element: u64,
}

const LIBC_ALLOCATOR: &str = "malloc(size) calloc(count,size) realloc(block,size) free(block) memalign(_,size) \
    aligned_alloc(_,size) posix_memalign(result,_,size) valloc(size) pvalloc(size) free_sized(block) \
    free_aligned_sized(block)";
const JEMALLOC_ONLY: &str = "mallocx(size) rallocx(block,size) dallocx(block) sdallocx(block)";

/// The parameters of each form of `new` and of `delete`, as they are mangled.
const NEW_FORMS: [&str; 4] =
    ["m", "mRKSt9nothrow_t", "mSt11align_val_t", "mSt11align_val_tRKSt9nothrow_t"];
const DELETE_FORMS: [&str; 6] = [
    "Pv",
    "Pvm",
    "PvRKSt9nothrow_t",
    "PvSt11align_val_t",
    "PvmSt11align_val_t",
    "PvSt11align_val_tRKSt9nothrow_t",
];

#[rustfmt::skip]
const SYNC: [(Sync, &str); 11] = [
    (Sync::Init, "pthread_mutex_init pthread_rwlock_init pthread_barrier_init sem_init"),
    (Sync::Lock, "pthread_mutex_lock pthread_mutex_trylock pthread_mutex_timedlock pthread_mutex_clocklock \
        pthread_spin_lock pthread_spin_trylock sem_wait sem_trywait sem_timedwait sem_clockwait sem_getvalue ftrylockfile \
        mtx_lock mtx_trylock mtx_timedlock"),
    (Sync::Unlock, "pthread_mutex_unlock pthread_spin_unlock sem_post funlockfile mtx_unlock"),
    (Sync::LockStream, "flockfile"),
    (Sync::ReadLock, "pthread_rwlock_rdlock pthread_rwlock_tryrdlock pthread_rwlock_timedrdlock \
        pthread_rwlock_clockrdlock"),
    (Sync::WriteLock, "pthread_rwlock_wrlock pthread_rwlock_trywrlock pthread_rwlock_timedwrlock \
        pthread_rwlock_clockwrlock"),
    (Sync::UnlockEither, "pthread_rwlock_unlock"),
    (Sync::Wait, "pthread_cond_wait pthread_cond_timedwait pthread_cond_clockwait cnd_wait cnd_timedwait"),
    (Sync::Barrier, "pthread_barrier_wait"),
    (Sync::Once, "pthread_once call_once"),
    (Sync::Join, "pthread_join pthread_tryjoin_np pthread_timedjoin_np pthread_clockjoin_np thrd_join"),
];

const fn string(string: u8, limit: Option<u8>, until: Until) -> Option<Scan> {
    Some(Scan { string, is_wide: false, stops_at_nul: true, limit, until })
}

const fn memory(limit: Option<u8>, until: Until) -> Option<Scan> {
    Some(Scan { string: 0, is_wide: false, stops_at_nul: false, limit, until })
}

const FIRST: Option<Scan> = string(0, None, Until::End);
const SECOND: Option<Scan> = string(1, None, Until::End);
const SOME_OF_SECOND: Option<Scan> = string(1, Some(2), Until::End);

/// A scan never goes further than the function must. Where it can stop sooner, as when case is ignored, errors are
/// missed and none is made up. Names that start with `w` are of wide strings. Of several with one code, the first counts.
#[rustfmt::skip]
const STRINGS: [(Bytes, [Option<Scan>; 2], &str); 17] = [
    (Bytes::Copy, [None, None], "memcpy memmove mempcpy __mempcpy wmemcpy wmemmove wmempcpy"),
    (Bytes::Fill(2), [None, None], "memset wmemset"),
    (Bytes::Fill(1), [None, None], "bzero"),
    (Bytes::Read, [FIRST, None], "strlen strrchr wcslen wcsrchr"),
    (Bytes::Read, [string(0, Some(1), Until::End), None], "strnlen wcsnlen"),
    (Bytes::Read, [string(0, None, Until::Found), None], "strchr strchrnul wcschr wcschrnul"),
    (Bytes::Read, [memory(Some(2), Until::Found), None], "memchr wmemchr"),
    (Bytes::Read, [memory(None, Until::Found), None], "rawmemchr"),
    (Bytes::Read, [SECOND, None], "strspn strcspn strpbrk strstr"),
    (Bytes::Compare, [string(0, None, Until::Differs), None], "strcmp strcasecmp strcasecmp_l wcscmp"),
    (Bytes::Compare, [string(0, Some(2), Until::Differs), None], "strncmp strncasecmp strncasecmp_l wcsncmp"),
    (Bytes::Compare, [memory(Some(2), Until::Differs), None], "memcmp __memcmpeq wmemcmp"),
    (Bytes::CopyString, [SECOND, None], "strcpy stpcpy wcscpy wcpcpy"),
    (Bytes::CopyPadded, [SOME_OF_SECOND, None], "strncpy stpncpy wcsncpy wcpncpy"),
    (Bytes::Append, [FIRST, SECOND], "strcat wcscat"),
    (Bytes::AppendSome, [FIRST, SOME_OF_SECOND], "strncat wcsncat"),
    (Bytes::Backward, [None, None], "memrchr"),
];

/// A hook's number is its function's index.
pub struct Hooks(pub Vec<Function>);

impl Hooks {
    pub fn new(custom: &[Signature], has_sync: bool) -> Result<Self, ToolError> {
        if custom.len() > MOST_CUSTOM {
            return Err(ToolError::TooManyAllocators(MOST_CUSTOM));
        }
        let mut hooks = Self(Vec::new());
        for (owner, lists) in [
            (Owner::Libc, [LIBC_ALLOCATOR, ""]),
            (Owner::Jemalloc, [LIBC_ALLOCATOR, JEMALLOC_ONLY]),
        ] {
            for text in lists.into_iter().flat_map(str::split_whitespace) {
                hooks.add_allocator(
                    owner,
                    text.parse().expect("it is well formed"),
                    Family::Malloc,
                );
            }
            hooks.add("malloc_usable_size", owner, Meaning::UsableSize);
        }
        for name in ["sallocx", "xallocx"] {
            hooks.add(name, Owner::Jemalloc, Meaning::UsableSize);
        }
        hooks.add_operators();
        hooks.add_strings();
        for (sync, names) in SYNC.into_iter().filter(|_| has_sync) {
            names
                .split_whitespace()
                .for_each(|name| hooks.add(name, Owner::Libc, Meaning::Sync(sync)));
        }
        hooks.add("exit", Owner::Libc, Meaning::Exit);
        hooks.add("_exit", Owner::Libc, Meaning::ExitAtOnce);
        for name in ["__cxa_atexit", "on_exit"].into_iter().filter(|_| has_sync) {
            hooks.add(name, Owner::Libc, Meaning::AtExit);
        }
        custom.iter().for_each(|it| hooks.add_allocator(Owner::Custom, it.clone(), Family::Malloc));
        debug_assert!(hooks.0.len() <= Record::MOST_DETAIL.into());
        Ok(hooks)
    }

    fn add(&mut self, name: &str, owner: Owner, meaning: Meaning) {
        self.0.push(Function {
            name: name.to_owned(),
            owner,
            meaning,
            scans: [None; 2],
            element: 1,
        });
    }

    fn add_allocator(&mut self, owner: Owner, signature: Signature, family: Family) {
        self.add(&signature.function.clone(), owner, Meaning::Allocator(signature, family));
    }

    fn add_operators(&mut self) {
        for (family, new, delete) in
            [(Family::New, "_Znw", "_Zdl"), (Family::NewArray, "_Zna", "_Zda")]
        {
            let news = NEW_FORMS.map(|form| format!("{new}{form}(size)"));
            let deletes = DELETE_FORMS.map(|form| format!("{delete}{form}(block)"));
            for text in news.iter().chain(&deletes) {
                let signature: Signature = text.parse().expect("it is well formed");
                self.add(&signature.function, Owner::Operators, Meaning::Operator(family));
                self.add_allocator(Owner::Jemalloc, signature, family);
            }
        }
    }

    fn add_strings(&mut self) {
        for (bytes, scans, names) in STRINGS {
            for name in names.split_whitespace() {
                let is_wide = name.starts_with('w');
                self.0.push(Function {
                    name: name.to_owned(),
                    owner: Owner::Libc,
                    meaning: Meaning::Bytes(bytes),
                    scans: scans.map(|scan| scan.map(|scan| Scan { is_wide, ..scan })),
                    element: if is_wide { 4 } else { 1 },
                });
            }
        }
    }

    pub fn hook(&self, number: u16) -> Hook {
        let Function { meaning, scans, .. } = &self.0[usize::from(number)];
        let registers = match meaning {
            Meaning::Allocator(signature, _) => &ARGUMENTS[..signature.arguments()],
            Meaning::UsableSize => &ARGUMENTS[..1],
            Meaning::Operator(_) | Meaning::ExitAtOnce | Meaning::AtExit => &[],
            Meaning::Bytes(_) => &ARGUMENTS[..3],
            Meaning::Sync(_) => &ARGUMENTS[..2],
            Meaning::Exit => &CALLEE_SAVED,
        };
        Hook { number, registers, scans: *scans }
    }
}

/// The bytes that a call reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub start: u64,
    pub len: u64,
    pub is_written: bool,
}

impl Function {
    /// What a function of strings is meant to touch. `operands` are three arguments, and then the scans' counts.
    #[inline(always)]
    pub fn buffers(
        &self,
        bytes: Bytes,
        &[first, second, n, scanned, more, _]: &[u64; 6],
    ) -> [Option<Buffer>; 3] {
        let buffer = |start, count: u64, is_written| {
            Some(Buffer { start, len: count.saturating_mul(self.element), is_written })
        };
        let (read, write) =
            (|at, count| buffer(at, count, false), |at, count| buffer(at, count, true));
        let limit = self.scans[0].and_then(|scan| scan.limit);
        let scanned =
            limit.map_or(scanned, |limit| scanned.min(if limit == 1 { second } else { n }));
        let end = first.wrapping_add(scanned.saturating_sub(1).wrapping_mul(self.element));
        match bytes {
            Bytes::Read if self.scans[0] == SECOND => [read(first, 1), read(second, scanned), None],
            Bytes::Read => [read(first, scanned), None, None],
            Bytes::Compare => [read(first, scanned), read(second, scanned), None],
            Bytes::Copy => [read(second, n), write(first, n), None],
            Bytes::CopyString => [read(second, scanned), write(first, scanned), None],
            Bytes::CopyPadded => [read(second, scanned), write(first, n), None],
            Bytes::Append => [read(first, scanned), read(second, more), write(end, more)],
            Bytes::AppendSome => {
                [read(first, scanned), read(second, more.min(n)), write(end, more)]
            }
            Bytes::Fill(count) => [write(first, [first, second, n][count]), None, None],
            Bytes::Backward => [read(first.wrapping_add(n).wrapping_sub(1), n.min(1)), None, None],
        }
    }
}
