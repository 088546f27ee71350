//! What a message is matched by.

/// The address on a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Keeps unrelated traffic apart, such as a barrier's from the user's.
    pub context: u32,
    /// The sending rank.
    pub source: u32,
    /// The sender's tag.
    pub tag: u32,
}

impl Key {
    /// The four patterns that accept this key, by [kind](Pattern::kind).
    pub(crate) fn patterns(self) -> [Pattern; KINDS] {
        let (context, source, tag) = (self.context, Some(self.source), Some(self.tag));
        [(source, tag), (None, tag), (source, None), (None, None)].map(|(source, tag)| Pattern {
            context,
            source,
            tag,
        })
    }
}

/// How many ways there are to place wildcards.
pub(crate) const KINDS: usize = 4;

/// What a receive accepts. `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// See [`Key::context`].
    pub context: u32,
    /// The rank to receive from.
    pub source: Option<u32>,
    /// The tag to receive.
    pub tag: Option<u32>,
}

impl Pattern {
    /// Whether a message with this key may be received.
    pub fn accepts(self, key: Key) -> bool {
        self.context == key.context
            && self.source.is_none_or(|source| source == key.source)
            && self.tag.is_none_or(|tag| tag == key.tag)
    }

    /// Which wildcards it has, as a number below [`KINDS`]. None is 0.
    pub(crate) fn kind(self) -> usize {
        usize::from(self.source.is_none()) | usize::from(self.tag.is_none()) << 1
    }

    /// Which of `bins` lists holds this pattern, where `bins` is a power of two. Consecutive tags never collide.
    pub(crate) fn bin(self, bins: usize) -> usize {
        let (source, tag) = (self.source.unwrap_or(u32::MAX), self.tag.unwrap_or(u32::MAX));
        let origin = (u64::from(self.context) << 32 | u64::from(source)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let tag = tag ^ (tag >> 16).wrapping_mul(0x9e37);
        ((origin >> 40) as usize).wrapping_add(tag as usize) & (bins - 1)
    }
}
