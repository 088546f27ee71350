//! The protocol of a connection, without its I/O: a handshake, and then authenticated messages.
//!
//! | From | Bytes |
//! |---|---|
//! | Dialer | [`MAGIC`], the hash of the purpose, a nonce |
//! | Listener | [`MAGIC`], the hash of the purpose, a nonce |
//! | Dialer | Its proof |
//! | Listener | Its proof, or zeroes if the dialer's was wrong |
//! | Either | For each message: its length in four bytes, the message, and its tag |
//!
//! Proofs and session keys are keyed hashes of both nonces. The listener proves last, so that whoever merely connects
//! learns nothing to test guesses against. A tag covers the message's number, so none can be repeated or left out.
//! Proofs and tags are compared as [`Hash`]es, in constant time.

use std::fmt;

use blake3::{Hash, Hasher};

use super::secret::Secret;

/// The longest message.
pub(crate) const MAX_MESSAGE: usize = 1 << 20;

/// Its last byte is the version of this protocol.
const MAGIC: &[u8; 8] = b"sw-gate1";
const HASH: usize = blake3::OUT_LEN;
const HELLO: usize = MAGIC.len() + 2 * HASH;
const LENGTH: usize = size_of::<u32>();

/// A secret, for one purpose.
#[derive(Clone)]
pub(super) struct Pass {
    key: [u8; HASH],
    purpose: Hash,
}

impl Pass {
    pub fn new(secret: &Secret, purpose: &str) -> Self {
        let purpose = blake3::hash(purpose.as_bytes());
        let mut key = Hasher::new_derive_key("streamwire gate 1");
        Self { key: key.update(purpose.as_bytes()).update(secret.bytes()).finalize().into(), purpose }
    }
}

/// Why a session cannot go on, in words about the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Stranger,
    OtherPurpose,
    WrongSecret,
    Corrupt,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stranger => "it is not streamwire, or is another release",
            Self::OtherPurpose => "it belongs to another job or service",
            Self::WrongSecret => "it has a different secret",
            Self::Corrupt => "a message from it failed authentication",
        })
    }
}

impl std::error::Error for Fault {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Dialer,
    Listener,
}

/// One direction of an open session.
#[derive(Default)]
struct Seal {
    key: [u8; HASH],
    count: u64,
}

impl Seal {
    fn tag(&mut self, message: &[u8]) -> Hash {
        self.count += 1;
        Hasher::new_keyed(&self.key).update(&self.count.to_le_bytes()).update(message).finalize()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Hello,
    Proof,
    Message,
    Nothing(Fault),
}

pub(super) struct Session {
    role: Role,
    pass: Pass,
    /// By role.
    nonces: [[u8; HASH]; 2],
    awaited: Awaited,
    inward: Seal,
    outward: Seal,
    /// The part of the awaited item that has come.
    item: Vec<u8>,
    /// What is to be written.
    pub output: Vec<u8>,
}

impl Session {
    pub fn new(role: Role, pass: &Pass, nonce: [u8; HASH]) -> Self {
        let mut session = Self {
            role,
            pass: pass.clone(),
            nonces: [nonce; 2],
            awaited: Awaited::Hello,
            inward: Seal::default(),
            outward: Seal::default(),
            item: Vec::new(),
            output: Vec::new(),
        };
        if role == Role::Dialer {
            session.greet();
        }
        session
    }

    /// Whether the other end has proved the secret.
    pub fn is_open(&self) -> bool {
        self.awaited == Awaited::Message
    }

    /// How many bytes complete the next item. It is never 0.
    pub fn wanted(&self) -> usize {
        let whole = match self.awaited {
            Awaited::Hello | Awaited::Nothing(_) => HELLO,
            Awaited::Proof => HASH,
            Awaited::Message => self.announced().map_or(LENGTH, |len| LENGTH + len + HASH),
        };
        whole - self.item.len()
    }

