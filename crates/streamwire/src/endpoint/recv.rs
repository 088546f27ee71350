//! Matches a receive, or posts it for a sender to find.

use std::sync::Arc;
use std::time::Instant;

use streamwire_proto::board::Receiver;
use streamwire_proto::key::Pattern;
use streamwire_proto::plan::Plan;
use streamwire_proto::ring::Body;
use streamwire_proto::route::{Landings, Memory, Path};
use streamwire_proto::schedule::Order;
use streamwire_proto::slot::Terms;

use super::Endpoint;
use super::block::Cue;
use super::call::Posted;
use super::entry::Entry;
use super::inbox::Message;
use super::op::{Role, Transfer};
use super::state::State;
use super::stock::{Needs, Stall};
use super::vigil::Subject;
use crate::address::Status;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::group::{Group, Numbering};
use crate::interrupt;
use crate::link::prefetch::prefetch;

/// What a receive that comes second needs for its message.
enum Second {
    /// Nothing: it fails, or its CPU does all.
    Plain,
    /// A host landing, from which its GPU takes an inline message.
    Landing(Landings),
    Fetch(Needs),
}

impl Endpoint {
    /// The oldest message that a receive would match now. Waits for one if `blocking`.
    pub fn probe(
        &self,
        what: Operation,
        group: &Option<Arc<Group>>,
        blocking: bool,
        deadline: Option<Instant>,
    ) -> Result<Option<Status>> {
        self.reach_of(group, what.peer, deadline)?;
        let pattern = Pattern { context: what.context, source: what.peer, tag: what.tag };
        self.block_for(
            || Subject::message(&what),
            Cue::Envelope,
            deadline,
            |state| {
                let mut look = || {
                    state.admit(what)?;
                    group.as_ref().map_or(Ok(()), |group| group.check_open(what.call))?;
                    if let Some((_, message)) = state.find_message(self, pattern, false) {
                        return Ok(Some(group.status(message.status())));
                    }
                    // Only with the rings empty is it sure that nothing came before the end.
                    state
                        .silence(self, group, what.peer)
                        .filter(|_| !state.has_mail(self))
                        .map_or(Ok(None), |rank| Err(state.loss(rank)))
                };
                match look() {
                    Ok(None) if blocking => interrupt::is_late(deadline)
                        .then(|| Err(Error::new(ErrorKind::Timeout, "no such message came in time"))),
                    found => Some(found),
                }
            },
        )
    }

    /// Blocks until a probe may have news, or until `deadline`. Unlike one, it takes no failure that is yet to be reported.
    pub fn watch_for(&self, what: Operation, deadline: Instant) {
        let pattern = Pattern { context: what.context, source: what.peer, tag: what.tag };
        self.block_for(Vec::new, Cue::Envelope, Some(deadline), |state| {
            let is_over = state.closing || state.silence(self, &None, what.peer).is_some();
            (is_over || state.unexpected.find(pattern).is_some() || Instant::now() >= deadline).then_some(())
        });
    }

    fn second(&self, entry: &Entry<'_>, message: &Message) -> Result<Second> {
        let (local, envelope) = (entry.local(), &message.envelope);
        Ok(match envelope.body {
            _ if envelope.len > local.len => Second::Plain,
            Body::Inline if local.memory == Memory::Device => {
                Second::Landing(Landings { path: Path::Inline, device: None, host: envelope.len })
            }
            Body::Offered(slot) => {
                let sender = self.sender(envelope);
                sender.memory.as_ref().inspect(|memory| prefetch::<false, _>(memory.slot(slot)));
                let window = message.window(sender)?;
                let needs = entry.needs(&message.fetch_plan(local.memory, &window), envelope.len);
                Second::Fetch(
                    needs.on_device_if(self.goes_gpudirect(envelope.len) && message.could_land_on_device()),
                )
            }
            _ => Second::Plain,
        })
    }
}

