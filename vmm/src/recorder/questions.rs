//! All that the recorder learns from the guest. During a [`StartUp`], the answers may come from memory.

use hindsight_replay_log::{AddrRange, Digest, SpaceId, ThreadId, UserAddr};
use hindsight_translator::Access;
use serde::Serialize;

use super::Recorder;
use super::start_up::{Answer, StartUp, StartUpRun};
use crate::error::VmmError;
use crate::space::{RunExit, RunMode};

#[derive(Serialize)]
enum Question {
    /// With the addresses of the breakpoints.
    Run(ThreadId, RunMode, Vec<u64>),
    Read(SpaceId, UserAddr, usize),
    Write(SpaceId, UserAddr, usize),
    VectorState(ThreadId),
    Digest(SpaceId),
    WrittenPages(SpaceId, AddrRange),
}

impl Recorder {
    /// Lets a simulated run skip what it has in common with earlier ones. Call before anything else.
    pub fn share(&mut self, start_up: &StartUp) {
        self.start_up = Some(StartUpRun::begin(start_up, &mut self.machine));
    }

    fn recall(&mut self, question: Question) -> Result<Option<Answer>, VmmError> {
        self.start_up.as_mut().map_or(Ok(None), |it| it.recall(question, &mut self.machine))
    }

    fn learn(&mut self, answer: impl FnOnce() -> Answer) -> Result<(), VmmError> {
        self.start_up.as_mut().map_or(Ok(()), |it| it.learn(answer, &mut self.machine))
    }

    pub(super) fn run_guest(
        &mut self,
        id: ThreadId,
        mode: RunMode,
    ) -> Result<(u64, RunExit), VmmError> {
        if let Some(Answer::Ran(ticks, exit, registers)) =
            self.recall(Question::Run(id, mode, self.aims.addresses()))?
        {
            self.machine.thread_mut(id)?.registers = registers;
            return Ok((ticks, exit));
        }
        let ((ticks, exit), registers) = (self.machine.run(id, mode, None)?, self.registers(id)?);
        self.learn(|| Answer::Ran(ticks, exit.clone(), registers))?;
        Ok((ticks, exit))
    }

    /// Reads up to the first byte that the guest could not read, and says how many it got.
    pub fn read(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        buf: &mut [u8],
    ) -> Result<usize, VmmError> {
        if let Some(Answer::Bytes(bytes)) = self.recall(Question::Read(space, addr, buf.len()))? {
            buf[..bytes.len()].copy_from_slice(&bytes);
            return Ok(bytes.len());
        }
        self.prepare_access(space, addr, buf.len(), Access::Read)?;
        let len = self.unless_lost(self.machine.read(space, addr, buf))?.unwrap_or(0);
        self.learn(|| Answer::Bytes(buf[..len].to_vec())).map(|()| len)
    }

    pub(super) fn write_guest(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        if let Some(Answer::Count(len)) = self.recall(Question::Write(space, addr, bytes.len()))? {
            return Ok(len);
        }
        self.prepare_access(space, addr, bytes.len(), Access::Write)?;
        let written = self.machine.write(space, addr, bytes);
        let len = self.unless_lost(written)?.unwrap_or(0);
        self.learn(|| Answer::Count(len)).map(|()| len)
    }

    /// A canonical image in the standard XSAVE layout, of `cpu().xsave_size()` bytes.
    pub fn vector_state(&mut self, thread: ThreadId) -> Result<Vec<u8>, VmmError> {
        if let Some(Answer::Bytes(image)) = self.recall(Question::VectorState(thread))? {
            return Ok(image);
        }
        self.halt_thread(thread);
        let image = self.machine.vector_state(thread)?.image();
        self.learn(|| Answer::Bytes(image.clone())).map(|()| image)
    }

    /// The private pages in `range` that have been written, in runs.
    pub(super) fn written_pages(
        &mut self,
        space: SpaceId,
        range: AddrRange,
    ) -> Result<Vec<(UserAddr, Vec<u8>)>, VmmError> {
        if let Some(Answer::Pages(pages)) = self.recall(Question::WrittenPages(space, range))? {
            return Ok(pages);
        }
        self.halt(space);
        let (memory, mut pages) = (self.machine.memory(space)?, Vec::new());
        let mut read = || {
            let regions = memory.written_runs_in(memory.regions().within(range))?;
            for run in regions.into_iter().flat_map(|(_, runs)| runs) {
                let mut bytes = vec![0; crate::index(run.end - run.start)];
                memory.read_protected(run.start, &mut bytes)?;
                pages.push((UserAddr(run.start), bytes));
            }
            Ok(())
        };
        self.unless_lost(read())?;
        self.learn(|| Answer::Pages(pages.clone())).map(|()| pages)
    }

    /// Also says how many pages are not zero. There is none if the memory has been lost.
    pub(super) fn digest(
        &mut self,
        space: SpaceId,
        omitted: &[AddrRange],
    ) -> Result<Option<(Digest, u64)>, VmmError> {
        if let Some(Answer::Digest(digest, pages)) = self.recall(Question::Digest(space))? {
            return Ok(Some((digest, pages)));
        }
        self.halt(space);
        self.borrow_all(space)?;
        let (digest, helper) =
            (self.machine.digest_without(space, omitted), self.machine.memory(space)?.helper());
        let digest = if helper.is_real() { helper.check_alive().and(digest) } else { digest };
        let Some((digest, pages)) = self.unless_lost(digest)? else { return Ok(None) };
        self.learn(|| Answer::Digest(digest, pages)).map(|()| Some((digest, pages)))
    }

    /// Whether an access has failed only because the space's process has been killed.
    pub fn is_lost(&self, space: SpaceId) -> Result<bool, VmmError> {
        let helper = self.machine.memory(space)?.helper();
        Ok(helper.is_real() && self.unless_lost(helper.check_alive())?.is_none())
    }

    /// An outsider can kill a real process at any time. Its kernel hears of that after the present step.
    pub(super) fn unless_lost<T>(
        &self,
        result: Result<T, VmmError>,
    ) -> Result<Option<T>, VmmError> {
        match result {
            Err(VmmError::HelperDied) if self.machine.board().is_some() => Ok(None),
            result => result.map(Some),
        }
    }
}
