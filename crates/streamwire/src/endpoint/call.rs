//! A call, from its arguments to its tickets.

use std::sync::Arc;
use std::time::Instant;

use streamwire_proto::board::ENTRIES;
use streamwire_proto::key::Key;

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
use crate::error::{Operation, Result};
use crate::scratch::{Scratch, spare};
use crate::stream::Stream;

/// What the messages of one call have in common.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub stream: Option<Stream<'a>>,
    pub blocking: bool,
    pub deadline: Option<Instant>,
    /// Zero for the user's messages.
    pub context: u32,
}

/// One message of a call.
pub(crate) struct Item<'a> {
    /// `None` is an empty message, in whatever memory suits the stream.
    pub argument: Option<Argument<'a>>,
    pub sends: bool,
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
    /// Makes an operation of an entry. The call holds it, as one that is being submitted.
    pub fn enter(
        &mut self,
        endpoint: &Endpoint,
        entry: &mut Entry<'_>,
        transfer: Option<Box<Transfer>>,
        status: Option<Status>,
    ) -> Posted {
        let has_cpu_steps = transfer.as_ref().is_some_and(|transfer| transfer.has_cpu_steps());
        let ordered =
            entry.behind.first().filter(|_| entry.form.blocking && entry.form.order != Order::Host).cloned();
        let id = self.ops.insert(Op {
            what: entry.what,
            form: entry.form,
            bytes: entry.bytes.clone(),
            lease: entry.lease.take(),
            behind: std::mem::take(&mut entry.behind),
            ordered,
            deadline: entry.deadline,
            status,
            failed: None,
            transfer,
            waker: None,
            holders: 1,
            has_waiter: true,
            posted: false,
            submitting: true,
            doomed: false,
            active: false,
            over: false,
        }) as OpId;
        if let Some(deadline) = entry.deadline {
            let attended = entry.form == Form { order: Order::Host, blocking: true };
            endpoint.watch_deadline(self, deadline, attended);
        }
        if has_cpu_steps {
            self.activate(id);
        }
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
        items: impl IntoIterator<Item = Item<'a>>,
        mut ticket: impl FnMut(Ticket),
    ) -> Result<()> {
        let mut entries = Scratch::<Entry<'a>, _>::borrow(&ENTRY_LIST);
        for item in items {
            entries.push(self.check_item(&call, item)?);
        }
        self.tidy();
        let target = Target::new(self, call.stream)
            .map_err(|error| entries.iter().take(1).fold(error, |error, entry| error.during(entry.what)))?;
        check_overlaps(&entries)?;
        let alone = entries.len() == 1;
        for entry in entries.iter_mut().filter(|entry| !entry.null) {
            entry.alone = alone;
            self.prepare(entry, call.stream, target.lane()).map_err(|error| error.during(entry.what))?;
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

        let (mut works, mut stalled) = (Scratch::<Work>::borrow(&WORK_LIST), None);
        for entry in entries.iter_mut().filter(|entry| !entry.null) {
            entry.posted =
                self.post(entry, &mut stalled, &mut works).map_err(|error| error.during(entry.what));
        }
        self.submit(call.form(), &target, &mut turn, &mut works, true);

        let mut works = works.iter_mut().peekable();
        for entry in entries.iter() {
            ticket(match entry.posted.clone() {
                Ok(Posted::Done(status)) => Ticket::Over(Ok(status)),
                Ok(Posted::Pending(id)) => {
                    let handle = Handle::new(self, id, call.stream.is_none() && entry.view.is_none());
                    let error = works.next_if(|work| work.id == id).and_then(|work| work.error.take());
                    error.map_or(Ticket::Pending(handle), |error| Ticket::Over(Err(error)))
                }
                Err(error) => Ticket::Over(Err(error)),
            });
        }
        Ok(())
    }

    /// Matches one entry, waiting for room if it must.
    fn post(
        &self,
        entry: &mut Entry<'_>,
        stalled: &mut Option<Instant>,
        works: &mut Vec<Work>,
    ) -> Result<Posted> {
        self.persist(entry.what, entry.deadline, entry.alone, stalled, |state| {
            state.admit(entry.what)?;
            if state.ops.len() >= ENTRIES {
                return Err(Stall::Limit(Limit::Operations));
            }
            state.land_many_flights(self);
            let posted = match entry.what.peer.filter(|_| entry.what.sends) {
                Some(rank) => state.try_send(self, entry, rank)?,
                None => state.try_recv(self, entry)?,
            };
            if let Posted::Pending(id) = posted {
                state.doom_if_hopeless(self, id);
                state.take_work(self, id, works);
            }
            Ok(posted)
        })
    }

    /// Tells a receiver that its message will not come.
    pub fn send_failure(&self, rank: u32, key: Key, deadline: Option<Instant>) {
        let what =
            Operation { call: "send", sends: true, peer: Some(rank), tag: Some(key.tag), internal: false };
        // The caller is returning an error already. A peer that cannot be told finds out when this rank closes.
        if let Ok(Some(peer)) = self.connect(rank, deadline.filter(|&deadline| deadline > Instant::now())) {
            let _ = self
                .persist(what, deadline, false, &mut None, |state| state.try_send_failure(self, peer, key));
        }
    }
}
