//! Connections between programs that were started separately. Each is a job of two ranks.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::assemble::{Seat, assemble, choose_device, current_gpu};
use super::{Comm, deadline_after};
use crate::bootstrap::connection::{Connection, wait};
use crate::bootstrap::gate::{Gate, dial};
use crate::bootstrap::secret::Secret;
use crate::config::{Config, Device};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::interrupt;

const PURPOSE: &str = "a connection";
/// How long a peer that is joining may be silent once another waits, or time is up. One that was only slow dials again.
const GRACE: Duration = Duration::from_secs(2);
/// The most peers that wait for their turn with the secret proved. The rest wait in the kernel's queue.
const MAX_WAITING: usize = 16;

/// Listens on `HOST:PORT` for programs that [`connect`] with the same secret. With port 0, the system chooses one.
/// The settings are those of the environment.
///
/// With no secret, it is `STREAMWIRE_SECRET`, or else the one in `~/.streamwire/secret`, which is made if need be.
///
/// ```
/// let listener = streamwire::listen("127.0.0.1:0", Some(b"swordfish"))?;
/// let address = listener.address().to_string();
/// let peer = std::thread::spawn(move || streamwire::connect(&address, Some(b"swordfish")));
/// assert_eq!(listener.accept()?.rank(), 0);
/// assert_eq!(peer.join().unwrap()?.rank(), 1);
/// # Ok::<(), streamwire::Error>(())
/// ```
pub fn listen(address: &str, secret: Option<&[u8]>) -> Result<Listener> {
    listen_with(&Config::from_env()?, address, secret)
}

/// Like [`listen`], with these settings for every connection.
pub fn listen_with(config: &Config, address: &str, secret: Option<&[u8]>) -> Result<Listener> {
    let gate = Gate::bind(address, &given_or_default(secret)?, PURPOSE)?;
    Ok(Listener {
        address: gate.address()?,
        config: config.clone(),
        lobby: Mutex::new(Some(Lobby { gate, waiting: VecDeque::new() })),
        closed: AtomicBool::new(false),
    })
}

/// Becomes rank 1 of a communicator whose rank 0 [listens](listen) at `HOST:PORT`. The settings are those of the
/// environment, and the secret and the GPU are chosen as at the other end.
///
/// It waits for the listener to exist and to accept, for at most `init_timeout`. It fails at once if the secrets
/// differ, if the ends' settings disagree, or if either cannot set itself up.
pub fn connect(address: &str, secret: Option<&[u8]>) -> Result<Comm> {
    connect_with(&Config::from_env()?, address, secret)
}

/// Like [`connect`], with these settings.
pub fn connect_with(config: &Config, address: &str, secret: Option<&[u8]>) -> Result<Comm> {
    let deadline = deadline_after(Some(config.init_timeout));
    let (secret, config) = (given_or_default(secret)?, with_gpu_chosen(config)?);
    loop {
        let mut connection = dial(address, &secret, PURPOSE, deadline)?;
        let mut is_cut = false;
        let joined = assemble(Ok(config.clone()), seat(1, &connection), |mine| {
            let theirs = connection.send(mine.as_bytes(), deadline).and_then(|()| connection.recv(deadline));
            is_cut = theirs.is_err();
            let late = |cause| {
                Error::new(ErrorKind::Timeout, format_args!("cannot connect to {address} in time: {cause}"))
            };
            Ok(vec![String::from_utf8_lossy(&theirs.map_err(late)?).into(), mine.into()])
        });
        if !is_cut || interrupt::is_late(deadline) {
            return joined;
        }
    }
}

fn given_or_default(secret: Option<&[u8]>) -> Result<Secret> {
    secret.map_or_else(Secret::find, Secret::new)
}

/// The ends are strangers to each other's GPUs, so neither goes by its rank. Starting CUDA is slow, and so is done
/// before a peer waits for it.
fn with_gpu_chosen(config: &Config) -> Result<Config> {
    let chosen = choose_device(config, current_gpu(config).unwrap_or(0))?;
    Ok(Config {
        device: chosen.map_or(config.device, |gpu| Device::Ordinal(gpu.info.ordinal)),
        ..config.clone()
    })
}

fn seat(rank: usize, connection: &Connection) -> Seat {
    Seat { secret: Some(connection.shared_key().into()), ..Seat::new(rank, 2) }
}

/// A port at which peers [`connect`]. Any thread may use it. Its connections outlive it.
pub struct Listener {
    address: SocketAddr,
    config: Config,
    /// `None` once it is closed. The thread that accepts holds the lock.
    lobby: Mutex<Option<Lobby>>,
    closed: AtomicBool,
}

struct Lobby {
    gate: Gate,
    /// Peers that have proved the secret, oldest first.
    waiting: VecDeque<Connection>,
}

