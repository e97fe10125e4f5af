//! The ids that threads have in pid namespaces, `pid_namespaces(7)`.
//!
//! The kernel and the log know only **global** ids, which are those of the first namespace.

use std::collections::BTreeMap;

use hindsight_vmm::Pid;

use crate::errno::Errno;

/// The global id for a local one that names nothing. Linux has none so high.
const NOBODY: Pid = Pid(i32::MAX);
const DEEPEST: usize = 32;
const PID_MAX: i32 = 1 << 22;
/// After a wrap, Linux too leaves out the ids below this.
const RESERVED_PIDS: i32 = 300;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PidNamespace(pub usize);

struct Level {
    parent: PidNamespace,
    last: i32,
    has_ended: bool,
}

#[derive(Default)]
pub struct PidNamespaces {
    /// From the second on.
    levels: Vec<Level>,
    /// A group or a session may outlast its leader, so an entry stays until one of its ids is used again.
    locals: BTreeMap<(Pid, PidNamespace), Pid>,
    globals: BTreeMap<(PidNamespace, Pid), Pid>,
}

impl PidNamespace {
    pub const FIRST: Self = Self(0);
}

impl PidNamespaces {
    fn level(&self, namespace: PidNamespace) -> Option<&Level> {
        self.levels.get(namespace.0.checked_sub(1)?)
    }

    pub fn exists(&self, namespace: PidNamespace) -> bool {
        namespace.0 <= self.levels.len()
    }

    /// It, and those around it up to the first.
    pub fn lineage(&self, namespace: PidNamespace) -> impl Iterator<Item = PidNamespace> {
        std::iter::successors(Some(namespace), |&it| Some(self.level(it)?.parent))
    }

    pub fn create(&mut self, parent: PidNamespace) -> Result<PidNamespace, Errno> {
        if self.lineage(parent).count() > DEEPEST {
            return Err(Errno::ENOSPC);
        }
        self.levels.push(Level { parent, last: 0, has_ended: false });
        Ok(PidNamespace(self.levels.len()))
    }

    /// Gives a new thread its ids.
    pub fn enter(&mut self, global: Pid, namespace: PidNamespace) {
        let stale = (global, PidNamespace::FIRST)..=(global, PidNamespace(usize::MAX));
        for ((_, old), local) in self.locals.extract_if(stale, |_, _| true) {
            self.globals.remove(&(old, local));
        }
        for namespace in
            Vec::from_iter(self.lineage(namespace).filter(|&it| it != PidNamespace::FIRST))
        {
            let last = &mut self.levels[namespace.0 - 1].last;
            let free = (*last + 1..PID_MAX)
                .chain(RESERVED_PIDS..)
                .find(|&it| !self.globals.contains_key(&(namespace, Pid(it))));
            *last = free.expect("there are fewer threads than numbers");
            self.locals.insert((global, namespace), Pid(*last));
            self.globals.insert((namespace, Pid(*last)), global);
        }
    }

    /// It is 0 for one that lies outside.
    pub fn local(&self, namespace: PidNamespace, global: Pid) -> Pid {
        match namespace == PidNamespace::FIRST || global.0 <= 0 {
            true => global,
            false => self.locals.get(&(global, namespace)).copied().unwrap_or(Pid(0)),
        }
    }

    /// Zero and negative numbers stay as they are.
    pub fn global(&self, namespace: PidNamespace, local: Pid) -> Pid {
        match namespace == PidNamespace::FIRST || local.0 <= 0 {
            true => local,
            false => self.globals.get(&(namespace, local)).copied().unwrap_or(NOBODY),
        }
    }

    /// Unless it is the first namespace, or that process has ended.
    pub fn init(&self, namespace: PidNamespace) -> Option<Pid> {
        self.globals.get(&(namespace, Pid(1))).copied().filter(|_| !self.has_ended(namespace))
    }

    pub fn has_ended(&self, namespace: PidNamespace) -> bool {
        self.level(namespace).is_some_and(|it| it.has_ended)
    }

    pub fn end(&mut self, namespace: PidNamespace) {
        namespace
            .0
            .checked_sub(1)
            .and_then(|it| self.levels.get_mut(it))
            .into_iter()
            .for_each(|it| it.has_ended = true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_has_an_id_in_each_namespace_around_it_until_its_own_is_used_again() {
        let mut pids = PidNamespaces::default();
        let outer = pids.create(PidNamespace::FIRST).unwrap();
        let inner = pids.create(outer).unwrap();
        pids.enter(Pid(70), outer);
        pids.enter(Pid(90), inner);
        assert_eq!(
            [PidNamespace::FIRST, outer, inner].map(|it| pids.local(it, Pid(90)).0),
            [90, 2, 1]
        );
        assert_eq!((pids.local(inner, Pid(70)), pids.global(inner, Pid(2))), (Pid(0), NOBODY));
        pids.enter(Pid(90), PidNamespace::FIRST);
        assert_eq!(pids.global(outer, Pid(2)), NOBODY);
    }
}
