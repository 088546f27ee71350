//! Chunks and pieces cover a message exactly.

use proptest::prelude::*;
use streamwire_proto::slot::UP;
use streamwire_proto::step::{MAX_CHUNKS, Pieces, Span, chunks, slices};

use crate::seeded;

/// Every magnitude up to 2^`bits`, with the neighbours of round numbers, where off-by-one errors live.
fn length(bits: u32) -> impl Strategy<Value = u64> {
    prop_oneof![
        1 => Just(0),
        8 => (0..=bits).prop_flat_map(|bits| 0..=1u64 << bits),
        8 => (1..=32u64, 0..=bits - 5, 0..3u64).prop_map(|(count, shift, nudge)| (count << shift) + nudge - 1),
    ]
}

/// Where the spans end, if each begins where the one before it ends.
fn end_of(spans: impl IntoIterator<Item = Span>) -> Option<u64> {
    spans.into_iter().try_fold(0, |end, span| (span.offset == end).then_some(end + span.len))
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn chunks_tile_the_message_under_rising_flag_values(len in length(50), spare in length(50)) {
        for whole in [len, len + spare] {
            let (spans, values): (Vec<_>, Vec<_>) = chunks(len, whole).unzip();
            prop_assert!((1..=MAX_CHUNKS).contains(&(spans.len() as u64)));
            prop_assert!(spans.iter().all(|span| span.len > 0) || (len == 0 && spans.len() == 1));
            prop_assert_eq!(end_of(spans), Some(len));
            prop_assert!(values[0] > 0 && values.is_sorted_by(|one, next| one < next));
            prop_assert_eq!(values.last(), Some(&UP));
        }
    }

    /// A receive without kernels queues the chunks of its capacity before it knows the message's length.
    #[test]
    fn a_flag_value_means_the_same_bytes_to_a_longer_receive(len in length(40), spare in length(40)) {
        let capacity = len + spare;
        for (sent, received) in chunks(len, capacity).zip(chunks(capacity, capacity)) {
            prop_assert!(sent == received || (sent.1 == UP && sent.0.offset == received.0.offset));
        }
    }

    #[test]
    fn no_flag_value_promises_more_bytes_to_one_end_than_to_the_other(len in length(24)) {
        let cuts = [slices(len).collect::<Vec<_>>(), chunks(len, len).collect()];
        prop_assert_eq!(end_of(cuts[0].iter().map(|(span, _)| *span)), Some(len));
        for (raised, awaited) in [(0, 0), (0, 1), (1, 0)] {
            for (written, value) in &cuts[raised] {
                let mut admitted = cuts[awaited].iter().filter(|(_, wanted)| wanted <= value);
                prop_assert!(admitted.all(|(read, _)| read.range().end <= written.range().end));
            }
        }
    }

    #[test]
    fn pieces_tile_the_message_wherever_the_two_ends_meet(len in length(35), meeting in any::<u64>()) {
        let pieces = Pieces::of(len);
        let by_front = meeting % (pieces.count() + 1);
        let front = (0..by_front).map(|taken| pieces.nth(taken, true));
        let back = (0..pieces.count() - by_front).map(|taken| pieces.nth(taken, false));
        let spans: Vec<_> = front.chain(back.rev()).collect();
        prop_assert!(spans.iter().all(|span| (1..=2 << 20).contains(&span.len)));
        prop_assert_eq!(end_of(spans), Some(len));
    }
}

#[test]
fn a_message_past_4_gib_takes_all_sixteen_chunks() {
    let len = (1 << 32) + 1;
    assert_eq!(chunks(len, len).count(), 16);
    assert_eq!(end_of(chunks(len, len).map(|(span, _)| span)), Some(len));
    let pieces = Pieces::of(len);
    assert_eq!(end_of((0..pieces.count()).map(|taken| pieces.nth(taken, true))), Some(len));
}
