//! Messages to send, and checks of what comes back.

use std::time::Duration;

use streamwire::{Buffer, Error, ErrorKind};

use super::Outcome;

/// A length that travels in its envelope.
pub const INLINE: usize = 100;
/// One that is past the inline limit, and within the eager limit.
pub const EAGER: usize = 5000;
/// One that is past the eager limit.
pub const LONG: usize = 100_003;
/// What a buffer holds before it is received into.
pub const BLANK: u8 = 0xa5;
/// The timeout of a call that is meant to run out.
pub const BRIEF: Duration = Duration::from_millis(60);

/// Bytes that differ with their position and with `seed`. The suite's kernels make the same ones.
pub fn pattern(len: usize, seed: u32) -> Vec<u8> {
    let start = seed.wrapping_mul(0x9e37_79b9);
    (0..len as u32).map(|index| (index.wrapping_add(start).wrapping_mul(0x85eb_ca6b) >> 24) as u8).collect()
}

#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let wrong: Vec<_> = (0..actual.len()).filter(|&index| actual[index] != expected[index]).collect();
        let (count, first, last) = (wrong.len(), wrong[0], wrong[wrong.len() - 1]);
        let (is, due) = (actual[first], expected[first]);
        panic!("{count} of {} bytes are wrong, from {first} ({is:#x}, not {due:#x}) to {last}", actual.len());
    }
}

#[track_caller]
pub fn assert_holds(buffer: &Buffer<u8>, seed: u32) -> Outcome {
    assert_same(&buffer.to_vec()?, &pattern(buffer.len(), seed));
    Ok(())
}

#[track_caller]
pub fn assert_blank(buffer: &Buffer<u8>) -> Outcome {
    assert_same(&buffer.to_vec()?, &vec![BLANK; buffer.len()]);
    Ok(())
}

/// Asserts that a call has failed in one of these ways, with a message that contains `names`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, Error>, kinds: &[ErrorKind], names: &str) -> Error {
    let Err(error) = result else { panic!("it succeeded, and should have failed with {kinds:?}") };
    assert!(kinds.contains(&error.kind()), "it should have failed with {kinds:?}, not {error:?}");
    assert!(error.to_string().contains(names), "the error does not name {names:?}: {error:?}");
    error
}

/// Random choices that all ranks make alike.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.below(index + 1)));
    }
}
