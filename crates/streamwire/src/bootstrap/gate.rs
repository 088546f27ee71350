//! A listener that lets in only those who know a secret, and the dialling of one.
//!
//! Both ends name a *purpose*, such as a job's identity, and meet only if it is the same.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::connection::{Connection, wait};
use super::secret::Secret;
use super::session::{Fault, Pass, Role};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::interrupt;
use crate::link::private::Private;

/// The most connections that are held before they have proved the secret.
const MAX_UNPROVEN: usize = 128;
/// How long one of them keeps its place when others wait. A member that loses it dials again.
const GRACE: Duration = Duration::from_millis(500);
/// How long a handshake may take, and so how long one address can hold a dialer up.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
/// The longest pause between two rounds of dialling.
const MAX_PAUSE: Duration = Duration::from_millis(500);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) struct Gate {
    listener: Private,
    pass: Pass,
    /// Oldest first, each with the time of its arrival.
    unproven: VecDeque<(Connection, Instant)>,
    /// Why connections cannot be accepted, and when to try again. The listener stays readable meanwhile.
    jam: Option<(Errno, Instant)>,
    /// The last caller that spoke the protocol and was turned away.
    refused: Option<(String, Fault)>,
}

impl Gate {
    /// Listens on `HOST:PORT`, as [`listen`] does.
    pub fn bind(address: &str, secret: &Secret, purpose: &str) -> Result<Self> {
        Ok(Self::new(listen(address)?, secret, purpose))
    }

    /// `listener` does not block.
    pub fn new(listener: OwnedFd, secret: &Secret, purpose: &str) -> Self {
        let pass = Pass::new(secret, purpose);
        Self { listener: listener.into(), pass, unproven: VecDeque::new(), jam: None, refused: None }
    }

    /// Where it listens, with the port that the system chose for port 0.
    pub fn address(&self) -> Result<SocketAddr> {
        net::getsockname(&self.listener).and_then(SocketAddr::try_from).to("get the listener's address")
    }

    /// Gives a caller that has proved the secret, without waiting. Call it until it gives `None`, and again
    /// when one of the [`interests`](Self::interests) is ready or at [`next_call`](Self::next_call).
    pub fn try_accept(&mut self) -> Option<Connection> {
        let now = Instant::now();
        self.take_callers(now);
        let mut index = 0;
        while let Some((connection, since)) = self.unproven.get_mut(index) {
            match connection.shake() {
                Ok(true) => return self.unproven.remove(index).map(|(connection, _)| connection),
                Ok(false) if now < *since + HANDSHAKE_LIMIT => index += 1,
                failed => {
                    if let Some(fault) = failed.err().and_then(|error| fault_of(&error)) {
                        self.refused = Some((connection.peer().into(), fault));
                    }
                    self.unproven.remove(index);
                }
            }
        }
        None
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let listener = self.closed_until().is_none().then(|| (self.listener.as_fd(), PollFlags::IN));
        self.unproven.iter().map(|(connection, _)| connection.interest()).chain(listener)
    }

    pub fn next_call(&self) -> Option<Instant> {
        let expiry = self.unproven.front().map(|(_, since)| *since + HANDSHAKE_LIMIT);
        expiry.into_iter().chain(self.closed_until()).min()
    }

    /// What may explain that someone has not come.
    pub fn trouble(&self) -> Option<String> {
        let jam = self.jam.map(|(error, _)| format!("connections cannot be accepted: {error}"));
        jam.or_else(|| {
            let (peer, fault) = self.refused.as_ref()?;
            Some(format!("a caller from {peer} was turned away, because {fault}"))
        })
    }

    /// Lets a forked child keep the listener. Callers that are not through have to dial again.
    pub fn bequeath(&mut self) -> RawFd {
        self.unproven.clear();
        self.listener.bequeath()
    }

    fn closed_until(&self) -> Option<Instant> {
        let full = self.unproven.front().filter(|_| self.unproven.len() == MAX_UNPROVEN);
        let until = full.map(|(_, since)| *since + GRACE).max(self.jam.map(|(_, until)| until));
        until.filter(|&until| until > Instant::now())
    }

    fn take_callers(&mut self, now: Instant) {
        for _ in 0..MAX_UNPROVEN {
            if self.closed_until().is_some() {
                return;
            }
            match net::acceptfrom_with(&self.listener, FLAGS) {
                Ok((socket, from)) => {
                    self.jam = None;
                    if self.unproven.len() == MAX_UNPROVEN {
                        self.unproven.pop_front();
                    }
                    let peer = from.map_or_else(|| "this host".into(), |from| show(&from));
                    let connection = Connection::new(socket.into(), Role::Listener, &self.pass, peer);
                    self.unproven.extend(connection.map(|connection| (connection, now)));
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED) => {}
                Err(error) => self.jam = Some((error, now + GRACE)),
            }
        }
    }
}

