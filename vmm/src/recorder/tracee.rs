//! Handing a [lent tracee](hindsight_abi::tracee) to the runtime, and getting its changes back.

use std::mem::offset_of;

use hindsight_abi::layout::TRACEE;
use hindsight_abi::tracee::{ABSENT, CHANGED, GENERAL_WORDS, INFO_WORDS, LENT, Tracee};
use hindsight_replay_log::Pid;

use crate::helper::Shared;

const VECTOR: u64 = TRACEE.address() + offset_of!(Tracee, vector) as u64;

/// All is as `ptrace` gives it.
pub struct LentTracee {
    pub tid: Pid,
    pub general: [u64; GENERAL_WORDS],
    pub info: Option<[u64; INFO_WORDS]>,
    pub vector: Option<Vec<u8>>,
}

/// What its tracer has asked for, in this order.
pub struct TraceeChanges {
    pub general: Option<[u64; GENERAL_WORDS]>,
    pub vector: Option<Vec<u8>>,
    /// A request that resumes it, and the signal.
    pub resumption: Option<(u32, u64)>,
}

impl LentTracee {
    /// A whole vector state has `vector_len` bytes.
    pub(super) fn hand_over(&self, shared: &Shared, vector_len: usize) {
        let (tracee, state) =
            (shared.view(TRACEE), |is_given| if is_given { LENT } else { ABSENT });
        tracee.general_state.set(LENT);
        tracee.info_state.set(state(self.info.is_some()));
        tracee.vector_state.set(state(self.vector.is_some()));
        tracee.vector_len.set(vector_len.try_into().expect("an image fits a page"));
        tracee.resumption.set(0);
        let info = tracee.info.iter().zip(self.info.iter().flatten());
        tracee.general.iter().zip(&self.general).chain(info).for_each(|(word, &it)| word.set(it));
        self.vector.iter().for_each(|image| shared.write(VECTOR, image));
    }
}

impl TraceeChanges {
    pub(super) fn read(shared: &Shared, vector_len: usize) -> Self {
        let tracee = shared.view(TRACEE);
        let (request, signal) = (tracee.resumption.get(), tracee.signal.get().into());
        Self {
            general: (tracee.general_state.get() == CHANGED)
                .then(|| tracee.general.each_ref().map(|it| it.get())),
            vector: (tracee.vector_state.get() == CHANGED).then(|| {
                let mut image = Vec::new();
                shared.append_to(&mut image, VECTOR, vector_len);
                image
            }),
            resumption: (request != 0).then_some((request, signal)),
        }
    }
}
