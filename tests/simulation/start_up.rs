//! Runs that branch from a snapshot are the very runs that start from nothing.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::rc::Rc;

use hindsight_kernel::{Ending, Fault, GuestKernel, LiveThread, Plan, Scenario, Supervisor, User};
use hindsight_model_world::Streams;
use hindsight_replay_log::{Event, Recording};
use hindsight_vmm::{CpuLevel, MachinePool, PlatformKind, Recorder, StartUp, Stream, VirtualCpu};

use crate::harness::{guest, platforms, scratch};

struct Nobody;

impl Streams for Nobody {
    fn read(&self, _: &mut [u8]) -> usize {
        0
    }

    fn write(&self, _: Stream, _: &[u8]) {}
}

impl Supervisor for Nobody {
    fn wants_details(&self, _: Ending) -> bool {
        false
    }

    fn notice(&mut self, _: &str) {}

    fn wants_to_stop(&mut self) -> bool {
        false
    }

    fn inspect(&mut self, _: Ending, _: &mut Recorder, _: &[LiveThread]) {}
}

/// The whole log, with its digests, or `None` if the run strayed from the start-up.
fn events(
    command: &[&OsStr],
    kernel: Option<&GuestKernel>,
    platform: PlatformKind,
    plan: &Plan,
    pool: &MachinePool,
    start_up: Option<&StartUp>,
) -> Option<Vec<Event>> {
    let scenario = Scenario {
        allowed_signals: Default::default(),
        varied_file: None,
        kernel: kernel.cloned(),
        hang_after: None,
        command: command.iter().map(|&it| it.into()).collect(),
        nodes: Vec::new(),
        environment: Vec::new(),
        further_path: "".into(),
        directory: "/".into(),
        hidden: Vec::new(),
        user: User { uid: 1000, gid: 1000, groups: Vec::new() },
        plan: plan.clone(),
    };
    let (home, cpu) = (scratch(), VirtualCpu::new(CpuLevel::V2));
    let path = home.path().join("recording");
    let mut recorder = Recorder::create_in(pool, &path, &[], platform, cpu).unwrap();
    start_up.inspect(|start_up| recorder.share(start_up));
    let outcome = hindsight_model_world::prepare(scenario, Rc::new(Nobody))
        .unwrap()
        .run(recorder, &mut Nobody);
    if start_up.is_some_and(StartUp::take_strayed) {
        return None;
    }
    outcome.unwrap();
    Some(Recording::open(&path).unwrap().events().unwrap().map(Result::unwrap).collect())
}

#[test]
fn a_run_that_branches_has_the_log_of_one_that_does_not() {
    let program = guest("simulation/slow_start.c");
    let command = &[program.path().as_os_str()];
    for platform in PlatformKind::ALL.into_iter().filter(|it| platforms().contains(&it.name())) {
        let (pool, start_up) = (MachinePool::default(), StartUp::default());
        let (mut logs, mut strays) = (Vec::new(), 0);
        for seed in 0..12 {
            // The later seeds have faults, some of them before the first snapshot.
            let faults = BTreeSet::from_iter((seed >= 6).then_some(Fault::ShortIo));
            let plan = Plan { seed, faults, ..Plan::default() };
            let branched =
                events(command, None, platform, &plan, &pool, Some(&start_up)).or_else(|| {
                    strays += 1;
                    events(command, None, platform, &plan, &pool, Some(&start_up))
                });
            assert!(branched == events(command, None, platform, &plan, &pool, None), "seed {seed}");
            logs.push(branched);
        }
        logs.dedup();
        assert!(logs.len() > 6, "only {} runs differ", logs.len());
        assert!(start_up.branches() >= 3 && strays > 0, "{} {strays}", start_up.branches());
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn so_has_one_that_branches_from_a_guest_kernels_boot() {
    let kernel = Some(&GuestKernel { file: "linux.uml".into(), arguments: Vec::new() });
    let command = &["od", "-N8", "/dev/urandom"].map(OsStr::new);
    for platform in PlatformKind::ALL.into_iter().filter(|it| platforms().contains(&it.name())) {
        let (pool, start_up) = (MachinePool::default(), StartUp::of_guest_kernel());
        for seed in 0..5 {
            let plan = Plan { seed, ..Plan::default() };
            let branched = events(command, kernel, platform, &plan, &pool, Some(&start_up));
            assert!(
                branched == events(command, kernel, platform, &plan, &pool, None),
                "seed {seed}"
            );
        }
        assert_eq!(start_up.branches(), 2);
    }
}
