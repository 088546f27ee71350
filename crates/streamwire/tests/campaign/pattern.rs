//! The bytes of messages.

/// Bytes that differ with their position and with `seed`.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed.wrapping_mul(0xd6e8_feb8_6659_fd93)).fill(&mut bytes);
    bytes
}

/// `what` says what it means if they differ.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}: the lengths differ");
    if actual != expected {
        let wrong: Vec<_> = (0..actual.len()).filter(|&index| actual[index] != expected[index]).collect();
        let (count, first, last, len) = (wrong.len(), wrong[0], wrong[wrong.len() - 1], actual.len());
        let (is, due) = (actual[first], expected[first]);
        panic!("{what}: {count} of {len} bytes differ, from {first} ({is:#x}, not {due:#x}) to {last}");
    }
}
