//! What two ranks tell each other over a socket or the network. Some frames carry bytes after them.

/// The length of an encoded frame.
pub(crate) const HEADER: usize = 7 * 8;
/// The most bytes that follow one over a socket.
pub(crate) const PAYLOAD: usize = 64 << 10;

macro_rules! frames {
    ($($(#[$doc:meta])* $code:literal $name:ident { $($field:ident),* })+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Frame { $($(#[$doc])* $name { $($field: u64),* }),+ }

        impl Frame {
            pub fn encode(self) -> [u8; HEADER] {
                let mut words = [0u64; HEADER / 8];
                match self {
                    $(Self::$name { $($field),* } => {
                        let fields = [$code, $($field),*];
                        words[..fields.len()].copy_from_slice(&fields);
                    })+
                }
                bytemuck::cast(words)
            }

            pub fn decode(packet: &[u8]) -> Option<(Self, &[u8])> {
                let (header, payload) = packet.split_first_chunk::<HEADER>()?;
                let mut words = bytemuck::cast::<_, [u64; HEADER / 8]>(*header).into_iter();
                let frame = match words.next()? {
                    $($code => Self::$name { $($field: words.next()?),* },)+
                    _ => return None,
                };
                Some((frame, payload))
            }
        }
    };
}

frames! {
    /// Each side's first frame on a socket, with the descriptor of its shared memory.
    1 Hello { rank, can_read }
    /// The sender makes no more calls. When its socket closes after this, it has not died.
    2 Closing {}
    /// Asks for a device export to be unmapped.
    3 Unmap { id }
    /// Confirms that.
    4 Unmapped { id }
    /// A range of the sender's shared memory file is given up.
    5 Released { start }
    /// A note about a persistent pair follows.
    6 Note {}
    /// Asks for the descriptors of a device export that is a span.
    7 WantChunks { id, request }
    /// The next of them, with the length of its chunk. Without a descriptor, the export is withdrawn.
    8 Chunk { request, len }
    /// A note about an attachment of a region follows.
    19 RegionNote { region, attachment }
    /// A table of this length follows, of pieces of a region, and for a put their bytes. `signal` counts from one.
    20 Access { region, attachment, number, kind, signal, table }
    /// The accesses up to that one have been served. The bytes of a get follow.
    21 Answer { attachment, number }
    /// Asks for an account of the rank's waits. With `alarms`, the sender is going to print it.
    22 Survey { number, alarms }
    /// The next piece of that account follows.
    23 Account { number, is_last }

    // Over the network alone. `count` and `bytes` are always those of `Received`.
    /// The sender is alive.
    9 Beat {}
    /// The sender has left, by closing if `in_order`, or has heard that the receiver has. It takes no more frames.
    10 Goodbye { in_order }
    /// A short message follows, unless it has failed.
    11 Whole { context, tag, failed, count, bytes }
    /// Announces a message, whose pieces are fetched if they are offered.
    12 Envelope { context, tag, len, offered, count, bytes }
    /// A send of this length has been captured, as the sender's persistent request of this number.
    13 Captured { context, tag, len, request, count, bytes }
    /// The next piece of a message follows. The last three frames have numbered the messages from one.
    14 Bytes { number, offset }
    /// That message will not be completed.
    15 Failed { number, cause }
    /// So many messages have met their receives since the job began, with this share of `staging_limit`.
    16 Received { count, bytes }
    /// The sender is at a limit, and waits for that to change.
    17 Ask {}
    /// These units of a round, for the receiver's persistent request of this number. Their bytes follow.
    18 Part { request, start, end }
    /// The sender's process is exiting, and waits to hear that all its frames have come.
    24 Confirm {}
    25 Confirmed {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_read_back_and_junk_does_not() {
        let frame = Frame::Envelope {
            context: 2,
            tag: u32::MAX.into(),
            len: 5 << 30,
            offered: 1,
            count: 3,
            bytes: 4,
        };
        let packet = [&frame.encode()[..], b"tail"].concat();
        assert_eq!(Frame::decode(&packet), Some((frame, &b"tail"[..])));
        assert_eq!(Frame::decode(&packet[..HEADER - 1]), None);
        assert_eq!(Frame::decode(&[0xff; HEADER]), None);
    }
}
