//! Matches each send and receive, routes it and gives it a plan, as the library does.

use streamwire_proto::board::{Board, Locked, Receiver};
use streamwire_proto::plan::{Plan, Worker};
use streamwire_proto::ring::{Body, Envelope, INLINE_LIMIT};
use streamwire_proto::route::{Memory, Offer, Path, Reach, Reason, Target, through};
use streamwire_proto::schedule::Order;
use streamwire_proto::step::delivered;

use crate::coverage::{Event, Found, Way};
use crate::data::{Area, Fault, ensure};
use crate::program::{Call, Message, Op, Verb};
use crate::world::{Channel, Inbox, World};

/// A sender's match, or a receiver's drain and post, is one move of the simulator, so the lock is always free.
fn lock(board: &Board, rank: usize) -> Locked<'_> {
    board.try_lock(rank as u32).expect("the lock is free between moves")
}

impl Channel {
    fn push(&mut self, index: usize, envelope: &Envelope) {
        let payload = if envelope.body == Body::Inline { envelope.len as usize } else { 0 };
        self.producer.room(&self.ring, u64::MAX).expect("programs are shorter than a ring");
        self.producer.push(&self.ring, envelope, &[0; INLINE_LIMIT][..payload]);
        self.in_ring.push_back(index);
    }
}

/// The sender's side.
impl World<'_> {
    pub fn send(&mut self, index: usize, call: &Call) -> Result<(), Fault> {
        let Message { from, to, key, send: mut local, .. } = self.program.messages[index];
        let (policy, reach) = (self.program.policy, self.program.reach(from, to));
        let Inbox { board, channels, .. } = &mut self.fabric.0[to];
        let (channel, transfer) = (&mut channels[from], &mut self.transfers[index]);
        let envelope = |body, path, claim| Envelope { key, len: local.len, body, path, claim };

        let plan = if call.lane.order() == Order::Host
            && local.memory != Memory::Device
            && policy.inlines(reach, local.len)
        {
            transfer.data.allocate(Area::Staging, Memory::Pageable, local.len);
            transfer.window = Some(Area::Staging);
            transfer.data.copy(Area::SendBuffer, Area::Staging, transfer.data.whole(), Memory::Device)?;
            channel.push(index, &envelope(Body::Inline, Path::Inline, None));
            Plan::default()
        } else if let Err(reason) = reach.shared {
            let offer = Offer { memory: Memory::Pageable, path: Path::Staged(reason) };
            transfer.data.allocate(Area::Staging, offer.memory, local.len);
            (transfer.window, transfer.offer) = (Some(Area::Staging), Some(offer));
            channel.in_flight.push_back((index, envelope(Body::Offered(index as u32), offer.path, None)));
            Plan::transmit(local.memory, local.len)
        } else {
            let locked = lock(board, from);
            let found = locked.look_ahead(&channel.ring, &mut channel.producer, key);
            let claim = found.map(|(entry, _)| entry).inspect(|&entry| locked.claim(entry));
            ensure!(claim.is_none_or(|entry| entry as usize == index), "Send({index}) claimed {claim:?}");
            if let Some((_, Receiver::Expects(slot))) = found {
                ensure!(slot as usize == index, "Send({index}) was shown slot {slot}");
                let (target, path) = policy.target(local, transfer.landings.ok_or("there are no landings")?);
                let writable = self.program.reach(to, from).device_write.is_ok();
                ensure!(target == Target::HostLanding || writable, "{target:?} is out of reach");
                let lent = self.program.messages[index].recv.lendable.is_ok();
                ensure!(target != Target::Buffer || lent, "the receive's buffer cannot be lent");
                transfer.window = Some(Area::target(target));
                self.events.push(Event::Target(target));
                channel.push(index, &envelope(Body::Pushed, path, claim));
                Plan::push(local.memory, local.len, target, transfer.data.len(Area::target(target))?)
            } else {
                if from == to && claim.is_none() && matches!(call.verb, Verb::Blocking(_)) {
                    local.lendable = Err(Reason::ToSelf);
                }
                let offer = policy.offer(reach, local, claim.is_some());
                let direct = offer.path == Path::Direct;
                ensure!(can_read(reach, offer.memory), "{offer:?} is out of reach");
                ensure!(!direct || local.lendable.is_ok(), "the send's buffer cannot be lent");
                if !direct {
                    transfer.data.allocate(Area::Staging, offer.memory, local.len);
                }
                transfer.window = Some(if direct { Area::SendBuffer } else { Area::Staging });
                transfer.offer = Some(offer);
                channel.push(index, &envelope(Body::Offered(index as u32), offer.path, claim));
                Plan::offer(local.memory, local.len, offer)
            }
        };
        let state = &mut self.ops[Op::Send(index).index()];
        (state.plan, state.matched) = (plan, true);
        Ok(())
    }

    /// A link that shares no memory brings its oldest envelope, which then waits to be matched like an inline one.
    pub fn arrive(&mut self, from: usize, to: usize) -> bool {
        let channel = &mut self.fabric.0[to].channels[from];
        channel.in_flight.pop_front().map(|(index, envelope)| channel.push(index, &envelope)).is_some()
    }
}

fn can_read(reach: Reach, memory: Memory) -> bool {
    match memory {
        Memory::Pageable => reach.pageable.is_ok(),
        Memory::Shared => reach.shared.is_ok(),
        Memory::Device => reach.device_read.is_ok(),
    }
}

