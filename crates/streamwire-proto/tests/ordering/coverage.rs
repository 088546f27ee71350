//! Counts what the runs did, so that a generator that has stopped reaching something fails the test.

use streamwire_proto::route::{Memory, Path, Reason, Target};
use streamwire_proto::schedule::{Form, Order};
use streamwire_proto::step::Signal;

use crate::program::{MEMORIES, Verb};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Inline,
    Transmitted,
    Offered,
    Pushed,
}

/// Which of the envelope and the receive was there first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Unexpected,
    Posted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// With the sender's memory and the receiver's.
    Met(Way, Found, Memory, Memory),
    Path(Path),
    Target(Target),
    Form(Form),
    Chunked(Signal),
    Ranks(usize),
    Wildcard {
        source: bool,
        tag: bool,
    },
    Exchange,
    ToSelf,
    SpareCapacity,
    FrozenLength,
    SenderHelped,
}

/// Everything that can happen under this setting.
pub fn possible(strict: bool) -> Vec<Event> {
    let mut events = vec![Event::Exchange, Event::ToSelf, Event::SpareCapacity, Event::FrozenLength];
    for (send, recv) in MEMORIES.into_iter().flat_map(|send| MEMORIES.map(|recv| (send, recv))) {
        for found in [Found::Unexpected, Found::Posted] {
            let pushed = found == Found::Posted && recv == Memory::Device;
            let ways = [Way::Transmitted, if pushed { Way::Pushed } else { Way::Offered }];
            let ways = ways.into_iter().chain((send != Memory::Device).then_some(Way::Inline));
            events.extend(ways.map(|way| Event::Met(way, found, send, recv)));
        }
    }
    for order in [Order::Host, Order::CpuStream, Order::CudaStream] {
        events.extend([false, true].map(|blocking| Event::Form(Form { order, blocking })));
    }
    events.extend(
        [(true, false), (false, true), (true, true)].map(|(source, tag)| Event::Wildcard { source, tag }),
    );
    events.extend([Signal::Ready, Signal::Done, Signal::Relay].map(Event::Chunked));
    events.extend([2, 3, 4, 5].map(Event::Ranks));
    events.extend([Path::Inline, Path::Staged(Reason::OtherHost)].map(Event::Path));
    events.push(Event::Target(Target::HostLanding));
    if strict {
        events.push(Event::Path(Path::Staged(Reason::Strict)));
    } else {
        use Reason::{Eager, MappingLimit, MixedMemory, NoPeerAccess, NoSingleCopy, NoSm, NotExportable};
        let reasons = [Eager, NoSingleCopy, NoPeerAccess, NoSm, NotExportable, MappingLimit, MixedMemory];
        events.extend(reasons.map(|reason| Event::Path(Path::Staged(reason))));
        events.extend([Target::Buffer, Target::DeviceLanding].map(Event::Target));
        events.extend([Event::Path(Path::Direct), Event::SenderHelped]);
    }
    events
}

#[derive(Default)]
pub struct Coverage(Vec<(Event, usize)>);

impl Coverage {
    fn add(&mut self, event: Event) {
        match self.0.iter_mut().find(|(known, _)| *known == event) {
            Some((_, count)) => *count += 1,
            None => self.0.push((event, 1)),
        }
    }

    pub fn record(&mut self, world: &World) {
        world.events.iter().for_each(|&event| self.add(event));
        self.add(Event::Ranks(world.ranks.len()));
        for message in &world.program.messages {
            let (source, tag) = (message.pattern.source.is_none(), message.pattern.tag.is_none());
            let events = [
                (source || tag).then_some(Event::Wildcard { source, tag }),
                (message.from == message.to).then_some(Event::ToSelf),
                (message.recv.len > message.send.len).then_some(Event::SpareCapacity),
            ];
            events.into_iter().flatten().for_each(|event| self.add(event));
        }
        let calls = world.program.ranks.iter().flat_map(|rank| &rank.calls);
        calls.filter(|call| matches!(call.verb, Verb::Exchange(_))).for_each(|_| self.add(Event::Exchange));
    }

    pub fn count(&self, event: Event) -> usize {
        self.0.iter().find(|(known, _)| *known == event).map_or(0, |&(_, count)| count)
    }
}
