//! What a system call's arguments mean, as its row in the kernel's table declares it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Shape {
    pub args: [Arg; 6],
    pub wait: Wait,
    pub outcome: Outcome,
}

impl Shape {
    /// A call that never waits. Arguments that are left out are [`Arg::Value`]s.
    pub const fn of(given: &[Arg]) -> Self {
        let mut args = [Arg::Value; 6];
        args.split_at_mut(given.len()).0.copy_from_slice(given);
        Self { args, wait: Wait::Never, outcome: Outcome::Value }
    }

    pub const fn waiting(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    pub const fn giving(self, outcome: Outcome) -> Self {
        Self { outcome, ..self }
    }

    /// The place of the first argument of this kind.
    pub fn position(&self, wanted: Arg) -> Option<usize> {
        self.args.iter().position(|&arg| arg == wanted)
    }
}

/// Arguments are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Arg {
    /// A number, or nothing.
    Value,
    /// A descriptor.
    Fd,
    /// A descriptor whose file's content, position or status is asked for.
    Source,
    /// A descriptor whose file's content is changed.
    Sink,
    /// The number that a new descriptor is to have, or to have at least.
    NewFd,
    /// One more than the highest descriptor in the sets of `select`.
    FdCount,
    /// The directory of the [`Self::Path`] that follows, or `AT_FDCWD`.
    Dir,
    Path(Follow),
    /// A string that is not looked up.
    Name,
    OpenFlags,
    /// The flags of `send` or `recv`.
    MessageFlags,
    /// A socket option, after its level.
    OptionName,
    /// A timeout in milliseconds.
    Millis,
    /// A timeout in a `struct timespec`.
    Timeout,
    /// A timeout of 16 bytes, which the call changes to the time that is left.
    Remaining,
    /// The signals to block during the call. The host is never told of them.
    Mask,
    In(Len),
    /// It is filled if the call succeeds: all of it if it is [`Len::Fixed`], and else as much as the
    /// result says.
    Out(Len),
    InOut(Len),
    /// A `struct stat` to fill.
    Stat,
    /// A `struct statx` to fill.
    Statx,
    /// An array of `struct pollfd`, and then its length.
    PollList,
    /// A buffer to fill, and then a pointer to its length, which the call changes.
    Sized,
    /// Bytes to write or send, and then their number.
    Sent,
    /// Room for bytes that are read or received, and then its length.
    Received,
    /// As [`Self::Sent`], in an array of `struct iovec`.
    Gather,
    /// As [`Self::Received`], in an array of `struct iovec`.
    Scatter,
    /// A `struct msghdr` to send.
    SentMessage,
    ReceivedMessage,
    /// An array of `struct mmsghdr` to send, and then its length.
    SentMessages,
    ReceivedMessages,
}

/// The length of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Len {
    Fixed(u16),
    /// As many bytes as this argument says, which is a `size_t`.
    Bytes(u8),
    /// The same, after the type of a System V message.
    Message(u8),
    /// As many items of the second number's size as the first's argument says, which is an `int`.
    Items(u8, u8),
    /// An `fd_set` that is as long as argument 0 says.
    Set,
}

/// Whether a symbolic link at the end of a path stands for its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Follow {
    Always,
    Never,
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`.
    ByDefault(u8),
    /// If this argument has `AT_SYMLINK_FOLLOW`.
    OnRequest(u8),
}

/// When a call waits for another party. Other threads must be able to run meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Wait {
    Never,
    /// So seldom that other threads get their turn only once it has taken long.
    Rarely,
    /// Until the descriptor in argument 0 can be read.
    Input,
    /// Until the descriptor in argument 0 has taken all the bytes.
    Output,
    /// Until one of several descriptors is ready. It is never restarted after a signal's handler.
    Poll,
    Often,
}

/// What the result of a call that succeeds is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Outcome {
    Value,
    /// A descriptor of a new file with no name, or a copy of another descriptor.
    Descriptor,
    /// The call's output has two such descriptors.
    Pair,
    /// A descriptor of any file.
    Opened,
}