/// The receiver's side. A receive's entry and slot are both numbered like its message.
impl World<'_> {
    pub fn receive(&mut self, index: usize) -> Result<(), Fault> {
        let Message { to, pattern, recv: local, .. } = self.program.messages[index];
        // Only the rings that the board's rules demand, so that the others stay as stale as they may be.
        for from in self.possible_senders(index) {
            while self.drain_one(from, to)? {}
        }
        let unexpected = &mut self.fabric.0[to].unexpected;
        if let Some((position, _)) = unexpected.find(pattern) {
            let found = unexpected.remove(position);
            ensure!(found == index, "Recv({index}) found message {found}");
            return self.accept(index, Found::Unexpected);
        }
        let receiver = if local.memory == Memory::Device {
            self.open_landings(index);
            Receiver::Expects(index as u32)
        } else {
            Receiver::Fetches { attended: false }
        };
        lock(&self.fabric.0[to].board, to).post(index as u32, pattern, receiver);
        Ok(())
    }

    fn possible_senders(&self, index: usize) -> std::ops::Range<usize> {
        let source = self.program.messages[index].pattern.source;
        source.map_or(0..self.ranks.len(), |source| source as usize..source as usize + 1)
    }

    fn open_landings(&mut self, index: usize) {
        let Message { to, recv: local, .. } = self.program.messages[index];
        let reaches = self.possible_senders(index).map(|from| self.program.reach(to, from));
        let landings = self.program.policy.landings(reaches.fold(Reach::FULL, Reach::and), local);
        let transfer = &mut self.transfers[index];
        transfer.landings = Some(landings);
        transfer.data.allocate(Area::RecvBounce, Memory::Shared, landings.host);
        if let Some(len) = landings.device {
            transfer.data.allocate(Area::DeviceLanding, Memory::Device, len);
        }
        self.ops[Op::Recv(index).index()].plan = if self.program.ranks[to].no_sm {
            Plan::expect_in_host_landing(local.len, landings.host)
        } else {
            Plan::expect(landings)
        };
    }

    pub fn drain_one(&mut self, from: usize, to: usize) -> Result<bool, Fault> {
        let Inbox { board, channels, unexpected } = &mut self.fabric.0[to];
        let channel = &mut channels[from];
        let Some(envelope) = channel.ring.front(from as u32) else { return Ok(false) };
        let index = channel.in_ring.pop_front().ok_or("an envelope came from nowhere")?;
        let locked = lock(board, to);
        let entry = locked.take(&envelope);
        channel.ring.pop();
        drop(locked);
        self.transfers[index].envelope = Some(envelope);
        match entry {
            None => unexpected.push(envelope.key, index),
            Some(entry) => {
                ensure!(entry as usize == index, "message {index} went to Recv({entry})");
                self.accept(index, Found::Posted)?;
            }
        }
        Ok(true)
    }

    /// Joins a receive to its envelope.
    fn accept(&mut self, index: usize, found: Found) -> Result<(), Fault> {
        let Message { from, to, send, recv: local, .. } = self.program.messages[index];
        let Envelope { len, body, mut path, .. } = self.transfers[index].envelope.ok_or("no envelope")?;
        let way = match body {
            Body::Inline => Way::Inline,
            Body::Offered(_) if self.program.reach(from, to).shared.is_err() => Way::Transmitted,
            Body::Offered(_) => Way::Offered,
            Body::Pushed => Way::Pushed,
            Body::Failed | Body::Captured(_) => return Err("no such envelope is sent here".into()),
        };
        if local.memory == Memory::Device && (found == Found::Posted || way == Way::Inline) {
            if found == Found::Unexpected {
                self.open_landings(index);
            }
            self.land(index, way, len)?;
        } else {
            ensure!(way != Way::Pushed, "message {index} was pushed to a receive without landings");
            let transfer = &mut self.transfers[index];
            transfer.data.allocate(Area::RecvBounce, Memory::Shared, len);
            let plan = transfer.offer.map_or(Plan::unpack(len), |offer| {
                path = through(offer.path, local.memory, offer.memory);
                Plan::fetch(local.memory, len, offer)
            });
            // The receiver's call is over, and no other thread may submit GPU work.
            let cpu_only = plan == Plan { worker: Worker::Cpu, cpu: plan.cpu.clone(), ..Plan::default() };
            ensure!(found == Found::Unexpected || cpu_only, "a posted Recv({index}) was given {plan:?}");
            self.ops[Op::Recv(index).index()].plan = plan;
        }
        self.ops[Op::Recv(index).index()].matched = true;
        self.transfers[index].path = Some(path);
        self.events.extend([Event::Path(path), Event::Met(way, found, send.memory, local.memory)]);
        Ok(())
    }

    /// Does the receiving CPU's part for a receive with landings.
    fn land(&mut self, index: usize, way: Way, len: u64) -> Result<(), Fault> {
        let (state, transfer) = (&mut self.ops[Op::Recv(index).index()], &mut self.transfers[index]);
        if self.program.ranks[self.program.messages[index].to].no_sm {
            if state.finish_queued {
                self.events.push(Event::FrozenLength);
            } else {
                state.plan = Plan::expect_in_host_landing(len, transfer.data.len(Area::RecvBounce)?);
            }
        }
        match way {
            Way::Inline => {
                transfer.data.copy(Area::Staging, Area::RecvBounce, transfer.data.whole(), Memory::Device)?;
                transfer.slot.done.raise(delivered(Target::HostLanding, len));
            }
            Way::Transmitted => {
                state.plan.cpu = Plan::forward(len, Target::HostLanding, transfer.data.len(Area::RecvBounce)?)
            }
            Way::Pushed => {}
            Way::Offered => {
                return Err(format!("message {index} was offered to a receive that cannot fetch"));
            }
        }
        Ok(())
    }
}