    /// Takes up to [`wanted`](Self::wanted) bytes, and gives the message that they complete. A fault is final.
    pub fn handle(&mut self, bytes: &[u8]) -> Result<Option<Vec<u8>>, Fault> {
        self.item.extend_from_slice(bytes);
        self.advance().inspect_err(|&fault| (self.awaited, self.item) = (Awaited::Nothing(fault), Vec::new()))
    }

    /// The session is open, and the message no longer than [`MAX_MESSAGE`].
    pub fn seal(&mut self, message: &[u8]) {
        assert!(self.is_open() && message.len() <= MAX_MESSAGE);
        self.output.extend((message.len() as u32).to_le_bytes());
        self.output.extend_from_slice(message);
        self.output.extend(self.outward.tag(message).as_bytes());
    }

    fn announced(&self) -> Option<usize> {
        self.item.first_chunk().map(|&length| u32::from_le_bytes(length) as usize)
    }

    fn advance(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        match self.awaited {
            Awaited::Nothing(fault) => return Err(fault),
            Awaited::Hello if self.item.iter().zip(MAGIC).any(|(got, magic)| got != magic) => {
                return Err(Fault::Stranger);
            }
            Awaited::Message if self.announced() > Some(MAX_MESSAGE) => return Err(Fault::Corrupt),
            _ if self.wanted() > 0 => return Ok(None),
            _ => {}
        }
        let item = std::mem::take(&mut self.item);
        let (body, &last) = item.split_last_chunk().ok_or(Fault::Corrupt)?;
        match self.awaited {
            Awaited::Hello => self.hear_hello(&body[MAGIC.len()..], last).map(|()| None),
            Awaited::Proof => self.hear_proof(last.into()).map(|()| None),
            _ if self.inward.tag(&body[LENGTH..]) == last => Ok(Some(body[LENGTH..].into())),
            _ => Err(Fault::Corrupt),
        }
    }

    fn greet(&mut self) {
        self.output
            .extend([&MAGIC[..], self.pass.purpose.as_bytes(), &self.nonces[self.role as usize]].concat());
    }

    fn hear_hello(&mut self, purpose: &[u8], nonce: [u8; HASH]) -> Result<(), Fault> {
        self.nonces[self.other() as usize] = nonce;
        if self.role == Role::Listener {
            self.greet();
        }
        if self.pass.purpose != *purpose {
            return Err(Fault::OtherPurpose);
        }
        if self.role == Role::Dialer {
            self.output.extend(self.derive("proof", Role::Dialer).as_bytes());
        }
        self.awaited = Awaited::Proof;
        Ok(())
    }

    fn hear_proof(&mut self, proof: Hash) -> Result<(), Fault> {
        let right = proof == self.derive("proof", self.other());
        if self.role == Role::Listener {
            self.output.extend(if right { self.derive("proof", Role::Listener).into() } else { [0; HASH] });
        }
        if !right {
            return Err(Fault::WrongSecret);
        }
        self.inward.key = self.derive("seal", self.other()).into();
        self.outward.key = self.derive("seal", self.role).into();
        self.awaited = Awaited::Message;
        Ok(())
    }

    /// A key that only the two ends of this session have.
    pub fn shared_key(&self) -> [u8; HASH] {
        self.derive("shared", Role::Listener).into()
    }

    fn other(&self) -> Role {
        if self.role == Role::Dialer { Role::Listener } else { Role::Dialer }
    }

