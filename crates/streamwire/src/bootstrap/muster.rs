//! The first meeting of numbered members, ranks or nodes, at the gate of number 0.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, wait};
use super::gate::Gate;
use super::listing;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt;
use crate::link::place::host_name;
use crate::open_files::make_room;

/// Number 0 times a wait, since only it knows who is missing. The others wait this much longer in case it is stuck.
const SLACK: Duration = Duration::from_secs(5);

/// One member's view of a meeting.
#[derive(Clone, Copy)]
pub(crate) struct Muster {
    /// "rank" or "node".
    pub noun: &'static str,
    pub number: usize,
    pub count: usize,
    pub deadline: Option<Instant>,
    /// Whether a member that dies while others are awaited is awaited again. Otherwise the meeting fails.
    pub may_restart: bool,
}

#[derive(Serialize, Deserialize)]
struct Hello<T> {
    number: usize,
    count: usize,
    /// How much longer it waits.
    patience: Option<Duration>,
    origin: String,
    detail: T,
}

/// Why number 0 has given up.
#[derive(Serialize, Deserialize)]
enum Refusal {
    Late(String),
    Lost(String),
    Invalid(String),
}

/// The members that have come to number 0, with their hellos.
type Seats<T> = BTreeMap<usize, (Connection, Hello<T>)>;

impl Muster {
    /// Number 0's part. Gives the connection and detail of each other member, in order. They await an [`answer`].
    pub fn call<T: DeserializeOwned>(mut self, gate: &mut Gate) -> Result<Vec<(Connection, T)>> {
        make_room(self.count);
        let (mut seats, mut callers) = (Seats::new(), Vec::new());
        if let Err(error) = self.fill(gate, &mut seats, &mut callers) {
            seats
                .values_mut()
                .map(|(seated, _)| seated)
                .chain(&mut callers)
                .for_each(|one| refuse(one, &error));
            return Err(error);
        }
        Ok(seats.into_values().map(|(connection, hello)| (connection, hello.detail)).collect())
    }

    /// Another member's part, which it follows with [`hear`](Self::hear).
    pub fn report(&self, connection: &mut Connection, detail: impl Serialize) {
        let patience = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let hello = Hello { number: self.number, count: self.count, patience, origin: origin(), detail };
        // Number 0 may have given its reason and hung up, which reading will tell.
        let _ = connection.send(&encode(&hello), self.limit());
    }

    /// Tells number 0 that this member has given up, and may come again.
    pub fn withdraw(&self, mut connection: Connection) {
        connection.queue(&[]);
        // Number 0 may have hung up first.
        let _ = connection.flush();
    }

    /// Waits for number 0's next [`answer`], or its refusal.
    pub fn hear<T: DeserializeOwned>(&self, connection: &mut Connection) -> Result<T> {
        let message = connection.recv(self.limit()).map_err(|error| self.lost(0, connection, &error))?;
        self.decode::<Result<T, Refusal>>(&message, connection)?.map_err(|refusal| match refusal {
            Refusal::Late(why) => Error::new(ErrorKind::Timeout, why),
            Refusal::Lost(why) => Error::new(ErrorKind::PeerLost, why),
            Refusal::Invalid(why) => Error::invalid(why),
        })
    }

    /// What a failure of the connection to a member means.
    pub fn lost(&self, number: usize, connection: &Connection, error: &std::io::Error) -> Error {
        let kind = if error.kind() == std::io::ErrorKind::TimedOut {
            ErrorKind::Timeout
        } else {
            ErrorKind::PeerLost
        };
        Error::new(kind, format_args!("lost {} {number} at {}: {error}", self.noun, connection.peer()))
    }

    pub fn limit(&self) -> Option<Instant> {
        self.deadline.and_then(|deadline| deadline.checked_add(SLACK))
    }

    fn decode<T: DeserializeOwned>(&self, message: &[u8], from: &Connection) -> Result<T> {
        serde_json::from_slice(message).map_err(|_| {
            Error::invalid(format_args!(
                "the {} at {} has another release of streamwire",
                self.noun,
                from.peer()
            ))
        })
    }

