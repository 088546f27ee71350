//! The header of an active message: who sent it and the proof, its number, and some frames. The message's bytes
//! belong to the last frame.

use smallvec::SmallVec;

use crate::link::frame::{Frame, HEADER};
use crate::status::JobId;

/// The most frames in a packet. Their header then fits the smallest segment of any of UCX's transports.
pub(super) const FRAMES: usize = 8;
const PREAMBLE: usize = 4 + 8 + size_of::<Token>();

/// What the members of one job know. It never crosses UCX.
#[derive(Clone, Copy)]
pub(crate) struct JobKey([u8; 32]);

impl JobKey {
    pub fn new(secret: &[u8], nonce: [u64; 4]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("streamwire job key");
        Self(hasher.update(bytemuck::bytes_of(&nonce)).update(secret).finalize().into())
    }

    /// Lets ranks see that they have the same key, and tells nothing of it.
    pub fn fingerprint(&self) -> u32 {
        self.token(u32::MAX, u32::MAX).0 as u32
    }

    /// The job's public name, which tells nothing of the key either.
    pub fn id(&self) -> JobId {
        JobId(self.token(u32::MAX, 0).0 as u32)
    }

    /// What proves a packet to be from `source`, to `destination`, in this job.
    pub(super) fn token(&self, source: u32, destination: u32) -> Token {
        let hash = blake3::keyed_hash(&self.0, bytemuck::bytes_of(&[source, destination]));
        Token(bytemuck::pod_read_unaligned(&hash.as_bytes()[..size_of::<Token>()]))
    }
}

/// One integer, so that a comparison takes the same time wherever two differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Token(u128);

pub(super) type Frames = SmallVec<[Frame; 2]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Packet {
    pub source: u32,
    /// Counts the packets between two ranks, because UCX may deliver them out of order.
    pub number: u64,
    pub token: Token,
    pub frames: Frames,
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(PREAMBLE + HEADER * self.frames.len());
        bytes.extend(self.source.to_le_bytes());
        bytes.extend(self.number.to_le_bytes());
        bytes.extend(self.token.0.to_le_bytes());
        self.frames.iter().for_each(|frame| bytes.extend(frame.encode()));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (source, bytes) = bytes.split_first_chunk()?;
        let (number, bytes) = bytes.split_first_chunk()?;
        let (token, bytes) = bytes.split_first_chunk()?;
        let frames = bytes.chunks(HEADER).map(|frame| Frame::decode(frame).map(|(frame, _)| frame));
        Some(Self {
            source: u32::from_le_bytes(*source),
            number: u64::from_le_bytes(*number),
            token: Token(u128::from_le_bytes(*token)),
            frames: (1..=FRAMES).contains(&frames.len()).then(|| frames.collect::<Option<_>>())??,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frames() -> impl Strategy<Value = Frames> {
        let frame = (0..32u64, any::<[u64; HEADER / 8 - 1]>()).prop_filter_map("a code", |(code, fields)| {
            Frame::decode(bytemuck::cast_slice(&[&[code], &fields[..]].concat())).map(|(frame, _)| frame)
        });
        prop::collection::vec(frame, 1..=FRAMES).prop_map(Frames::from_vec)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_packet_is_refused_or_is_another_packet(
            (source, number, token, frames) in (any::<u32>(), any::<u64>(), any::<u128>(), frames()),
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
            cut in prop::option::of(any::<prop::sample::Index>()),
        ) {
            let packet = Packet { source, number, token: Token(token), frames };
            let mut bytes = packet.encode();
            prop_assert_eq!(Packet::decode(&bytes), Some(packet));
            let len = bytes.len();
            damage.iter().for_each(|(at, byte)| bytes[at.index(len)] = *byte);
            bytes.truncate(cut.map_or(len, |at| at.index(len)));
            if let Some(other) = Packet::decode(&bytes) {
                prop_assert_eq!(other.encode().len(), bytes.len());
                prop_assert_eq!(&other.encode()[..PREAMBLE], &bytes[..PREAMBLE]);
            }
        }

        #[test]
        fn noise_is_no_packet(bytes in prop::collection::vec(any::<u8>(), 0..600)) {
            prop_assert_eq!(Packet::decode(&bytes), None);
        }
    }

    #[test]
    fn a_token_serves_one_direction_of_one_pair_in_one_job() {
        let token = |secret: &str, nonce, source, destination| {
            JobKey::new(secret.as_bytes(), [nonce; 4]).token(source, destination)
        };
        assert_eq!(token("a", 1, 0, 1), token("a", 1, 0, 1));
        for other in [token("b", 1, 0, 1), token("a", 2, 0, 1), token("a", 1, 1, 0), token("a", 1, 0, 2)] {
            assert_ne!(token("a", 1, 0, 1), other);
        }
    }
}
