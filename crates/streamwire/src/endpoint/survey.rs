//! The thread that gathers a job's report: for `streamwire status`, for the program, and when a wait has lasted for
//! `report_after`. It makes no CUDA call, so it answers whatever the program's threads are stuck in.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::Endpoint;
use super::census::Census;
use crate::error::Result;
use crate::group::closed;
use crate::link::frame::{Frame, PAYLOAD};
use crate::link::knocker::Knocker;
use crate::link::peer::Fate;
use crate::status::account::Account;
use crate::status::process::is_stopped;
use crate::status::socket::{Client, Hatch, SURVEY};
use crate::status::{JobId, Report};

/// The time between censuses, and between looks at a survey that is under way.
const TICK: Duration = Duration::from_millis(250);
const LOOK: Duration = Duration::from_millis(10);
/// After this long, ranks that are known to be stopped are no longer waited for.
const SHORT_SURVEY: Duration = Duration::from_millis(300);

enum Event {
    Frame(u32, Frame, Vec<u8>),
    Request(Sender<Report>),
}

/// The way in to the thread.
pub(super) struct Surveys {
    job: JobId,
    /// `None` once it has been stopped.
    events: Mutex<Option<Vec<Event>>>,
    wake: Knocker,
    /// Until the thread takes it.
    hatch: Mutex<Option<Hatch>>,
}

impl Surveys {
    pub fn new(job: JobId, rank: u32) -> Result<Self> {
        let hatch = Mutex::new(Some(Hatch::open(job, rank)?));
        Ok(Self { job, events: Mutex::new(Some(Vec::new())), wake: Knocker::new()?, hatch })
    }

    fn post(&self, event: Event) {
        self.events.lock().as_mut().map(|events| events.push(event)).inspect(|()| self.wake.knock());
    }

    pub fn receive(&self, rank: u32, frame: Frame, payload: &[u8]) {
        self.post(Event::Frame(rank, frame, payload.into()));
    }

    pub fn stop(&self) {
        *self.events.lock() = None;
        self.wake.knock();
    }
}

/// Whom a report is for.
enum Audience {
    Client(Client),
    Program(Sender<Report>),
    Stderr,
    /// A lower rank prints it.
    Nobody,
}

struct Survey {
    number: u64,
    began: Instant,
    audience: Audience,
    /// The ranks that are not connected yet.
    unasked: Vec<u32>,
    /// Those whose accounts are not whole, with what has come of each.
    awaited: BTreeMap<u32, Vec<u8>>,
    accounts: BTreeMap<u32, Account>,
}

struct Surveyor<'a> {
    endpoint: &'a Endpoint,
    census: Census,
    surveys: Vec<Survey>,
    begun: u64,
    /// The waits that began before then have been in a report on stderr.
    reported: Option<Instant>,
}

impl Surveyor<'_> {
    fn begin(&mut self, audience: Audience) {
        let (endpoint, own) = (self.endpoint, self.endpoint.rank);
        let others: Vec<_> =
            (0..endpoint.size() as u32).filter(|&rank| rank != own && endpoint.may_ask(rank)).collect();
        for &rank in others.iter().filter(|&&rank| endpoint.peer(rank).is_none()) {
            // A rank that cannot be dialled shows as one that does not answer.
            let _ = endpoint.dial_regardless(rank);
        }
        let account = self.census.account(endpoint, !matches!(audience, Audience::Stderr));
        self.begun += 1;
        self.surveys.push(Survey {
            number: self.begun,
            began: Instant::now(),
            audience,
            awaited: others.iter().map(|&rank| (rank, Vec::new())).collect(),
            unasked: others,
            accounts: [(own, account)].into(),
        });
    }

    /// Begins a report on stderr if a wait has lasted too long, and no report has had it yet.
    fn sound_alarm(&mut self) {
        let (ages, now) = (self.census.ages(self.endpoint), Instant::now());
        // Ranks hang together. Those with low numbers go first, and so spare the rest.
        let head_start = TICK * (self.endpoint.rank + 1).ilog2();
        let Some(limit) = self.endpoint.config.report_after.map(|limit| limit.saturating_add(head_start))
        else {
            return;
        };
        // A wait is first found up to a tick after it has begun.
        let is_new = |age: Duration| self.reported.is_none_or(|reported| age + TICK < now - reported);
        if ages.into_iter().any(|age| age >= limit && is_new(age)) {
            self.reported = Some(now);
            self.begin(Audience::Stderr);
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Request(reply) => self.begin(Audience::Program(reply)),
            Event::Frame(rank, Frame::Survey { number, alarms }, _) => self.answer(rank, number, alarms != 0),
            Event::Frame(rank, Frame::Account { number, is_last }, piece) => {
                let Some(survey) = self.surveys.iter_mut().find(|survey| survey.number == number) else {
                    return;
                };
                survey.awaited.entry(rank).and_modify(|text| text.extend(piece));
                let text = (is_last != 0).then(|| survey.awaited.remove(&rank)).flatten();
                survey
                    .accounts
                    .extend(text.and_then(|text| Some((rank, serde_json::from_slice(&text).ok()?))));
            }
            Event::Frame(..) => {}
        }
    }

    fn answer(&mut self, rank: u32, number: u64, alarms: bool) {
        // Its own question goes first, so that of two ranks that sound the alarm at once each learns of the other.
        self.ask();
        if alarms {
            self.reported = Some(Instant::now());
            let own = self.surveys.iter_mut().filter(|survey| matches!(survey.audience, Audience::Stderr));
            own.filter(|_| rank < self.endpoint.rank).for_each(|survey| survey.audience = Audience::Nobody);
        }
        let text = serde_json::to_vec(&self.census.account(self.endpoint, !alarms)).unwrap_or_default();
        let mut pieces = text.chunks(PAYLOAD).peekable();
        while let Some((piece, peer)) = pieces.next().zip(self.endpoint.peer(rank)) {
            peer.send(Frame::Account { number, is_last: pieces.peek().is_none().into() }, piece);
        }
    }

    /// Asks the ranks that are connected by now.
    fn ask(&mut self) {
        for Survey { number, audience, unasked, .. } in &mut self.surveys {
            let frame =
                Frame::Survey { number: *number, alarms: matches!(audience, Audience::Stderr).into() };
            unasked.retain(|&rank| self.endpoint.peer(rank).inspect(|peer| peer.tell(frame)).is_none());
        }
    }

    fn conclude(&mut self) {
        let endpoint = self.endpoint;
        let is_over = |survey: &mut Survey| {
            let age = survey.began.elapsed();
            let is_hopeless = |&rank: &u32| {
                endpoint.fate_of(rank).get().is_gone() || age > SHORT_SURVEY && endpoint.is_stopped(rank)
            };
            age > SURVEY || survey.awaited.keys().all(is_hopeless)
        };
        for Survey { audience, mut accounts, .. } in self.surveys.extract_if(.., is_over) {
            let account = |rank| accounts.remove(&rank).unwrap_or_else(|| endpoint.account_of_silent(rank));
            let report =
                Report::new(endpoint.surveys.job, (0..endpoint.size() as u32).map(account).collect());
            // Whoever has asked may be gone, and nobody else is interested.
            match audience {
                Audience::Client(mut client) => _ = client.write_all(report.to_json().as_bytes()),
                Audience::Program(reply) => _ = reply.send(report),
                Audience::Stderr => {
                    let (rank, limit) = (endpoint.rank, endpoint.config.report_after.unwrap_or_default());
                    let text = format!(
                        "streamwire: rank {rank} has waited for over report_after ({limit:?}), in {report}"
                    );
                    let _ = io::stderr().write_all(text.as_bytes());
                }
                Audience::Nobody => {}
            }
        }
    }
}

