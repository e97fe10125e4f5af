//! Starting a machine with the code cache and the helpers of one that has ended.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::{Rc, Weak};

use crate::error::VmmError;
use crate::space::{Host, Setup};

type Idle = RefCell<Vec<Rc<Host>>>;

/// For a thread that makes many short runs. It changes only how soon each gets up to speed.
#[derive(Default)]
pub struct MachinePool(Rc<Idle>);

/// A host that one machine is using. It goes back to its pool, if that still exists.
pub(super) struct HostLease {
    host: Rc<Host>,
    pool: Weak<Idle>,
}

impl MachinePool {
    pub(super) fn lease(&self, setup: Setup) -> Result<HostLease, VmmError> {
        let mut idle = self.0.borrow_mut();
        let host = match idle.iter().position(|host| host.setup == setup) {
            Some(position) => idle.remove(position),
            None => Host::new(setup)?,
        };
        Ok(HostLease { host, pool: Rc::downgrade(&self.0) })
    }
}

impl Deref for HostLease {
    type Target = Rc<Host>;

    fn deref(&self) -> &Rc<Host> {
        &self.host
    }
}

impl Drop for HostLease {
    fn drop(&mut self) {
        if let Some(idle) = self.pool.upgrade() {
            self.host.tallies.take();
            self.host.cache.borrow_mut().set_breakpoints(Default::default());
            idle.borrow_mut().push(self.host.clone());
        }
    }
}
