//! One producer and one consumer.

use std::rc::Rc;

use loom::cell::Cell;
use streamwire_proto::key::Key;
use streamwire_proto::ring::{Body, CELLS, Envelope, Full, Producer, Ring};
use streamwire_proto::route::Path;

use crate::{poll, spawn};

/// Whole words and partial ones take different code.
const PAYLOADS: [&[u8]; 4] = [b"8 bytes!", b"odd", b"", b"seven.."];

fn envelope(number: usize) -> Envelope {
    let key = Key { context: 10 + number as u32, source: 1, tag: 20 + number as u32 };
    Envelope { key, len: PAYLOADS[number].len() as u64, body: Body::Inline, path: Path::Inline, claim: None }
}

#[test]
fn envelopes_arrive_whole_and_in_order_across_the_wrap() {
    loom::model(|| {
        // Loom never lets a load see a later store, so only a plain cell shows one being reused too early.
        let shared = Rc::new((Ring::default(), [(); CELLS].map(|()| Cell::new(usize::MAX))));
        let sender = spawn(&shared, |(ring, cells)| {
            let mut producer = Producer::default();
            for (number, payload) in PAYLOADS.into_iter().enumerate() {
                poll(|| producer.room(ring, u64::MAX).ok());
                cells[number % CELLS].set(number);
                producer.push(ring, &envelope(number), payload);
            }
        });
        let (ring, cells) = &*shared;
        for (number, payload) in PAYLOADS.into_iter().enumerate() {
            assert_eq!(poll(|| ring.front(1)), envelope(number));
            let mut bytes = vec![0; payload.len()];
            ring.read_front(&mut bytes);
            assert_eq!((&bytes[..], cells[number % CELLS].get()), (payload, number));
            ring.pop();
        }
        sender.join().unwrap();
        assert!(ring.is_empty());
    });
}

#[test]
fn a_producer_is_held_at_the_unreceived_limit_until_a_receive() {
    loom::model(|| {
        let ring = Rc::new(Ring::default());
        let sender = spawn(&ring, |ring| {
            let mut producer = Producer::default();
            assert_eq!(producer.room(ring, 1), Ok(()));
            producer.push(ring, &envelope(0), PAYLOADS[0]);
            poll(|| producer.room(ring, 1).inspect_err(|&full| assert_eq!(full, Full::Unreceived)).ok());
            producer.push(ring, &envelope(1), PAYLOADS[1]);
        });
        poll(|| ring.front(1));
        ring.pop();
        assert!(ring.is_empty(), "taking an envelope is not receiving it");
        ring.count_received();
        assert_eq!(poll(|| ring.front(1)), envelope(1));
        sender.join().unwrap();
    });
}
