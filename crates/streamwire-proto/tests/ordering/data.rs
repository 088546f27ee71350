//! Tracks which of a message's bytes are where, and refuses any copy that would corrupt them.

use streamwire_proto::route::{Memory, Target};
use streamwire_proto::step::Span;

use crate::program::{Message, Op};

/// A rule that the run broke.
pub type Fault = String;

/// Returns a [`Fault`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use ensure;

/// The memory that one message may pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    SendBuffer,
    SendBounce,
    /// A staged window, or the payload of an envelope.
    Staging,
    DeviceLanding,
    /// The host landing too.
    RecvBounce,
    RecvBuffer,
}

impl Area {
    pub fn buffer(op: Op) -> Self {
        if op.is_send() { Self::SendBuffer } else { Self::RecvBuffer }
    }

    pub fn bounce(op: Op) -> Self {
        if op.is_send() { Self::SendBounce } else { Self::RecvBounce }
    }

    pub fn target(target: Target) -> Self {
        match target {
            Target::Buffer => Self::RecvBuffer,
            Target::DeviceLanding => Self::DeviceLanding,
            Target::HostLanding => Self::RecvBounce,
        }
    }
}

struct Block {
    memory: Memory,
    len: u64,
    /// A user's buffer may be touched only from when its stream reaches the call until the call completes.
    accessible: bool,
    /// The message's bytes that it holds. The spans are disjoint.
    filled: Vec<Span>,
}

impl Block {
    fn held(&self, span: Span) -> u64 {
        let end = |span: Span| span.offset + span.len;
        self.filled
            .iter()
            .map(|&part| end(part).min(end(span)).saturating_sub(part.offset.max(span.offset)))
            .sum()
    }
}

pub struct Data {
    len: u64,
    blocks: [Option<Block>; 6],
    /// The receive's copies were queued before its length was known, so they may run past the message.
    pub frozen: bool,
    /// Bytes of the message copied so far, over all hops.
    pub copied: u64,
}

impl Data {
    pub fn new(message: &Message) -> Self {
        let len = message.send.len;
        let mut data = Self { len, blocks: Default::default(), frozen: false, copied: 0 };
        let buffer = |memory, len, filled| Some(Block { memory, len, accessible: false, filled });
        data.blocks[Area::SendBuffer as usize] = buffer(message.send.memory, len, vec![data.whole()]);
        data.blocks[Area::RecvBuffer as usize] = buffer(message.recv.memory, message.recv.len, vec![]);
        data
    }

    pub fn whole(&self) -> Span {
        Span { offset: 0, len: self.len }
    }

    pub fn allocate(&mut self, area: Area, memory: Memory, len: u64) {
        self.blocks[area as usize] = Some(Block { memory, len, accessible: true, filled: vec![] });
    }

    fn block(&mut self, area: Area) -> Result<&mut Block, Fault> {
        self.blocks[area as usize].as_mut().ok_or_else(|| format!("there is no {area:?}"))
    }

    pub fn len(&mut self, area: Area) -> Result<u64, Fault> {
        Ok(self.block(area)?.len)
    }

    pub fn has_arrived(&self) -> bool {
        self.blocks[Area::RecvBuffer as usize]
            .as_ref()
            .is_some_and(|block| block.held(self.whole()) == self.len)
    }

    /// The user's earlier work on the buffer is over.
    pub fn lend(&mut self, op: Op) -> Result<(), Fault> {
        self.block(Area::buffer(op))?.accessible = true;
        Ok(())
    }

    /// The user's later work on the buffer begins.
    pub fn take_back(&mut self, op: Op) -> Result<(), Fault> {
        ensure!(op.is_send() || self.has_arrived(), "{op:?} completed without its message");
        self.block(Area::buffer(op))?.accessible = false;
        Ok(())
    }

    /// Copies with a processor that cannot touch `foreign` memory.
    pub fn copy(&mut self, from: Area, to: Area, span: Span, foreign: Memory) -> Result<(), Fault> {
        for area in [from, to] {
            let block = self.block(area)?;
            ensure!(block.memory != foreign, "the wrong processor touched {area:?} in {foreign:?} memory");
            ensure!(span.offset + span.len <= block.len, "{span:?} overruns {area:?}");
            ensure!(block.accessible, "{area:?} was touched while it was the user's");
        }
        let part = Span { len: span.len.min(self.len.saturating_sub(span.offset)), ..span };
        ensure!(part == span || (self.frozen && to == Area::RecvBuffer), "{span:?} runs past the message");
        ensure!(
            self.block(from)?.held(part) == part.len,
            "{span:?} of {from:?} was read before it was written"
        );
        let destination = self.block(to)?;
        ensure!(destination.held(part) == 0, "{span:?} of {to:?} was written twice");
        destination.filled.push(part);
        self.copied += part.len;
        Ok(())
    }
}
