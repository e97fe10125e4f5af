//! A buffer that the host fills for a guest.

use super::is_error;

/// The host writes at `host`. Unless that is `guest` itself, the bytes are copied there once the call is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Output {
    pub guest: u64,
    pub host: u64,
    pub room: u64,
    pub role: Role,
    /// Nothing is written unless the result is at least this.
    pub least_result: u64,
    /// The bytes that were written are counted by the `u32` at this address of the host's, or else by
    /// the result.
    pub count_at: u64,
    /// They are the count times this, plus `offset`. An `offset` is negative where earlier buffers
    /// take their share first.
    pub unit: u64,
    pub offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is filled if the call succeeds.
    Whole,
    /// It may change whatever the result.
    Updated,
    /// As [`Self::Updated`], but only in the `revents` of each entry.
    PollList,
    /// Its start is filled, as far as the count says.
    Counted,
    /// As [`Self::Counted`], with control messages.
    Control,
}

impl Output {
    /// How many words [`Self::to_words`] gives.
    pub const WORDS: usize = 8;

    pub const fn new(guest: u64, room: u64, role: Role) -> Self {
        Self { guest, host: guest, room, role, least_result: 0, count_at: 0, unit: 1, offset: 0 }
    }

    /// How many bytes the call has written, if it gave `result`. `count` reads the `u32` at an address.
    #[inline]
    pub fn filled(&self, result: u64, count: impl FnOnce(u64) -> u32) -> u64 {
        match self.role {
            Role::Updated | Role::PollList => self.room,
            _ if is_error(result) || result < self.least_result => 0,
            Role::Whole => self.room,
            Role::Counted | Role::Control => {
                let count = if self.count_at == 0 { result } else { count(self.count_at).into() };
                count.saturating_mul(self.unit).saturating_add_signed(self.offset).min(self.room)
            }
        }
    }

    #[inline]
    pub fn to_words(&self) -> [u64; Self::WORDS] {
        let Self { guest, host, room, role, least_result, count_at, unit, offset } = *self;
        [guest, host, room, role as u64, least_result, count_at, unit, offset.cast_unsigned()]
    }

    #[inline]
    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        let [guest, host, room, role, least_result, count_at, unit, offset] = words;
        let roles = [Role::Updated, Role::PollList, Role::Counted, Role::Control];
        let role = roles.into_iter().find(|&it| it as u64 == role).unwrap_or(Role::Whole);
        let offset = offset.cast_signed();
        Self { guest, host, room, role, least_result, count_at, unit, offset }
    }
}
