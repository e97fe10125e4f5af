//! Calls, in their compact form and out of it.

use super::*;

pub fn call(check: u32) -> Call {
    Call {
        thread: ThreadId(1),
        space: SpaceId(2),
        ticks: TickCount(40),
        rip: UserAddr(0x7f00_1234_5678),
        check,
        number: 228,
        args: [1, 0x7ffe_0000_1000, 3, 4, 5, 6],
        next: UserAddr(0x7f00_1234_567a),
        r11: 0x246,
        result: 0,
        clock: None,
    }
}

pub fn piece(bytes: &[u8]) -> Piece<'_> {
    Piece { kind: PieceKind::Write, addr: UserAddr(0x7ffe_0000_1000), bytes }
}

#[test]
fn a_clock_read_costs_a_few_bytes_and_any_can_be_sought() {
    const COUNT: usize = 400_000;
    let random = noise(1, 5 * COUNT);
    let mut nanos = 0u64;
    let reads = Vec::from_iter(random.as_chunks::<5>().0.iter().map(|&[jitter, check @ ..]| {
        nanos += 5000 + u64::from(jitter);
        let time = [nanos / 1_000_000_000, nanos % 1_000_000_000].map(u64::to_le_bytes);
        (call(u32::from_le_bytes(check)), time)
    }));
    let (_home, path, mut writer) = start();
    let fill = |sink: &mut CallSink<'_>| {
        reads.iter().for_each(|(call, time)| sink.push(call, &[piece(time.as_flattened())]));
    };
    writer.append_calls(fill).unwrap();
    writer.finish(TRAILER).unwrap();

    let recording = Recording::open(&path).unwrap();
    assert!(recording.log_bytes() < 7 * COUNT as u64, "{}", recording.log_bytes());
    for first in [0, 1, 150_000, COUNT - 1, COUNT, COUNT + 1] {
        let mut events = recording.events_from(first as u64).unwrap();
        for (call, time) in reads.iter().skip(first) {
            let expected = (call, &[piece(time.as_flattened())][..]);
            assert!(events.next_call(|call, pieces| (call, pieces) == expected));
        }
        assert!(!events.next_call(|_, _| true) && events.next().is_none());
        assert_eq!(events.trailer(), Some(TRAILER));
    }
}

#[test]
fn a_pool_of_workers_logs_each_call_as_a_small_difference() {
    const SITES: u64 = 20;
    const JOBS: usize = 2000;
    let (_home, path, mut writer) = start();
    let fill = |sink: &mut CallSink<'_>| {
        for worker in noise(1, JOBS).into_iter().map(u32::from) {
            let stack = 0x7ffd_0000_0000 + (u64::from(worker) << 23);
            for site in 0..SITES {
                let (rip, args) =
                    (0x7f00_0000_0000 + site * site * 4099, [3, stack + site, 0, 0, 0, 0]);
                let (thread, rip, next) = (ThreadId(worker), UserAddr(rip), UserAddr(rip + 2));
                sink.push(&Call { thread, rip, next, args, ..call(0) }, &[]);
            }
        }
    };
    writer.append_calls(fill).unwrap();
    writer.finish(TRAILER).unwrap();
    let len = Recording::open(&path).unwrap().log_bytes();
    assert!(len < 2 * SITES * JOBS as u64, "{len}");
}

#[test]
fn a_register_may_be_left_out_only_if_its_value_is_known() {
    let without = |register| {
        let mut event = call(0).to_event([piece(b"x")]);
        event.effects.retain_mut(|effect| match effect {
            Effect::Registers { values, .. } => {
                values.retain(|value| value.0 != register);
                !values.is_empty()
            }
            _ => true,
        });
        event
    };
    let events = [Register::Rcx, Register::Rax, Register::R11, Register::Rip].map(without);
    let calls = [Some(call(0)), Some(Call { result: 228, ..call(0) }), None, None];
    let (_home, path) = record(&events);
    assert_eq!(read(&path).unwrap().0, events);
    let mut reader = Recording::open(&path).unwrap().events().unwrap();
    for (event, call) in events.iter().zip(calls) {
        assert_eq!(Call::of(event), call.map(|call| (call, vec![piece(b"x")])));
        assert_eq!(reader.next_call(|found, _| Some(*found) == call), call.is_some());
        assert!(call.is_some() || reader.next().unwrap().unwrap() == *event);
    }

    let mut two_spaces = call(0).to_event([piece(b"x")]);
    two_spaces.effects.insert(1, write(vec![1]));
    assert_eq!(Call::of(&two_spaces), None);
}

#[test]
fn calls_too_large_for_a_record_are_kept() {
    let (long, huge) = (vec![1; 5 << 20], vec![2; 65 << 20]);
    let text = Piece { kind: PieceKind::Text, ..piece(&long) };
    let lists = [vec![piece(b"x"); 2000], vec![text], vec![piece(&huge)], vec![piece(b"y")]];
    let (_home, path, mut writer) = start();
    writer.append_calls(|sink| lists.iter().for_each(|list| sink.push(&call(0), list))).unwrap();
    writer.finish(TRAILER).unwrap();
    let mut events = Recording::open(&path).unwrap().events().unwrap();
    assert!(lists.iter().all(|list| events.next_call(|_, pieces| pieces == list)));
}