impl Listener {
    /// Where it listens, with the port that the system chose for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next peer, and returns a communicator in which this end is rank 0 and the peer rank 1. The
    /// `timeout` setting limits the wait.
    ///
    /// A caller that lacks the secret, or that fails or stalls while joining, is dropped, and the wait goes on. With
    /// `device=auto`, the GPU is that of the thread's current CUDA context, or else the first.
    pub fn accept(&self) -> Result<Comm> {
        self.accept_timeout(self.config.timeout.unwrap_or(Duration::MAX))
    }

    /// Like [`Self::accept`], with this timeout. A peer that has begun to join by then may finish, and the error
    /// says why the last caller was dropped.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Comm> {
        let deadline = deadline_after(Some(timeout));
        let config = with_gpu_chosen(&self.config)?;
        let accepted = self
            .take_turn(deadline)
            .and_then(|mut lobby| self.admit_next(lobby.as_mut().ok_or_else(closed)?, &config, deadline));
        if self.is_closed() {
            self.close();
        }
        accepted
    }

    /// Frees the port, as dropping the listener does, and ends other threads' calls of `accept`.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        // A signal handler may have interrupted the very thread that accepts, which then does this on its way out.
        if let Some(mut lobby) = self.lobby.try_lock_for(GRACE) {
            *lobby = None;
        }
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    fn take_turn(&self, deadline: Option<Instant>) -> Result<MutexGuard<'_, Option<Lobby>>> {
        loop {
            match self.lobby.try_lock_for(interrupt::INTERVAL) {
                Some(lobby) => return Ok(lobby),
                None if interrupt::is_late(deadline) => return Err(self.nobody_came(None)),
                None => interrupt::look(Instant::now()),
            }
        }
    }

    fn admit_next(&self, lobby: &mut Lobby, config: &Config, deadline: Option<Instant>) -> Result<Comm> {
        let mut trouble = None;
        while !self.is_closed() {
            lobby.let_in();
            if let Some(mut peer) = lobby.waiting.pop_front() {
                // This end speaks last, so a peer that it gives up on never believes that it has joined.
                let joined = assemble(Ok(config.clone()), seat(0, &peer), |mine| {
                    let theirs = self.hear(&mut peer, lobby, deadline).to("hear from it")?;
                    peer.send(mine.as_bytes(), deadline_after(Some(GRACE))).to("answer it")?;
                    Ok(vec![mine.into(), String::from_utf8_lossy(&theirs).into()])
                });
                match joined {
                    Ok(comm) => return Ok(comm),
                    Err(error) => trouble = Some(format!("a peer at {} was dropped: {error}", peer.peer())),
                }
                if !interrupt::is_late(deadline) {
                    continue;
                }
            }
            match wait(lobby.gate.interests(), deadline) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    return Err(self.nobody_came(trouble.or_else(|| lobby.gate.trouble())));
                }
                waited => waited.to("wait for a connection")?,
            }
        }
        Err(closed())
    }

    /// Waits for the next words of a peer that is joining, and lets others in meanwhile.
    fn hear(
        &self,
        peer: &mut Connection,
        lobby: &mut Lobby,
        deadline: Option<Instant>,
    ) -> io::Result<Vec<u8>> {
        let grace = Instant::now() + GRACE;
        while !self.is_closed() {
            if let Some(words) = peer.try_recv()? {
                return Ok(words);
            }
            lobby.let_in();
            let limit =
                if lobby.waiting.is_empty() { deadline.map(|end| end.max(grace)) } else { Some(grace) };
            let has_room = lobby.waiting.len() < MAX_WAITING;
            wait(lobby.gate.interests().filter(|_| has_room).chain([peer.interest()]), limit)?;
        }
        Err(io::ErrorKind::Interrupted.into())
    }

    fn nobody_came(&self, trouble: Option<String>) -> Error {
        let trouble = trouble.map(|trouble| format!("; {trouble}")).unwrap_or_default();
        Error::new(ErrorKind::Timeout, format_args!("nobody connected to {} in time{trouble}", self.address))
    }
}