impl State {
    /// Changes nothing if it stalls, beyond taking in mail.
    pub fn try_recv(&mut self, endpoint: &Endpoint, entry: &mut Entry<'_>) -> Result<Posted, Stall> {
        let control = endpoint.shared.control();
        if entry.form.order == Order::CudaStream {
            control.progress.set_attentive(true);
        }
        let board = control.board.try_lock(endpoint.rank).ok_or(Stall::Peer)?;
        self.drain(endpoint, &board);
        let pattern = Pattern { context: entry.context, source: entry.what.peer, tag: entry.what.tag };

        let Some((position, message)) = self.find_message(endpoint, pattern, true) else {
            self.check_label(&entry.what)?;
            if let Some(rank) = self.silence(endpoint, &entry.group, pattern.source) {
                return Err(self.loss(rank).into());
            }
            let transfer = match self.as_first(endpoint, entry.local(), false) {
                local if local.memory == Memory::Device => {
                    let mut landings = endpoint.policy.landings(entry.reach, local);
                    // Not for a wildcard, whose sender might be one that would try to map it.
                    if endpoint.goes_gpudirect(local.len)
                        && pattern.source.is_some()
                        && entry.reach.shared.is_err()
                    {
                        landings.device = Some(local.len);
                    }
                    Some(self.expect(endpoint, entry, landings)?)
                }
                _ => self.plain(endpoint, entry)?,
            };
            let receiver = match transfer.as_ref().filter(|transfer| transfer.role == Role::Expect) {
                Some(transfer) => Receiver::Expects(transfer.kit.slot.unwrap_or_default()),
                None => Receiver::Fetches { attended: entry.form.is_attended() },
            };
            let posted = self.enter(endpoint, entry, transfer, None);
            if let Posted::Pending(id) = posted {
                board.post(id, pattern, receiver);
                self.op(id).posted = true;
                self.posted_receives += 1;
                self.collectives.post(&entry.what);
                self.prompt_receives += usize::from(self.op(id).needs_prompt_delivery());
            }
            return Ok(posted);
        };

        let transfer = match endpoint.second(entry, message)? {
            Second::Plain => self.plain(endpoint, entry)?,
            Second::Landing(landings) => Some(self.expect(endpoint, entry, landings)?),
            Second::Fetch(needs) => Some(self.equip(endpoint, needs)?),
        };
        let (message, posted) =
            (self.unexpected.remove(position), self.enter(endpoint, entry, transfer, None));
        if let Posted::Pending(id) = posted {
            self.accept(endpoint, id, message);
        }
        Ok(posted)
    }

    /// A receive that its CPU serves needs a slot only for a CUDA stream to wait on.
    fn plain(&mut self, endpoint: &Endpoint, entry: &Entry<'_>) -> Result<Option<Box<Transfer>>, Stall> {
        let needs = Needs { slot: true, ..Needs::default() };
        (entry.form.order == Order::CudaStream).then(|| self.equip(endpoint, needs)).transpose()
    }

    fn expect(
        &mut self,
        endpoint: &Endpoint,
        entry: &Entry<'_>,
        landings: Landings,
    ) -> Result<Box<Transfer>, Stall> {
        let mut transfer =
            self.equip(endpoint, Needs { slot: true, host: Some(landings.host), device: landings.device })?;
        let kernels = endpoint.gpu.as_ref().is_some_and(|gpu| gpu.has_kernels());
        (transfer.role, transfer.direct) = (Role::Expect, landings.path == Path::Direct);
        transfer.plan = if kernels {
            Plan::expect(landings)
        } else {
            Plan::expect_in_host_landing(landings.host, landings.host)
        };

        let slot = endpoint.shared.slot(transfer.kit.slot.unwrap_or_default());
        if transfer.direct {
            slot.main.set(entry.window());
            transfer.kit.export = entry.export.clone();
        }
        transfer.kit.device.as_ref().inspect(|block| slot.second.set(block.window()));
        transfer.kit.host.as_ref().inspect(|block| slot.third.set(block.window()));
        let sender = entry.what.peer.and_then(|rank| endpoint.peer(rank));
        slot.set_terms(Terms {
            mirrors_ready: transfer.direct && endpoint.mirrors_ready(entry.form, sender, true),
            // A thread that waits queues the copy only once it knows the length.
            copies_whole_landing: !kernels && entry.form.order != Order::Host,
            has_walk: entry.show_walk(slot, transfer.direct),
            path: landings.path.code(),
            ..Terms::default()
        });
        Ok(transfer)
    }
}