/// Opens a listener on `HOST:PORT`, where `HOST` is a name, an IPv4 address, or an IPv6 address in brackets.
///
/// A name that is no use to other hosts as this one resolves it means every address. Debian gives a host's own name a
/// loopback address, and a cluster's name for a service may be a proxy's.
pub(crate) fn listen(address: &str) -> Result<OwnedFd> {
    let (host, port) = split(address)?;
    let attempt = format!("listen on {address}");
    let is_exact = host.parse::<IpAddr>().is_ok() || host.contains(':') || host == "localhost";
    let resolved = address.to_socket_addrs().to(&attempt)?.filter(|one| is_exact || !one.ip().is_loopback());
    let wildcards = [Ipv6Addr::UNSPECIFIED.into(), IpAddr::from(Ipv4Addr::UNSPECIFIED)];
    let wildcards = wildcards.into_iter().filter(|_| !is_exact).map(|ip| SocketAddr::new(ip, port));
    let mut outcome = Err(Errno::ADDRNOTAVAIL);
    for candidate in resolved.chain(wildcards) {
        outcome = listen_on(&candidate.into());
        if !matches!(outcome, Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL)) {
            break;
        }
    }
    outcome.to(attempt)
}

/// Opens a listener on a Unix socket.
pub(crate) fn listen_at(path: &Path) -> Result<OwnedFd> {
    let listener = SocketAddrUnix::new(path).and_then(|address| listen_on(&address.into()));
    listener.to(format_args!("listen on {}", path.display()))
}

fn listen_on(address: &SocketAddrAny) -> rustix::io::Result<OwnedFd> {
    let socket = net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.address_family() == AddressFamily::INET6 {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, address)?;
    net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket)
}

/// Connects to the gate at `HOST:PORT`. It tries again until `deadline`, unless the secrets differ.
pub(crate) fn dial(
    address: &str,
    secret: &Secret,
    purpose: &str,
    deadline: Option<Instant>,
) -> Result<Connection> {
    split(address)?;
    let resolve = || Ok(address.to_socket_addrs()?.map(SocketAddrAny::from).collect());
    keep_dialling(address, resolve, &Pass::new(secret, purpose), deadline)
}

/// Like [`dial`], for a gate on a Unix socket.
pub(crate) fn dial_at(
    path: &Path,
    secret: &Secret,
    purpose: &str,
    deadline: Option<Instant>,
) -> Result<Connection> {
    let resolve = || Ok(vec![SocketAddrUnix::new(path)?.into()]);
    keep_dialling(&path.to_string_lossy(), resolve, &Pass::new(secret, purpose), deadline)
}

fn keep_dialling(
    name: &str,
    resolve: impl Fn() -> io::Result<Vec<SocketAddrAny>>,
    pass: &Pass,
    deadline: Option<Instant>,
) -> Result<Connection> {
    // The last cause for each address.
    let mut causes = std::collections::BTreeMap::new();
    let mut pause = Duration::from_millis(5);
    loop {
        let mut refused = false;
        // A name may come to exist only when its host has started.
        let addresses = resolve().map_err(|error| causes.insert(name.into(), error.to_string()));
        for address in addresses.unwrap_or_default() {
            let limit = Instant::now() + HANDSHAKE_LIMIT;
            let error = match call(&address, pass, deadline.map_or(limit, |deadline| deadline.min(limit))) {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            refused |= fault_of(&error) == Some(Fault::WrongSecret);
            let cause = causes.entry(show(&address)).or_insert_with(|| error.to_string());
            // An attempt that the deadline cut short says less than the one before it.
            if !interrupt::is_late(deadline) {
                *cause = error.to_string();
            }
        }
        let resume = Instant::now() + pause;
        while !refused && wait([], Some(deadline.map_or(resume, |deadline| deadline.min(resume)))).is_ok() {}
        if refused || interrupt::is_late(deadline) {
            let tried: Vec<_> = causes.iter().map(|(address, cause)| format!("{address}: {cause}")).collect();
            let (kind, when) =
                if refused { (ErrorKind::Invalid, "") } else { (ErrorKind::Timeout, " in time") };
            return Err(Error::new(
                kind,
                format_args!("cannot connect to {name}{when} (tried {})", tried.join("; ")),
            ));
        }
        pause = MAX_PAUSE.min(2 * pause);
    }
}

fn call(address: &SocketAddrAny, pass: &Pass, deadline: Instant) -> io::Result<Connection> {
    let socket = Private::from(net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?);
    // A port of this host that nobody listens on yet can be chosen as the source, and must stay free to listen on.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    match net::connect(&socket, address) {
        // Until the connection is made, writing gives `AGAIN`, and then the reason why it was not.
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error.into()),
    }
    if net::getsockname(&socket)? == *address {
        return Err(Errno::CONNREFUSED.into());
    }
    let mut connection = Connection::new(socket, Role::Dialer, pass, show(address))?;
    while !connection.shake()? {
        wait([connection.interest()], Some(deadline))?;
    }
    Ok(connection)
}

