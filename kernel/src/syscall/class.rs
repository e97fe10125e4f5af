//! What kind of thing a system call does, as its row declares it.
//!
//! Code that treats calls differently by kind, as fault injection does, asks for the class. It never
//! lists system calls itself. Arguments are counted from 0.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Nothing outside its handler needs to know what it does.
    Plain,
    /// Fills guest memory from the descriptor in argument 0.
    Reads(Payload),
    /// As [`Self::Reads`], from a socket. A [`Payload::Buffer`] is followed by the flags of `recv`.
    Receives(Payload),
    /// Writes or sends guest memory to the descriptor in argument 0.
    Writes(Payload),
    /// Moves bytes from a file to the descriptor in argument `to`, and not through guest memory.
    Copies {
        to: usize,
    },
    /// Makes the file in argument 0 durable.
    SyncsFile,
    SyncsFileSystem,
    /// Gives the file in argument 0 more of the disk.
    AllocatesDisk,
    Truncates,
    /// Connects the socket in argument 0.
    Connects,
    /// Adds, moves or removes a name of an existing file.
    ChangesName,
    MakesDirectory,
    /// Its purpose is to wait for a time, a thread or a peer.
    Waits,
    ReadsWallClock,
    /// Reads the clock that argument 0 names.
    ReadsClock,
    /// Moves the program break to argument 0, and fails by returning the old break.
    MovesBreak,
    /// Maps memory, with the flags of `mmap` in argument 3.
    Maps,
    /// Resizes a mapping from the length in argument 1 to that in argument 2.
    Remaps,
    /// Gives memory the protection in argument 2.
    Protects,
    /// Sends the signal in argument `signal` to the process or group in argument 0.
    SignalsPid {
        signal: usize,
    },
    /// Sends the signal in argument 1 to the process of the pidfd in argument 0.
    SignalsPidfd,
    EndsProcess,
}

/// How a call names the guest memory that it reads or fills. Argument 1 is the pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// Bytes, as many as argument 2 says.
    Buffer,
    /// An array of `struct iovec`, as long as argument 2 says.
    Vectors,
    /// One `struct msghdr`.
    Message,
    /// An array of `struct mmsghdr`, as long as argument 2 says.
    Messages,
}

impl Class {
    /// The argument that holds the descriptor which the call reads, writes, syncs, grows or connects.
    pub fn descriptor_argument(self) -> Option<usize> {
        match self {
            Self::Copies { to } => Some(to),
            Self::Reads(_)
            | Self::Receives(_)
            | Self::Writes(_)
            | Self::SyncsFile
            | Self::AllocatesDisk
            | Self::Connects => Some(0),
            _ => None,
        }
    }

    pub fn payload(self) -> Option<Payload> {
        match self {
            Self::Reads(payload) | Self::Receives(payload) | Self::Writes(payload) => Some(payload),
            _ => None,
        }
    }

    pub fn is_input(self) -> bool {
        matches!(self, Self::Reads(_) | Self::Receives(_))
    }

    pub fn is_output(self) -> bool {
        matches!(self, Self::Writes(_) | Self::Copies { .. })
    }
}