    /// `callers` have proved the secret, and have no seat.
    fn fill<T: DeserializeOwned>(
        &mut self,
        gate: &mut Gate,
        seats: &mut Seats<T>,
        callers: &mut Vec<Connection>,
    ) -> Result<()> {
        let (mut warned, mut next_roll_call) = (false, Instant::now());
        loop {
            callers.extend(std::iter::from_fn(|| gate.try_accept()));
            for index in (0..callers.len()).rev() {
                match callers[index].try_recv() {
                    Ok(None) => {}
                    Ok(Some(message)) => {
                        let hello: Hello<T> = self.decode(&message, &callers[index])?;
                        self.admit(&hello, seats)?;
                        seats.insert(hello.number, (callers.swap_remove(index), hello));
                    }
                    Err(_) => drop(callers.swap_remove(index)),
                }
            }
            // Not at every arrival, which would cost the square of the members.
            if seats.len() + 1 == self.count || next_roll_call <= Instant::now() {
                for number in Vec::from_iter(seats.keys().copied()) {
                    self.vacate_if_gone(number, seats)?;
                }
                next_roll_call = Instant::now() + interrupt::INTERVAL;
            }
            if seats.len() + 1 == self.count {
                return Ok(());
            }
            if let Some(trouble) = gate.trouble().filter(|_| !warned) {
                eprintln!("streamwire: {trouble}");
                warned = true;
            }
            if wait(gate.interests().chain(callers.iter().map(Connection::interest)), self.deadline).is_err()
            {
                let missing =
                    listing(self.noun, (1..self.count).filter(|number| !seats.contains_key(number)));
                let trouble = gate.trouble().map(|trouble| format!("; {trouble}")).unwrap_or_default();
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format_args!("{missing} did not join in time{trouble}"),
                ));
            }
        }
    }

    fn vacate_if_gone<T>(&self, number: usize, seats: &mut Seats<T>) -> Result<()> {
        let Some((seated, _)) = seats.get_mut(&number) else { return Ok(()) };
        match seated.try_recv() {
            Ok(None) => {}
            Err(error) if !self.may_restart => return Err(self.lost(number, seated, &error)),
            Ok(Some(_)) | Err(_) => drop(seats.remove(&number)),
        }
        Ok(())
    }

    fn admit<T>(&mut self, hello: &Hello<T>, seats: &mut Seats<T>) -> Result<()> {
        let (&mut Self { noun, count, .. }, Hello { number, origin: theirs, .. }) = (&mut *self, hello);
        if hello.count != count || *number >= count {
            return Err(Error::invalid(format_args!(
                "{noun} 0 counts {count} {noun}s, but {noun} {number} ({theirs}) counts {}",
                hello.count
            )));
        }
        self.vacate_if_gone(*number, seats)?;
        if let Some(first) =
            seats.get(number).map(|(_, first)| first.origin.clone()).or((*number == 0).then(origin))
        {
            return Err(Error::invalid(format_args!("{first} and {theirs} both claim {noun} {number}")));
        }
        let theirs = hello.patience.and_then(|patience| Instant::now().checked_add(patience));
        self.deadline = self.deadline.into_iter().chain(theirs).min();
        Ok(())
    }
}

/// A message that [`Muster::hear`] reads.
pub(crate) fn answer(content: impl Serialize) -> Vec<u8> {
    encode(&Ok::<_, Refusal>(content))
}

/// Has [`Muster::hear`] fail, if the member still listens.
pub(crate) fn refuse(connection: &mut Connection, error: &Error) {
    let refusal = match error.kind() {
        ErrorKind::Timeout => Refusal::Late,
        ErrorKind::PeerLost => Refusal::Lost,
        _ => Refusal::Invalid,
    };
    connection.queue(&encode(&Err::<(), _>(refusal(error.to_string()))));
    let _ = connection.flush();
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("messages are made of numbers, texts and lists")
}

fn origin() -> String {
    format!("process {} on {}", std::process::id(), host_name())
}