/// The host, without brackets, and the port.
pub(crate) fn split(address: &str) -> Result<(&str, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| {
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
        Some((host, port.parse().ok()?)).filter(|_| !host.is_empty())
    });
    parts.ok_or_else(|| {
        Error::invalid(format_args!(
            "{address:?} is not HOST:PORT, such as elm:7000, 10.0.0.1:7000 or [::1]:7000"
        ))
    })
}

fn show(address: &SocketAddrAny) -> String {
    match SocketAddr::try_from(address.clone()) {
        Ok(address) => SocketAddr::new(address.ip().to_canonical(), address.port()).to_string(),
        Err(_) => "this host".into(),
    }
}

/// The fault of an end that speaks the protocol.
fn fault_of(error: &io::Error) -> Option<Fault> {
    error.get_ref()?.downcast_ref().copied().filter(|&fault| fault != Fault::Stranger)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpStream;
    use std::thread;

    use super::super::connection::MAX_MESSAGE;
    use super::*;

    fn within(millis: u64) -> Option<Instant> {
        Some(Instant::now() + Duration::from_millis(millis))
    }

    fn secret(text: &str) -> Secret {
        Secret::new(text).unwrap()
    }

    fn open(host: &str) -> Result<(Gate, String)> {
        let gate = Gate::bind(&format!("{host}:0"), &secret("right"), "test")?;
        let address = format!("{host}:{}", gate.address()?.port());
        Ok((gate, address))
    }

    impl Gate {
        pub fn accept(&mut self, deadline: Option<Instant>) -> Option<Connection> {
            loop {
                if let Some(connection) = self.try_accept() {
                    return Some(connection);
                }
                wait(self.interests(), deadline).ok()?;
            }
        }
    }

    fn echo_through(gate: &mut Gate, address: &str) {
        let message = vec![7; MAX_MESSAGE];
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut connection = gate.accept(within(30_000)).unwrap();
                let heard = connection.recv(within(30_000)).unwrap();
                connection.send(&heard, within(30_000)).unwrap();
            });
            let mut connection = dial(address, &secret("right"), "test", within(30_000)).unwrap();
            connection.send(&message, within(30_000)).unwrap();
            assert!(connection.recv(within(30_000)).unwrap() == message);
            assert_eq!(connection.recv(within(30_000)).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        });
    }

    #[test]
    fn members_meet_at_every_form_of_address() {
        for host in ["127.0.0.1", "localhost", "[::1]"] {
            match open(host) {
                Err(error) if host == "[::1]" => eprintln!("skipping IPv6: {error}"),
                opened => opened.map(|(mut gate, address)| echo_through(&mut gate, &address)).unwrap(),
            }
        }
        for address in ["elm", "elm:", ":1", "::1:1", "elm:65536"] {
            assert!(split(address).unwrap_err().to_string().contains("is not HOST:PORT"));
        }
    }

    #[test]
    fn silent_and_noisy_callers_keep_no_member_out() {
        let (mut gate, address) = open("127.0.0.1").unwrap();
        let noises: [&[u8]; 4] = [b"", b"sw-g", b"", b"GET / HTTP/1.1\r\n\r\n"];
        let call =
            |noise: &&[u8]| TcpStream::connect(&address).and_then(|mut one| one.write(noise).map(|_| one));
        let _strays: Vec<_> =
            noises.iter().cycle().take(2 * MAX_UNPROVEN).map(|noise| call(noise).unwrap()).collect();
        echo_through(&mut gate, &address);
        assert!(gate.unproven.len() <= MAX_UNPROVEN);
        assert_eq!(gate.trouble(), None);
    }

    #[test]
    fn a_wrong_secret_is_told_at_both_ends() {
        let (mut gate, address) = open("127.0.0.1").unwrap();
        let dialer = thread::spawn(move || dial(&address, &secret("wrong"), "test", None).err().unwrap());
        while !dialer.is_finished() {
            assert!(gate.accept(within(10)).is_none());
        }
        for text in [dialer.join().unwrap().to_string(), gate.trouble().unwrap()] {
            assert!(text.contains("127.0.0.1:") && text.contains("has a different secret"), "{text}");
        }
    }

    #[test]
    fn failures_name_the_address_and_the_cause() {
        let (gate, address) = open("127.0.0.1").unwrap();
        let in_use = listen(&address).unwrap_err().to_string();
        assert!(in_use.contains(&address) && in_use.contains("in use"), "{in_use}");
        let interrupted = crate::interruptible(|| true, || dial(&address, &secret("right"), "test", None));
        assert_eq!(interrupted.err().unwrap().kind(), ErrorKind::Timeout);
        drop(gate);

        // Bound and not listening, so that nothing else can have the port.
        let holder = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&holder, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = show(&net::getsockname(&holder).unwrap());
        let error = dial(&address, &secret("right"), "test", within(100)).err().unwrap().to_string();
        assert!(error.contains(&format!("tried {address}: Connection refused")), "{error}");
    }
}