#[test]
fn calls_are_still_drained_once_the_recording_is_full() {
    let (_home, path, mut writer) = start();
    let (tell, told) = std::sync::mpsc::channel();
    writer.stop_on_failure(Some(3 << 20), Box::new(move |it| tell.send(it.to_string()).unwrap()));
    let (bytes, mut drained) = (noise(1, 32 << 20), 0);
    for part in bytes.chunks(1 << 16) {
        let fill = |sink: &mut CallSink<'_>| {
            sink.push(&call(0), &[piece(part)]);
            drained += 1;
        };
        writer.append_calls(fill).unwrap();
    }
    writer.finish(TRAILER).unwrap();
    assert!(drained == 512 && told.recv().unwrap().contains("size limit"));
    let (events, trailer) = read(&path).unwrap();
    assert!(trailer.is_none() && (16..48).contains(&events.len()), "{}", events.len());
    let parts = bytes.chunks(1 << 16);
    assert!(events.iter().zip(parts).all(|(it, part)| *it == call(0).to_event([piece(part)])));
}

/// A call or another event. Its bytes come from a pool, so that they repeat.
fn any_step() -> impl Strategy<Value = Event> {
    static POOL: LazyLock<Vec<u8>> =
        LazyLock::new(|| [noise(1, 1 << 19), vec![0; 1 << 16], noise(2, 1 << 19)].concat());
    let number = || prop_oneof![4 => 0..3u64, 1 => any::<u64>()];
    let len = prop_oneof![
        6 => 0..41usize, 2 => 510..514usize, 2 => (1..40usize).prop_map(|it| it << 12), 1 => 0..400_000usize
    ];
    let piece = (0..5, number(), 0..160usize, len).prop_map(|(kind, addr, page, len)| Piece {
        kind: if kind == 0 { PieceKind::Text } else { PieceKind::Write },
        addr: UserAddr(addr),
        bytes: &POOL[page << 12..][..len],
    });
    let numbers = (prop::array::uniform6(number()), prop::array::uniform6(number()));
    let rest = (any::<(u32, Option<u64>)>(), 0..3u32, 0..4, prop::collection::vec(piece, 0..7));
    (numbers, rest).prop_map(|((args, numbers), ((check, clock), id, form, pieces))| {
        let [ticks, rip, number, next, r11, result] = numbers;
        let (thread, space) = (ThreadId(id.wrapping_neg()), SpaceId(id.wrapping_sub(1)));
        let (ticks, rip, next) = (TickCount(ticks), UserAddr(rip), UserAddr(next));
        let call =
            Call { thread, space, ticks, rip, check, number, args, next, r11, result, clock };
        let mut event = call.to_event(pieces.iter().copied());
        if form == 0 {
            let bytes = pieces.first().map_or(&[][..], |it| it.bytes).to_vec().into();
            event.effects.push(Effect::WriteObject { object: ObjectId(1), offset: 2, bytes });
            event.effects.push(Effect::LoseSpace { space });
        }
        event
    })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    #[test]
    fn any_calls_are_read_back_in_any_way_from_anywhere(
        steps in prop::collection::vec((any_step(), any::<bool>(), 0..4), 0..120),
        first in 0..60usize,
    ) {
        let (_home, path, mut writer) = start();
        if first % 2 == 0 {
            writer.keep_up();
            writer.set_label("label").unwrap();
        }
        for (event, is_pushed, _) in &steps {
            match Call::of(event).filter(|_| *is_pushed) {
                Some((call, pieces)) => writer.append_calls(|sink| sink.push(&call, &pieces)),
                None => writer.append(event),
            }
            .unwrap();
        }
        writer.finish(TRAILER).unwrap();
        prop_assert!(read(&path).unwrap().0.iter().eq(steps.iter().map(|step| &step.0)));

        let mut events = Recording::open(&path).unwrap().events_from(first as u64).unwrap();
        for (event, _, way) in steps.iter().skip(first) {
            let mut shown = None;
            let is_taken = *way > 0 && events.next_call(|call, pieces| {
                shown = Some(call.to_event(pieces.iter().copied()));
                *way == 1
            });
            let is_shown = *way > 0 && Call::of(event).is_some();
            prop_assert!(shown.as_ref() == is_shown.then_some(event));
            prop_assert_eq!(is_taken, is_shown && *way == 1);
            if *way == 2 {
                prop_assert!(events.clone().next().unwrap().unwrap() == *event);
            }
            prop_assert!(is_taken || events.next().unwrap().unwrap() == *event);
        }
        prop_assert!(events.next().is_none() && events.trailer() == Some(TRAILER));
    }
}

#[test]
fn an_index_counts_the_ticks_and_clocks_of_calls() {
    let calls = [Some(5), None, Some(9), None].map(|clock| Call { clock, ..call(0) });
    let (_home, path) = record(&calls.map(|call| call.to_event([piece(b"x")])));
    let index = Recording::open(&path).unwrap().indexer().unwrap().read_all().unwrap();
    let clock = index.clock().map(|clock| (clock.first, clock.latest));
    assert_eq!((index.events(), index.ticks(), clock), (4, 160, Some((5, 9))));
    assert_eq!(index.trailer(), Some(TRAILER));
}
