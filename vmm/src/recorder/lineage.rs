//! The processes that are alive, as the first event of a snapshot must tell of them.

use std::rc::Rc;

use hindsight_replay_log::{ByteBuf, Effect, Pid};

/// In the order in which they started.
#[derive(Default)]
pub(super) struct Lineage(Vec<Process>);

struct Process {
    pid: Pid,
    parent: Pid,
    /// The path and the arguments of its last exec, which a fork shares.
    exec: Option<Rc<[ByteBuf; 2]>>,
}

impl Lineage {
    /// `caller` is the process in whose event it is.
    pub fn see(&mut self, effect: &Effect, caller: Option<Pid>) {
        match *effect {
            Effect::StartProcess { pid, parent } => {
                let exec = caller.and_then(|caller| self.exec_of(caller)).cloned();
                self.0.push(Process { pid, parent, exec });
            }
            Effect::Exec { pid, ref path, ref arguments } => {
                let own = self.0.iter_mut().filter(|it| it.pid == pid);
                own.for_each(|it| it.exec = Some(Rc::new([path.clone(), arguments.clone()])));
            }
            Effect::EndProcess { pid, .. } => self.0.retain(|it| it.pid != pid),
            _ => {}
        }
    }

    fn exec_of(&self, pid: Pid) -> Option<&Rc<[ByteBuf; 2]>> {
        self.0.iter().find(|it| it.pid == pid)?.exec.as_ref()
    }

    pub fn effects(&self) -> impl Iterator<Item = Effect> {
        self.0.iter().flat_map(|&Process { pid, parent, ref exec }| {
            let own = exec
                .as_ref()
                .filter(|it| self.exec_of(parent).is_none_or(|parents| !Rc::ptr_eq(parents, it)));
            let exec = own.map(|it| (**it).clone()).map(|[path, arguments]| Effect::Exec {
                pid,
                path,
                arguments,
            });
            [Effect::StartProcess { pid, parent }].into_iter().chain(exec)
        })
    }
}
