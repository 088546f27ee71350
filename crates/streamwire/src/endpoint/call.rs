//! A call, from its arguments to its tickets.

use std::sync::Arc;
use std::time::Instant;

use streamwire_proto::board::ENTRIES;
use streamwire_proto::key::Key;
use streamwire_proto::route::Memory;
use streamwire_proto::schedule::{Form, Order};

use super::Endpoint;
use super::entry::{Entry, check_overlaps};
use super::handle::Handle;
use super::op::{Op, OpId, Transfer};
use super::state::State;
use super::stock::{Limit, Stall};
use super::submit::{Target, Work};
use crate::address::{Source, Status};
use crate::buffer::argument::Argument;
use crate::buffer::storage::View;
use crate::error::{Operation, Result};
use crate::failure::Era;
use crate::group::{Group, Numbering, Traffic};
use crate::scratch::{Scratch, spare};
use crate::stream::Stream;

/// What the messages of one call have in common.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub stream: Option<Stream<'a>>,
    pub blocking: bool,
    pub deadline: Option<Instant>,
    /// See [`Traffic`].
    pub context: u32,
}

/// One message of a call.
pub(crate) struct Item<'a> {
    /// `None` is an empty message, in whatever memory suits the stream.
    pub argument: Option<Argument<'a>>,
    pub sends: bool,
    /// Among the ranks of the call's communicator.
    pub peer: Source,
    pub tag: Option<u32>,
}

/// What a call leaves of each message.
pub(crate) enum Ticket {
    Over(Result<Status>),
    Pending(Handle),
}

#[derive(Clone, Copy)]
pub(super) enum Posted {
    Done(Status),
    Pending(OpId),
}

impl Call<'_> {
    /// Names one of its messages. `peer` is a rank of the job.
    pub fn operation(
        &self,
        group: &Option<Arc<Group>>,
        sends: bool,
        peer: Option<u32>,
        tag: Option<u32>,
    ) -> Operation {
        let (shown, internal) = (peer.and_then(|peer| group.rank(peer)), !Traffic::User.is_in(self.context));
        Operation { call: self.name, sends, peer, shown, tag, internal, context: self.context }
    }

    pub(super) fn form(&self) -> Form {
        let order = match self.stream {
            None => Order::Host,
            Some(Stream::Cpu(_)) => Order::CpuStream,
            Some(Stream::Cuda(_)) => Order::CudaStream,
        };
        Form { order, blocking: self.blocking }
    }
}

impl State {
    /// Matches one entry. It changes nothing if it stalls.
    fn try_post(&mut self, endpoint: &Endpoint, entry: &mut Entry<'_>) -> Result<Posted, Stall> {
        // A call with more messages has been admitted as a whole.
        if entry.alone || self.refusal.is_some() {
            self.admit(entry.what)?;
        }
        self.collectives.admit(&entry.what)?;
        if self.ops.len() >= ENTRIES {
            return Err(Stall::Limit(Limit::Operations));
        }
        self.land_many_flights(endpoint);
        match entry.what.peer.filter(|_| entry.what.sends) {
            Some(rank) => self.try_send(endpoint, entry, rank),
            None => self.try_recv(endpoint, entry),
        }
    }

