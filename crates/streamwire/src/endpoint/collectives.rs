//! What matching does for the messages of collectives, whose tags are [`Label`]s.
//!
//! Ranks that disagree about a collective have different labels, so their messages never match and no wrong data
//! moves. A receive that would wait beside such a message fails instead.
//!
//! Once any part of a collective has failed at a rank, that rank *forsakes* it: it starts no more of it, and turns
//! its messages away, so that their senders do not wait and no later collective finds them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use streamwire_proto::collective::Label;
use streamwire_proto::key::Key;

use super::Endpoint;
use super::fail::Why;
use super::inbox::Message;
use super::state::State;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::failure::Failure;
use crate::group::Traffic;

#[derive(Default)]
pub(super) struct Collectives {
    /// By context and number.
    forsaken: HashMap<(u32, u16), Arc<Failure>>,
    /// How many receives are posted, by context and source.
    posted: HashMap<(u32, Option<u32>), usize>,
}

impl Operation {
    /// `None` unless it is part of a collective.
    pub(super) fn label(&self) -> Option<Label> {
        self.tag.filter(|_| Traffic::Collective.is_in(self.context)).map(Label)
    }

    fn is_contradicted_by(&self, key: Key) -> bool {
        (self.context, self.peer) == (key.context, Some(key.source))
            && self.label().is_some_and(|label| label.contradicts(Label(key.tag)))
    }
}

/// The error of a collective that `rank` has called with other arguments, or has found another to.
pub(super) fn mismatch(rank: u32, found: bool) -> Error {
    let what = if found { "has found that the ranks' calls differ" } else { "has made a call that differs" };
    let cause = format_args!("rank {rank} {what} in the collective, length, element type, operation or root");
    Error::new(ErrorKind::Mismatch, cause)
}

impl Collectives {
    /// Fails for a part of a collective that is forsaken.
    pub fn admit(&mut self, what: &Operation) -> Result<()> {
        let Some(label) = what.label().filter(|_| !self.forsaken.is_empty()) else { return Ok(()) };
        self.make_way(what.context, label);
        self.forsaken.get(&(what.context, label.number())).map_or(Ok(()), |root| Err(root.report()))
    }

    /// Numbers wrap, so the collective that is half of them back is forgotten.
    fn make_way(&mut self, context: u32, label: Label) {
        self.forsaken.remove(&(context, label.number() ^ 1 << 15));
    }

    pub fn post(&mut self, what: &Operation) {
        if what.label().is_some() {
            *self.posted.entry((what.context, what.peer)).or_default() += 1;
        }
    }

    pub fn unpost(&mut self, what: &Operation) {
        if what.label().is_some()
            && let Entry::Occupied(mut count) = self.posted.entry((what.context, what.peer))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl Endpoint {
    /// Forsakes a collective for an error that its call is about to return.
    pub fn forsake(&self, context: u32, label: Label, error: &Error) {
        self.state.lock().forsake(self, context, label, &Failure::new(error.clone()));
    }
}

impl State {
    pub fn forsake(&mut self, endpoint: &Endpoint, context: u32, label: Label, root: &Arc<Failure>) {
        self.collectives.make_way(context, label);
        let Entry::Vacant(record) = self.collectives.forsaken.entry((context, label.number())) else {
            return;
        };
        record.insert(Arc::clone(root));
        let belongs = |key: Key| key.context == context && Label(key.tag).number() == label.number();
        while let Some(position) = self.unexpected.find_where(belongs) {
            let message = self.unexpected.remove(position);
            self.refuse(endpoint, &message, Why::of(root.error()));
        }
    }

    /// Fails for a receive that has found no message, if its sender's is here under another label.
    pub fn check_label(&self, what: &Operation) -> Result<()> {
        let rival = what.label().and_then(|_| self.unexpected.find_where(|key| what.is_contradicted_by(key)));
        rival.and(what.peer).map_or(Ok(()), |rank| Err(mismatch(rank, false)))
    }

    /// Takes in a collective's message that no receive has matched.
    pub fn hold_for_collective(&mut self, endpoint: &Endpoint, message: Message) {
        let key = message.envelope.key;
        if self.collectives.posted.contains_key(&(key.context, Some(key.source))) {
            for id in self.live(|op| op.posted && op.what.is_contradicted_by(key)) {
                self.doom(id, mismatch(key.source, false), None);
            }
        }
        match self.collectives.forsaken.get(&(key.context, Label(key.tag).number())) {
            Some(root) => self.refuse(endpoint, &message, Why::of(root.error())),
            None => self.unexpected.push(key, message),
        }
    }

    fn refuse(&mut self, endpoint: &Endpoint, message: &Message, why: Why) {
        self.count_received(endpoint, &message.envelope);
        self.turn_away(endpoint, message, Some(why));
    }
}
