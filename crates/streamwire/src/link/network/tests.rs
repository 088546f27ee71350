//! Networks with nothing above them. These tests need UCX.

use std::thread;

use super::*;
use crate::config::Config;

/// What a rank has been told, in order.
#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Log {
    fn wait_for(&self, entries: usize) -> Vec<String> {
        let deadline = Instant::now() + Duration::from_secs(30);
        crate::idle::poll_until(|| self.0.lock().len() >= entries || Instant::now() > deadline);
        self.0.lock().clone()
    }
}

impl Recipient for Log {
    fn met(&self, rank: u32) {
        self.0.lock().push(format!("met {rank}"));
    }

    fn heard(&self, rank: u32, frame: Frame, payload: &[u8]) {
        self.0.lock().push(format!("{rank}: {frame:?} {}", String::from_utf8_lossy(payload)));
    }

    fn berth(&self, rank: u32, frame: Frame, len: usize, _: bool) -> Berth {
        self.0.lock().push(format!("{rank}: {frame:?} offers {len}"));
        Berth::Nowhere
    }

    fn repaid(&self) {}

    fn parted(&self, rank: u32, ending: Ending, _: &Contact) {
        self.0.lock().push(format!("parted from {rank}: {ending:?}"));
    }
}

/// Rank 0 of a job of two, and then a rank 1 for each secret. The job's is "right".
fn with_ranks(secrets: &[&str], body: impl FnOnce(&[(Arc<Network>, Log)])) {
    let config = Config { peer_timeout: Some(Duration::from_secs(2)), ..Config::from_env().unwrap() };
    let openings: Vec<_> =
        (0..=secrets.len()).map(|_| Opening::new(&config, 2, true, None).unwrap()).collect();
    let contacts = [&openings[0], &openings[secrets.len()]].map(|opening| Some(opening.contact.clone()));
    let start = |((index, opening), secret): ((usize, _), &&str)| {
        let key = JobKey::new(secret.as_bytes(), [7; 4]);
        (Network::new(opening, index.min(1), key, contacts.to_vec()).unwrap(), Log::default())
    };
    let ranks: Vec<_> =
        openings.into_iter().enumerate().zip(["right"].iter().chain(secrets)).map(start).collect();
    thread::scope(|scope| {
        ranks.iter().for_each(|(network, log)| drop(scope.spawn(move || network.serve(log))));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&ranks)));
        ranks.iter().for_each(|(network, _)| network.leave(true, None));
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

#[test]
fn a_rank_with_another_secret_is_neither_heard_nor_answered() {
    with_ranks(&["wrong", "right"], |ranks| {
        let [(_, first), (stranger, unanswered), (member, _)] = ranks else { unreachable!() };
        let loan = Arc::default();
        // SAFETY: the bytes are static.
        unsafe {
            stranger.lend(0, Frame::Note {}, Extent::on_host(b"far".as_ptr() as usize, 3), true, &loan)
        };
        stranger.send(0, Frame::Note {}, b"forged");
        assert_eq!(unanswered.wait_for(1), ["parted from 0: Silent(2s)"]);
        member.send(0, Frame::Note {}, b"true");
        assert_eq!(first.wait_for(2), ["met 1", "1: Note true"]);
    });
}

#[test]
fn all_that_a_rank_sent_comes_before_its_goodbye() {
    const FRAMES: usize = 3000;
    with_ranks(&["right"], |ranks| {
        let [(_, receiver), (sender, _)] = ranks else { unreachable!() };

        let text = |index: usize| index.to_string().repeat(index % 7 * 1000);
        (0..FRAMES).for_each(|index| sender.send(0, Frame::Note {}, text(index).as_bytes()));
        sender.leave(true, None);
        let notes = (0..FRAMES).map(|index| format!("1: Note {}", text(index)));
        let expected: Vec<_> = ["met 1".into()]
            .into_iter()
            .chain(notes)
            .chain(["parted from 1: Goodbye { in_order: true }".into()])
            .collect();
        assert!(receiver.wait_for(FRAMES + 2) == expected);
    });
}

#[test]
fn packets_are_taken_in_order_and_once_however_they_come() {
    let (key, log) = (JobKey::new(b"", [0; 4]), Log::default());
    let mut line = line::Line::new(&key, 0, 1);
    for number in [2, 0, 0, 3, 2, 1, 3] {
        let frames = [Frame::Note {}].into_iter().collect();
        let packet = packet::Packet { source: 1, number, token: key.token(1, 0), frames };
        if line.admits(&packet) {
            line.take(packet, crate::ucx::Arrival::Bytes(number.to_string().as_bytes()), &log);
        }
    }
    assert_eq!(*log.0.lock(), ["met 1", "1: Note 0", "1: Note 1", "1: Note 2", "1: Note 3"]);
}
