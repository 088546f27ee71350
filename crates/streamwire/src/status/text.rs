//! A report in words.

use std::fmt::{self, Display, Formatter};

use super::Report;
use super::account::{Account, Count, Counted, Held, Kind, Stage, Topic, Wait};
use crate::bootstrap::listing;
use crate::config::show_size;

/// The most ranks that the text describes, and the most lines for each of a rank's lists.
const MAX_RANKS: usize = 64;
const MAX_LINES: usize = 12;

impl Kind {
    /// What a sender has done, and the noun for its tag.
    pub(super) fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Persistent => ("has a persistent send with", "tag"),
            Self::Partitioned => ("has a partitioned send with", "tag"),
            Self::Channel => ("has sent on", "channel"),
            _ => ("has sent", "tag"),
        }
    }
}

impl Topic {
    /// As in "tag 3".
    fn label(self) -> String {
        let noun = self.kind.words().1;
        self.tag.map_or(format!("any {noun}"), |tag| format!("{noun} {tag}"))
    }

    /// As in "has sent tag 3".
    pub(super) fn deed(self) -> String {
        format!("{} {}", self.kind.words().0, self.label())
    }

    pub(super) fn communicator_name(self) -> String {
        match self.communicator {
            0 => "the job's communicator".into(),
            number => format!("communicator {number}"),
        }
    }

    /// Names the communicator, unless it is the job's.
    fn suffix(self) -> String {
        if self.communicator == 0 { String::new() } else { format!(" on {}", self.communicator_name()) }
    }
}

impl Wait {
    /// What follows "waits for".
    pub(super) fn object(&self) -> String {
        let (peer, label) =
            (self.peer.map_or("any rank".into(), |peer| format!("rank {peer}")), self.topic.label());
        let object = match (self.topic.kind, self.partition) {
            (Kind::Other, _) if self.peer.is_none() => format!("the end of {}", self.call),
            (Kind::Collective | Kind::Other, _) => format!("{peer} in {}", self.call),
            (Kind::Signal, _) => {
                format!(
                    "{} from {peer}",
                    self.signal.map_or("a signal".into(), |signal| format!("signal {signal}"))
                )
            }
            (Kind::Halo, _) if self.sends => format!("{peer} to receive a halo"),
            (Kind::Halo, _) => format!("a halo from {peer}"),
            (Kind::Channel, _) if self.sends => format!("{peer} to receive on {label}"),
            _ if self.sends => format!("{peer} to receive {label}"),
            (Kind::Persistent, _) => format!("a persistent send with {label} from {peer}"),
            (Kind::Partitioned, None) => format!("a partitioned send with {label} from {peer}"),
            (Kind::Partitioned, Some(partition)) => format!("partition {partition} of {label} from {peer}"),
            (Kind::Message | Kind::Channel, _) => format!("{label} from {peer}"),
        };
        object + &self.topic.suffix()
    }
}

impl Display for Wait {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            Stage::Waiting => format!("waits {:.1} s", self.seconds),
            Stage::Queued => "queued".into(),
            Stage::Open => "open".into(),
        };
        let details = [
            Some(self.call.clone()).filter(|_| !matches!(self.topic.kind, Kind::Collective | Kind::Other)),
            self.bytes.as_ref().map(show_size),
            // A thread's name is the user's text.
            self.place.as_ref().map(|place| place.replace(char::is_control, " ")),
            (!self.matched).then(|| "not matched".into()),
            self.partition
                .filter(|_| self.sends)
                .map(|partition| format!("partition {partition} is not marked ready")),
            self.cause.clone(),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        write!(f, "{state:<14} for {}", self.object())?;
        if details.is_empty() { Ok(()) } else { write!(f, " ({})", details.join(", ")) }
    }
}

impl Display for Held {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let what = match self.topic.kind {
            Kind::Collective => "part of a collective".into(),
            Kind::Other => "part of a channel's message".into(),
            _ => self.topic.label(),
        };
        write!(
            f,
            "{:<14} {what} from rank {}{} ({})",
            "holds",
            self.peer,
            self.topic.suffix(),
            show_size(&self.bytes)
        )
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { peer, path, sent, sent_bytes, received, received_bytes } = self;
        let [with, out, back] =
            [format!("with rank {peer}"), show_size(sent_bytes), show_size(received_bytes)];
        write!(f, "{with:<14} sent {sent} ({out}), received {received} ({back}): {path}")
    }
}

/// Returns how many it has left out.
fn write_list(f: &mut Formatter<'_>, list: &[Counted<impl Display>]) -> Result<usize, fmt::Error> {
    for Counted { one, count } in list.iter().take(MAX_LINES) {
        writeln!(f, "  {one}{}", if *count > 1 { format!(", {count} times") } else { String::new() })?;
    }
    Ok(list.iter().skip(MAX_LINES).map(|counted| counted.count).sum())
}

impl Account {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let host = self.host.as_deref().unwrap_or_default().replace(char::is_control, " ");
        writeln!(f, "rank {}, process {} on {host}", self.rank, self.process)?;
        let more = write_list(f, &self.waits)? + write_list(f, &self.held)? + self.omitted;
        if more > 0 {
            writeln!(f, "  and {more} more")?;
        }
        let counters = if f.alternate() { &self.counters[..] } else { &[] };
        counters.iter().try_for_each(|count| writeln!(f, "  {count}"))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let size = self.ranks.len();
        writeln!(f, "job {}, {size} rank{}", self.job, if size == 1 { "" } else { "s" })?;
        self.findings.iter().try_for_each(|finding| writeln!(f, "- {finding}"))?;
        let answered = self.ranks.iter().filter(|rank| rank.silence.is_none());
        let (mut busy, idle): (Vec<_>, Vec<_>) =
            answered.partition(|rank| f.alternate() || !(rank.waits.is_empty() && rank.held.is_empty()));
        let rest = busy.split_off(busy.len().min(MAX_RANKS));
        busy.iter().try_for_each(|rank| rank.write(f))?;
        for (ranks, what) in [(rest, "not shown"), (idle, "no waits, and nothing held")] {
            if !ranks.is_empty() {
                writeln!(f, "{}: {what}", listing("rank", ranks.iter().map(|rank| rank.rank as usize)))?;
            }
        }
        Ok(())
    }
}
