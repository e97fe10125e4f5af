use hindsight_abi::layout::UNUSED;
use rustix::process::{Signal, kill_process};

use super::*;
use crate::helper::{Helper, HelperPool};

const SPIN_LIMIT: Duration = Duration::from_micros(150);

fn spinning_since(start: Instant) -> Spinning {
    Spinning { cores: 2, busy: 0, score: 0, rest: SHORTEST_REST, resting_until: start }
}

/// Reports starved spins until spinning stops, and gives the length of the rest.
fn starve(spinning: &mut Spinning, now: Instant) -> Duration {
    while !spinning.adapt(now, Some(true), SPIN_LIMIT).is_zero() {}
    spinning.resting_until - now
}

#[test]
fn nobody_spins_on_a_single_core() {
    let now = Instant::now();
    let mut spinning = Spinning { busy: 2, ..spinning_since(now) };
    assert_eq!(spinning.adapt(now, Some(false), SPIN_LIMIT), Duration::ZERO);
}

#[test]
fn a_starved_spin_now_and_then_is_forgiven() {
    let now = Instant::now();
    let mut spinning = spinning_since(now);
    for round in 0..100 {
        let is_starved = round % (STARVED + 1) == 0;
        assert_eq!(spinning.adapt(now, Some(is_starved), SPIN_LIMIT), SPIN_LIMIT);
    }
}

#[test]
fn starvation_stops_spinning_for_a_while() {
    let start = Instant::now();
    let (mut spinning, now) = (spinning_since(start), start + Duration::from_secs(1));
    assert_eq!(starve(&mut spinning, now), SHORTEST_REST);
    assert_eq!(spinning.adapt(now + SHORTEST_REST / 2, None, SPIN_LIMIT), Duration::ZERO);
    assert_eq!(spinning.adapt(now + SHORTEST_REST, None, SPIN_LIMIT), SPIN_LIMIT);
}

#[test]
fn rests_double_while_spinning_fails_at_once() {
    let mut now = Instant::now();
    let mut spinning = spinning_since(now);
    for expected in [8, 16, 32, 64, 128, 256, 256] {
        let rest = starve(&mut spinning, now);
        assert_eq!(rest.as_millis(), expected);
        now += rest;
    }
    assert_eq!(starve(&mut spinning, now + Duration::from_secs(1)), SHORTEST_REST);
}

fn helper() -> Helper {
    Helper::spawn(&HelperPool::new(false).unwrap()).unwrap()
}

#[test]
fn every_call_gets_its_own_answer_whether_the_sides_spin_or_sleep() {
    let helper = helper();
    // With the middle one, each side often falls asleep just as the turn comes.
    for spin_limit in [Duration::ZERO, Duration::from_micros(1), SPIN_LIMIT] {
        helper.set_spin_limit(spin_limit);
        helper.require("set", libc::SYS_umask, &[0]).unwrap();
        for mask in 1..0o400 {
            assert_eq!(helper.require("set", libc::SYS_umask, &[mask]).unwrap(), mask - 1);
        }
    }
}

#[test]
fn a_call_to_a_dead_helper_fails() {
    let helper = helper();
    kill_process(helper.pid, Signal::KILL).unwrap();
    waitid(WaitId::Pid(helper.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    assert!(matches!(helper.call(Command::Copy), Err(VmmError::HelperDied)));
}

/// A helper that will not answer, as if its guest ran for ever.
fn stopped_helper() -> Helper {
    let helper = helper();
    kill_process(helper.pid, Signal::STOP).unwrap();
    waitid(WaitId::Pid(helper.pid), WaitIdOptions::STOPPED).unwrap();
    helper
}

#[test]
fn a_wild_store_to_the_turn_ends_the_wait() {
    let helper = stopped_helper();
    helper.shared().control().first.turn.store(0x4141_4141, SeqCst);
    let error = helper.mailbox.sleep(helper.pid).unwrap_err();
    let task = TaskSlot::FIRST.task().range();
    assert!(matches!(&error, VmmError::WildStore(range) if *range == task), "{error}");
}

#[test]
fn a_wild_store_beside_the_counters_ends_the_wait() {
    let helper = stopped_helper();
    helper.shared().write(UNUSED[1].start, &[1]);
    let error = helper.call(Command::Copy).unwrap_err();
    assert!(matches!(&error, VmmError::WildStore(range) if *range == UNUSED[1]), "{error}");
}