    /// Makes an operation of an entry. The call holds it, as one that is being submitted.
    pub fn enter(
        &mut self,
        endpoint: &Endpoint,
        entry: &mut Entry<'_>,
        mut transfer: Option<Box<Transfer>>,
        status: Option<Status>,
    ) -> Posted {
        transfer.iter_mut().for_each(|transfer| transfer.kit.walk = entry.walk.take());
        let ordered =
            entry.behind.first().filter(|_| entry.form.blocking && entry.form.order != Order::Host).cloned();
        // A thread's part of a channel's message now only has to be staged, and failing it would lose the message.
        let is_staging = entry.what.sends && entry.behind.is_empty() && Traffic::Part.is_in(entry.context);
        let deadline = entry.deadline.filter(|_| !is_staging);
        self.made += 1;
        let id = self.ops.insert(Op {
            what: entry.what,
            serial: self.made,
            span: self.tracer.get().map(|tracer| tracer.begin_entry(entry)),
            group: entry.group.clone(),
            form: entry.form,
            bytes: entry.bytes.clone(),
            lease: entry.lease.take(),
            behind: std::mem::take(&mut entry.behind),
            ordered,
            eras: [Era::now(); 2],
            deadline,
            status: status.map(|status| entry.group.status(status)),
            failed: None,
            transfer,
            waker: None,
            holders: 1,
            has_waiter: true,
            posted: false,
            submitting: true,
            doomed: false,
            over: false,
        }) as OpId;
        if status.is_some() {
            self.trace_match(id);
        }
        if let Some(deadline) = deadline {
            let attended = entry.form == Form { order: Order::Host, blocking: true };
            endpoint.watch_deadline(self, deadline, attended);
        }
        self.set_going(id);
        Posted::Pending(id)
    }
}

