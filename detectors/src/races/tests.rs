use std::ops::Range;

use hindsight_abi::trace::Atomicity;
use hindsight_vmm::{Pid, SpaceId};
use proptest::prelude::*;

use super::cell::Word;
use super::clock::{Clock, Slot};
use super::{Races, Touch};

const THREADS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Access { bytes: Range<u64>, is_store: bool },
    Unlock,
    Lock,
}

/// Turns of threads, whose accesses to one word have these lengths.
fn turns(lengths: &'static [u64]) -> impl Strategy<Value = Vec<(Slot, Vec<Step>)>> {
    let access = (prop::sample::select(lengths), 0..8_u64, prop::bool::weighted(0.3)).prop_map(
        |(len, at, is_store)| Step::Access { bytes: at - at % len..at - at % len + len, is_store },
    );
    let turn =
        (prop::collection::vec(access, 0..6), prop::array::uniform2(prop::bool::weighted(0.85)));
    let turn = turn.prop_map(|(accesses, [locks, unlocks])| {
        let steps = locks.then_some(Step::Lock).into_iter().chain(accesses);
        Vec::from_iter(steps.chain(unlocks.then_some(Step::Unlock)))
    });
    prop::collection::vec((0..THREADS, turn), 0..12)
}

/// The first record that the detector objects to, and the first that races by the whole history.
fn first_races(turns: &[(Slot, Vec<Step>)]) -> [Option<u64>; 2] {
    let (mut races, mut word, mut lock) = (Races::default(), [Word::default()], Clock::default());
    for thread in 0..THREADS as u64 {
        races
            .start_thread(None, Pid::default(), (SpaceId::default(), thread))
            .expect("there is room");
    }
    let (threads, mut first) = (&mut races.threads, [None; 2]);
    let mut history: Vec<(u64, Slot, Range<u64>, bool)> = Vec::new();
    let steps = turns.iter().flat_map(|(slot, steps)| steps.iter().map(|it| (*slot, it.clone())));
    for (record, (slot, step)) in (1..).zip(steps) {
        match step {
            Step::Unlock => threads.release(slot, record, &mut lock),
            Step::Lock => threads.acquire(slot, &lock),
            Step::Access { bytes, is_store } => {
                let touch =
                    Touch { is_load: !is_store, is_store, atomicity: Atomicity::Plain, record };
                let is_found = threads.touch_all(&mut word, bytes.clone(), slot, touch).is_some();
                let is_real = history.iter().any(|(then, other, theirs, was_store)| {
                    let is_ordered = *other == slot || *then <= threads.all[slot].clock.get(*other);
                    let overlaps = theirs.start < bytes.end && bytes.start < theirs.end;
                    (is_store || *was_store) && overlaps && !is_ordered
                });
                history.push((record, slot, bytes, is_store));
                for (first, is_race) in first.iter_mut().zip([is_found, is_real]) {
                    *first = first.or(is_race.then_some(record));
                }
            }
        }
    }
    first
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(5000))]

    #[test]
    fn the_first_race_on_a_word_is_found_where_it_happens(turns in turns(&[8])) {
        let [found, real] = first_races(&turns);
        prop_assert_eq!(found, real);
    }

    #[test]
    fn no_race_is_made_up_when_the_cells_run_out(turns in turns(&[1, 2, 4, 8])) {
        let [found, real] = first_races(&turns);
        prop_assert!(found.is_none() || real.is_some() && real <= found);
    }
}

/// Threads and two words of memory.
struct Scene {
    races: Races,
    words: [Word; 2],
    atomicity: Atomicity,
    record: u64,
}

impl Scene {
    /// It has the threads 0 and 1.
    fn new(atomicity: Atomicity) -> Self {
        let (races, words) = Default::default();
        let mut scene = Self { races, words, atomicity, record: 0 };
        assert_eq!([scene.start(None), scene.start(Some(0))], [0, 1]);
        scene
    }

    fn start(&mut self, creator: Option<Slot>) -> Slot {
        let handle = (SpaceId::default(), self.record);
        self.races.start_thread(creator, Pid::default(), handle).expect("there is room")
    }

    /// Gives the record that the access conflicts with.
    fn touch(&mut self, slot: Slot, bytes: Range<u64>, is_store: bool) -> Option<u64> {
        self.record += 1;
        self.races.note_progress(slot, self.record);
        let Self { atomicity, record, .. } = *self;
        let touch = Touch { is_load: !is_store, is_store, atomicity, record };
        let words = &mut self.words[crate::index(bytes.start / 8)..];
        self.races.threads.touch_all(words, bytes, slot, touch).map(|it| it.0.record())
    }

    fn increment(&mut self, slot: Slot, bytes: Range<u64>) -> Option<u64> {
        self.touch(slot, bytes.clone(), false).or(self.touch(slot, bytes, true))
    }
}

#[test]
fn a_thread_does_not_inherit_the_accesses_of_the_last_in_its_slot() {
    let mut scene = Scene::new(Atomicity::Plain);
    scene.touch(1, 0..4, false);
    scene.races.end_thread(1);
    scene.races.threads.acquire_all(0, |_| true);
    assert_eq!([scene.touch(0, 4..8, true), scene.touch(0, 0..4, true)], [None; 2]);
    assert_eq!((scene.start(Some(0)), scene.touch(0, 0..4, true)), (1, None));
    assert_eq!(scene.touch(1, 0..4, false), Some(4));
}

#[test]
fn what_a_flag_has_handed_over_stays_so_when_its_neighbour_is_used() {
    let mut scene = Scene::new(Atomicity::Unknown);
    scene.increment(0, 0..2);
    scene.touch(0, 8..12, true);
    scene.increment(0, 2..4);
    scene.touch(1, 8..12, false);
    assert_eq!(scene.increment(1, 0..2), None);
    assert_eq!(scene.increment(1, 2..4), Some(5));
}

#[test]
fn a_load_of_the_next_byte_does_not_make_a_store_an_update() {
    let mut scene = Scene::new(Atomicity::Unknown);
    scene.touch(0, 0..1, false);
    scene.record += 10;
    scene.touch(0, 1..2, false);
    scene.touch(0, 0..1, true);
    assert_eq!(scene.increment(1, 0..1), None);
}

#[test]
fn a_wide_store_does_not_hide_a_later_one_to_its_half() {
    for atomicity in [Atomicity::Unknown, Atomicity::Plain] {
        let mut scene = Scene::new(atomicity);
        scene.touch(0, 0..8, true);
        scene.increment(0, 4..8);
        scene.touch(0, 0..1, true);
        assert_eq!(scene.increment(1, 4..8), Some(3));
    }
}