impl Endpoint {
    fn is_stopped(&self, rank: u32) -> bool {
        let (ours, theirs) = (&self.cards[self.rank as usize], &self.cards[rank as usize]);
        ours.site.room == theirs.site.room && is_stopped(theirs.process.id)
    }

    /// UCX's CUDA transports cannot connect while a stream is parked, and would hold up the heartbeats.
    fn may_ask(&self, rank: u32) -> bool {
        !self.config.gpudirect || self.peer(rank).is_some() || self.apart_from(rank).is_none()
    }

    fn account_of_silent(&self, rank: u32) -> Account {
        let (fate, process) = (self.fate_of(rank), self.cards[rank as usize].process.id);
        let silence = match fate.get() {
            Fate::Closed | Fate::Died => fate.why(),
            _ if self.is_stopped(rank) => {
                format!("is stopped, by a signal or in a debugger (process {process})")
            }
            _ if !self.may_ask(rank) => "was not asked, since connecting under gpudirect could block".into(),
            _ => format!("has not answered within {SURVEY:?}"),
        };
        Account { rank, process, silence: Some(silence), ..Account::default() }
    }

    pub fn report(&self) -> Result<Report> {
        let (reply, report) = mpsc::channel();
        self.surveys.post(Event::Request(reply));
        report.recv().map_err(|_| closed("report"))
    }

    pub(super) fn serve_surveys(&self) {
        let Some(hatch) = self.surveys.hatch.lock().take() else { return };
        let mut surveyor =
            Surveyor { endpoint: self, census: Census::new(), surveys: Vec::new(), begun: 0, reported: None };
        let (mut next_tick, mut is_refusing, mut wakes_tasks) = (Instant::now() + TICK, false, false);
        let events = || self.surveys.events.lock().as_mut().map(std::mem::take);
        while let Some(events) = events() {
            events.into_iter().for_each(|event| surveyor.handle(event));
            if Instant::now() >= next_tick {
                surveyor.sound_alarm();
                // An account that is taken at once would miss the tasks.
                if std::mem::take(&mut wakes_tasks) && surveyor.surveys.is_empty() {
                    Census::wake_tasks(self);
                } else {
                    wakes_tasks = true;
                }
                (next_tick, is_refusing) = (Instant::now() + TICK, false);
            }
            surveyor.ask();
            surveyor.conclude();

            let rest = if surveyor.surveys.is_empty() {
                next_tick.saturating_duration_since(Instant::now())
            } else {
                LOOK
            };
            let mut fds = [self.surveys.wake.as_fd(), hatch.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            // Whatever ends the wait, the loop looks for news again.
            let _ =
                rustix::event::poll(&mut fds[..2 - usize::from(is_refusing)], rest.try_into().ok().as_ref());
            self.surveys.wake.answer();
            match (!fds[1].revents().is_empty()).then(|| hatch.accept()) {
                Some(Ok(Some(client))) => surveyor.begin(Audience::Client(client)),
                // A process that is out of descriptors would otherwise spin.
                Some(Err(_)) => is_refusing = true,
                _ => {}
            }
        }
    }
}