spare!(ENTRY_LIST: Entry<'static>);
spare!(WORK_LIST: Work);

impl Endpoint {
    /// Starts the messages of a call, and gives a ticket for each. After an error nothing has been started.
    pub fn start<'a>(
        self: &Arc<Self>,
        call: Call<'a>,
        group: &Option<Arc<Group>>,
        items: impl IntoIterator<Item = Item<'a>>,
        mut ticket: impl FnMut(Ticket),
    ) -> Result<()> {
        let mut entries = Scratch::<Entry<'a>, _>::borrow(&ENTRY_LIST);
        for item in items {
            entries.push(self.check_item(&call, group, item)?);
        }
        self.start_entries(&call, &mut entries)?;
        entries.iter().for_each(|entry| ticket(self.ticket(entry)));
        Ok(())
    }

    /// Fails if calls cannot be queued on `stream`.
    pub fn check_stream(&self, stream: Option<Stream<'_>>) -> Result<()> {
        Target::or_capture(self, stream).map(drop)
    }

    /// Like [`Self::check_stream`], for calls that cannot be captured.
    pub fn refuse_graphs(&self, stream: Option<Stream<'_>>) -> Result<()> {
        Target::new(self, stream).map(drop)
    }

    /// Like [`Self::start`], for a call with one message.
    pub fn start_one<'a>(
        self: &Arc<Self>,
        call: Call<'a>,
        group: &Option<Arc<Group>>,
        item: Item<'a>,
    ) -> Result<Ticket> {
        let mut entries = [self.check_item(&call, group, item)?];
        self.start_entries(&call, &mut entries).map(|()| self.ticket(&entries[0]))
    }

    fn ticket(self: &Arc<Self>, entry: &Entry<'_>) -> Ticket {
        let ticket = match entry.posted {
            Posted::Done(status) => Ticket::Over(Ok(entry.group.status(status))),
            Posted::Pending(id) => Ticket::Pending(Handle::new(
                self,
                id,
                entry.form.order == Order::Host && entry.view.is_none(),
            )),
        };
        entry.error.clone().map_or(ticket, |error| Ticket::Over(Err(error)))
    }

    fn start_entries(self: &Arc<Self>, call: &Call<'_>, entries: &mut [Entry<'_>]) -> Result<()> {
        let target = Target::or_capture(self, call.stream)
            .map_err(|error| entries.iter().take(1).fold(error, |error, entry| error.during(entry.what)))?;
        check_overlaps(entries)?;
        if let Target::Captured(capture) = &target {
            return self.capture_entries(call, capture, entries);
        }
        self.tidy();
        let alone = entries.len() == 1;
        // All at once, so that peers which cannot be reached do not each take their time in turn.
        for rank in entries
            .iter()
            .filter_map(|entry| entry.what.peer)
            .filter(|&rank| !alone && self.peer(rank).is_none())
        {
            // Its entry finds the error again.
            let _ = self.dial(rank);
        }
        for entry in entries.iter_mut().filter(|entry| !entry.null) {
            entry.alone = alone;
            self.prepare(entry, call.stream, target.lane()).map_err(|error| entry.blame(error))?;
        }

        let mut turn = target.turn();
        for entry in entries.iter_mut() {
            target.lane().inspect(|lane| entry.behind.push(lane.next()));
        }
        if let Some(failure) =
            entries.iter().flat_map(|entry| &entry.behind).find_map(|point| point.failure())
        {
            for entry in entries.iter().filter(|entry| entry.what.sends && !entry.null) {
                self.send_failure(entry.what.peer.unwrap_or_default(), entry.key(self), call.deadline);
            }
            return Err(failure.report());
        }

        if !alone {
            let mut state = self.state.lock();
            entries.iter().filter(|entry| !entry.null).try_for_each(|entry| state.admit(entry.what))?;
        }

        let (mut works, mut quick, mut stalled) = (Scratch::<Work>::borrow(&WORK_LIST), None, None);
        // Sends over the network get room as their receives are posted, so receives that take none go first.
        let receives_lead = !alone
            && entries.iter().any(|entry| entry.reach.shared.is_err())
            && entries.iter().all(|entry| entry.what.sends || entry.local().memory != Memory::Device);
        let first_pass = (0..entries.len()).take_while(|_| receives_lead).map(|index| (index, true));
        for (index, leading) in first_pass.chain((0..entries.len()).map(|index| (index, false))) {
            let entry = &mut entries[index];
            if entry.null || leading != (receives_lead && !entry.what.sends) {
                continue;
            }
            let posted = self.persist(entry.what, entry.deadline, alone, &mut stalled, |state| {
                entry.posted = state.try_post(self, entry)?;
                if let Posted::Pending(id) = entry.posted {
                    state.doom_if_hopeless(self, id);
                    if alone {
                        state.take_quick(self, id, &mut quick);
                    }
                    if quick.is_none() {
                        state.take_work(self, id, &mut works);
                    }
                    // Taking in mail may have left something to do.
                    self.hand_over(state);
                }
                Ok(())
            });
            entry.error = posted.err().map(|error| entry.blame(error));
            if let (Some(error), Some(label)) = (&entry.error, entry.what.label()) {
                self.forsake(call.context, label, error);
            }
            if entry.error.is_some() && entry.what.sends && !alone {
                // The rest of the call goes on, and may wait for a peer that waits for this.
                self.send_failure(entry.what.peer.unwrap_or_default(), entry.key(self), call.deadline);
            }
        }
        if let Some(quick) = &quick {
            entries[0].error =
                self.submit_quick(quick, &target, &mut turn).err().map(|error| error.during(entries[0].what));
        }
        self.submit(call.form(), &target, &mut turn, &mut works, true);
        // A CUDA stream's envelopes are left to the progress thread, because its caller's time bounds a short hop.
        if call.form().order != Order::CudaStream {
            self.network.as_ref().inspect(|network| network.flush());
        }
        for Work { id, error, .. } in works.iter_mut().filter(|work| work.error.is_some()) {
            let entry =
                entries.iter_mut().find(|entry| matches!(entry.posted, Posted::Pending(own) if own == *id));
            entry.into_iter().for_each(|entry| entry.error = error.take());
        }
        Ok(())
    }

    /// Keeps memory alive until `stream` has come to this point, or for as long as its graph.
    pub fn keep(&self, stream: Stream<'_>, view: &View<'_>) -> Result<()> {
        if let Target::Captured(capture) = Target::or_capture(self, Some(stream))? {
            return capture.keep(view, false);
        }
        let point = stream.mark()?;
        self.state.lock().kept.push((point, Arc::clone(view.storage)));
        Ok(())
    }

    /// Tells a receiver that its message will not come.
    pub fn send_failure(&self, rank: u32, key: Key, deadline: Option<Instant>) {
        // The caller is returning an error already. A peer that cannot be told finds out when this rank closes.
        let _ = self.connect(rank, deadline);
        let mut state = self.state.lock();
        let channel = state.channel(rank);
        channel.untold.extend((!channel.fate.is_gone()).then_some(key));
        if let Some(peer) = self.peer(rank) {
            state.tell_untold(self, peer);
            self.hand_over(&state);
        }
    }
}
