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
    /// Which of `bins` lists holds this key. Consecutive tags of one sender never collide.
    pub(crate) fn bin(self, bins: usize) -> usize {
        let origin =
            (u64::from(self.context) << 32 | u64::from(self.source)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let tag = self.tag ^ (self.tag >> 16).wrapping_mul(0x9e37);
        ((origin >> 40) as usize).wrapping_add(tag as usize) % bins
    }
}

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

    /// The one key that is accepted, if there is no wildcard.
    pub fn exact(self) -> Option<Key> {
        Some(Key { context: self.context, source: self.source?, tag: self.tag? })
    }
}