impl Lobby {
    fn let_in(&mut self) {
        let room = MAX_WAITING - self.waiting.len();
        self.waiting.extend(std::iter::from_fn(|| self.gate.try_accept()).take(room));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the listener is closed")
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpStream;
    use std::thread;

    use super::*;

    const KEY: Option<&[u8]> = Some(b"swordfish");
    const LONG: Duration = Duration::from_secs(60);

    fn config() -> Config {
        Config { device: Device::None, timeout: Some(LONG), init_timeout: LONG, ..Config::default() }
    }

    fn open() -> (Listener, String) {
        let listener = listen_with(&config(), "127.0.0.1:0", KEY).unwrap();
        let address = listener.address().to_string();
        (listener, address)
    }

    /// Runs `first` during one call of `accept`, which must then still take a good peer.
    fn survives<T>(first: impl FnOnce(&str) -> T) {
        let (listener, address) = open();
        thread::scope(|scope| {
            let accepted = scope.spawn(|| listener.accept_timeout(LONG).unwrap());
            let _kept = first(&address);
            let peer = connect_with(&config(), &address, KEY).unwrap();
            peer.send(&[7], 0, 0).unwrap();
            let mut received = [0];
            accepted.join().unwrap().recv(&mut received, 1, 0).unwrap();
            assert_eq!(received, [7]);
        });
    }

    fn dial_as_member(address: &str) -> Connection {
        dial(address, &given_or_default(KEY).unwrap(), PURPOSE, deadline_after(Some(LONG))).unwrap()
    }

    /// Joins for so many rounds, and leaves the connection open.
    fn join_partly(address: &str, rounds: usize) -> Connection {
        let (mut connection, mut rounds) = (dial_as_member(address), 0..rounds);
        let joined = assemble(Ok(config()), seat(1, &connection), |mine| {
            rounds.next().ok_or_else(closed)?;
            connection.send(mine.as_bytes(), None).unwrap();
            Ok(vec![String::from_utf8(connection.recv(None).unwrap()).unwrap(), mine.into()])
        });
        assert_eq!(joined.unwrap_err().kind(), ErrorKind::Closed);
        connection
    }

    #[test]
    fn strangers_do_not_end_an_accept() {
        survives(|address| {
            let refused = connect_with(&config(), address, Some(b"trout")).unwrap_err();
            assert!(refused.to_string().contains("different secret"), "{refused}");
            let [silent, mut noisy] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
            noisy.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
            (silent, noisy)
        });
    }

    #[test]
    fn peers_that_fail_while_joining_do_not_end_an_accept() {
        survives(|address| {
            (0..5).for_each(|rounds| drop(join_partly(address, rounds)));
            dial_as_member(address).send(b"\xff nonsense", None).unwrap();
            let refused = connect_with(&Config { eager_limit: 1, ..config() }, address, KEY).unwrap_err();
            assert!(refused.to_string().contains("must agree on eager_limit"), "{refused}");
        });
    }

    #[test]
    fn a_peer_that_stalls_gives_way() {
        survives(|address| join_partly(address, 0));
        survives(|address| join_partly(address, 3));
    }

    #[test]
    fn a_peer_that_is_dropped_dials_again() {
        let (listener, address) = open();
        let peer = thread::spawn(move || connect_with(&config(), &address, KEY));
        drop(listener.lobby.lock().as_mut().unwrap().gate.accept(deadline_after(Some(LONG))).unwrap());
        assert_eq!(listener.accept_timeout(LONG).unwrap().rank(), 0);
        assert_eq!(peer.join().unwrap().unwrap().rank(), 1);
    }

    #[test]
    fn accepts_that_never_wait_take_a_peer() {
        let (listener, address) = open();
        let peer = thread::spawn(move || connect_with(&config(), &address, KEY));
        let mut accepted = None;
        while accepted.is_none() && !peer.is_finished() {
            accepted = listener.accept_timeout(Duration::ZERO).ok();
        }
        assert_eq!((accepted.unwrap().size(), peer.join().unwrap().unwrap().size()), (2, 2));
    }

    #[test]
    fn timeouts_name_the_address() {
        let (listener, address) = open();
        let hurried = Config { init_timeout: Duration::from_millis(20), ..config() };
        let errors = [
            listener.accept_timeout(Duration::ZERO),
            crate::interruptible(|| true, || listener.accept()),
            connect_with(&hurried, &address, KEY),
        ];
        for error in errors.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert!(error.to_string().contains(&address), "{error}");
        }
    }

    #[test]
    fn closing_ends_every_accept() {
        let (listener, address) = open();
        thread::scope(|scope| {
            let accepts = [(); 2].map(|()| scope.spawn(|| listener.accept_timeout(LONG)));
            let _joining = join_partly(&address, 1);
            listener.close();
            for accept in accepts {
                assert_eq!(accept.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
            }
        });
        assert!(listener.lobby.lock().is_none());
    }

    #[test]
    fn bad_arguments_are_refused() {
        let (_listener, address) = open();
        let refusals = [
            listen_with(&config(), "127.0.0.1:0", Some(b"")).map(drop),
            connect_with(&config(), &address, Some(b"")).map(drop),
            listen_with(&config(), "7000", KEY).map(drop),
            connect_with(&config(), "7000", KEY).map(drop),
        ];
        assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind()), [ErrorKind::Invalid; 4]);
    }
}
