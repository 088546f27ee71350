//! The data that the benchmarks move, and the check of what arrives.

use crate::Result;

/// Spreads every bit of `value` over the result (the finaliser of SplitMix64).
pub fn scramble(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// Bytes that are never zero, and depend on their offset, their sender and the pass.
#[derive(Clone, Copy)]
pub struct Pattern(u64);

impl Pattern {
    pub fn new(sender: usize, pass: u64) -> Self {
        Self(scramble((pass << 16) + sender as u64 + 1))
    }

    /// Another for each of a rank's calling threads.
    pub fn of_caller(self, caller: u32) -> Self {
        Self(scramble(self.0 ^ u64::from(caller)))
    }

    pub fn word(self, index: usize) -> [u8; 8] {
        (scramble(self.0.wrapping_add(index as u64)) | 0x0101_0101_0101_0101).to_le_bytes()
    }

    pub fn fill(self, bytes: &mut [u8]) {
        self.fill_from(0, bytes);
    }

    /// Writes the part that begins at word `first`.
    pub fn fill_from(self, first: usize, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        words.iter_mut().zip(first..).for_each(|(word, index)| *word = self.word(index));
        rest.copy_from_slice(&self.word(first + words.len())[..rest.len()]);
    }

    /// Fails unless `bytes` are the pattern, with the first of them incremented `touches` times.
    pub fn check(self, bytes: &[u8], touches: u32) -> Result<()> {
        self.check_from(0, bytes, touches)
    }

    /// The same for the part that begins at word `first`.
    pub fn check_from(self, first: usize, bytes: &[u8], touches: u32) -> Result<()> {
        for (chunk, index) in bytes.chunks(8).zip(first..) {
            let mut word = self.word(index);
            if index == 0 {
                word[0] = word[0].wrapping_add(touches as u8);
            }
            if chunk == word {
                continue;
            }
            if let Some(at) = chunk.iter().zip(word).position(|(&found, sent)| found != sent) {
                let (offset, found, sent) = (8 * index + at, chunk[at], word[at]);
                return Err(format!("wrong data: byte {offset} is {found:#04x}, not {sent:#04x}").into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(pattern: Pattern, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        pattern.fill(&mut bytes);
        bytes
    }

    #[test]
    fn any_flipped_bit_is_found_and_located() {
        let pattern = Pattern::new(0, 0);
        for len in [1, 7, 8, 9, 35] {
            let mut data = bytes(pattern, len);
            assert!(!data.contains(&0) && pattern.check(&data, 0).is_ok());
            for (offset, bit) in (0..len).flat_map(|offset| (0..8).map(move |bit| (offset, bit))) {
                data[offset] ^= 1 << bit;
                let error = pattern.check(&data, 0).unwrap_err().to_string();
                assert!(error.contains(&format!("byte {offset} ")), "{error}");
                data[offset] ^= 1 << bit;
            }
        }
    }

    #[test]
    fn a_part_is_that_of_the_whole() {
        let (pattern, mut part) = (Pattern::new(0, 0), [0; 19]);
        pattern.fill_from(2, &mut part);
        assert_eq!(part, bytes(pattern, 35)[16..]);
        assert!(pattern.check_from(2, &part, 7).is_ok() && pattern.check_from(1, &part, 0).is_err());
    }

    #[test]
    fn stale_misdirected_reordered_and_missing_data_fail() {
        let pattern = Pattern::new(1, 5);
        let mut reordered = bytes(pattern, 32);
        reordered.rotate_left(16);
        for wrong in [bytes(Pattern::new(1, 4), 32), bytes(Pattern::new(3, 5), 32), reordered, vec![0; 32]] {
            assert!(pattern.check(&wrong, 0).is_err());
        }
    }

    #[test]
    fn a_message_sent_before_its_last_kernel_fails() {
        let pattern = Pattern::new(0, 1);
        let mut data = bytes(pattern, 16);
        data[0] = data[0].wrapping_add(249);
        assert!(pattern.check(&data, 249).is_ok());
        assert!(pattern.check(&data, 250).is_err());
    }
}