    fn derive(&self, label: &str, role: Role) -> Hash {
        let mut hasher = Hasher::new_keyed(&self.pass.key);
        hasher.update(self.nonces.as_flattened()).update(&[role as u8]).update(label.as_bytes()).finalize()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn session(role: Role, secret: &str, purpose: &str, nonce: u8) -> Session {
        Session::new(role, &Pass::new(&Secret::new(secret).unwrap(), purpose), [nonce; HASH])
    }

    /// Gives the messages that came out, and the fault that ended them.
    fn feed(session: &mut Session, mut bytes: &[u8], piece: usize) -> (Vec<Vec<u8>>, Option<Fault>) {
        let mut messages = Vec::new();
        while !bytes.is_empty() {
            assert!((1..=MAX_MESSAGE + HASH).contains(&session.wanted()));
            let now;
            (now, bytes) = bytes.split_at(session.wanted().min(piece).min(bytes.len()));
            match session.handle(now) {
                Ok(message) => messages.extend(message),
                Err(fault) => return (messages, Some(fault)),
            }
        }
        (messages, None)
    }

    /// Gives what the dialer sent, and each end's fault.
    fn shake(dialer: &mut Session, listener: &mut Session) -> (Vec<u8>, [Option<Fault>; 2]) {
        let (mut sent, mut faults) = (Vec::new(), [None; 2]);
        for _ in 0..2 {
            sent.extend(&dialer.output);
            faults[1] = faults[1].or(feed(listener, &std::mem::take(&mut dialer.output), 7).1);
            faults[0] = faults[0].or(feed(dialer, &std::mem::take(&mut listener.output), 7).1);
        }
        (sent, faults)
    }

    #[test]
    fn both_ends_learn_what_differs() {
        let faults = |secret, purpose| {
            shake(&mut session(Role::Dialer, secret, purpose, 1), &mut session(Role::Listener, "s", "p", 2)).1
        };
        assert_eq!(faults("s", "p"), [None; 2]);
        assert_eq!(faults("t", "p"), [Some(Fault::WrongSecret); 2]);
        assert_eq!(faults("s", "q"), [Some(Fault::OtherPurpose); 2]);
    }

    #[test]
    fn recorded_bytes_are_of_no_use() {
        let (mut dialer, mut listener) =
            (session(Role::Dialer, "s", "p", 1), session(Role::Listener, "s", "p", 2));
        let (sent, _) = shake(&mut dialer, &mut listener);
        assert_eq!(dialer.shared_key(), listener.shared_key());
        assert_eq!(feed(&mut session(Role::Listener, "s", "p", 3), &sent, 99).1, Some(Fault::WrongSecret));
        dialer.seal(b"once");
        let frame = dialer.output.clone();
        assert_eq!(feed(&mut listener, &frame.repeat(2), 99), (vec![b"once".into()], Some(Fault::Corrupt)));
        assert_eq!(feed(&mut dialer, &frame, 99), (vec![], Some(Fault::Corrupt)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn noise_opens_nothing(valid in 0..=HELLO, noise in vec(any::<u8>(), 0..300), piece in 1..99usize) {
            let hello = session(Role::Dialer, "s", "p", 1).output;
            for role in [Role::Dialer, Role::Listener] {
                let mut session = session(role, "s", "p", 2);
                let (messages, _) = feed(&mut session, &[&hello[..valid], &noise].concat(), piece);
                prop_assert!(messages.is_empty() && !session.is_open() && session.item.len() < HELLO);
            }
        }

        #[test]
        fn only_the_messages_before_a_changed_byte_arrive(
            messages in vec(vec(any::<u8>(), 0..80), 1..5),
            (place, change) in (any::<Index>(), any::<u8>()),
            piece in 1..99usize,
        ) {
            let mut dialer = session(Role::Dialer, "s", "p", 1);
            let (mut stream, _) = shake(&mut dialer, &mut session(Role::Listener, "s", "p", 2));
            let mut ends = Vec::new();
            for message in &messages {
                dialer.seal(message);
                stream.append(&mut dialer.output);
                ends.push(stream.len());
            }
            let place = place.index(stream.len());
            stream[place] ^= change;
            let intact = ends.iter().filter(|&&end| change == 0 || end <= place).count();
            prop_assert_eq!(feed(&mut session(Role::Listener, "s", "p", 2), &stream, piece).0, &messages[..intact]);
        }
    }
}
