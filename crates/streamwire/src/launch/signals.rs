//! Signal handlers and masks, for the launcher, the keeper and the keeper's children.

use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::c_int;

const FORWARDED: [c_int; 7] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGTSTP];

/// The socket to the keeper of the job that forwards signals, or -1.
static KEEPER: AtomicI32 = AtomicI32::new(-1);
/// How many handlers may be using [`KEEPER`].
static HANDLERS: AtomicUsize = AtomicUsize::new(0);

/// While this lives, each forwarded signal goes to the keeper as one byte.
///
/// Dropping it puts the previous handlers back, which signal-hook cannot do and a host such as
/// Python needs.
pub(super) struct Forwarding<'fd> {
    previous: Vec<(c_int, libc::sigaction)>,
    socket: PhantomData<BorrowedFd<'fd>>,
}

impl<'fd> Forwarding<'fd> {
    pub(super) fn start(keeper: BorrowedFd<'fd>) -> io::Result<Self> {
        KEEPER.compare_exchange(-1, keeper.as_raw_fd(), SeqCst, SeqCst).map_err(|_| {
            io::Error::new(
                ErrorKind::ResourceBusy,
                "another job of this process is already forwarding signals",
            )
        })?;
        let handler = forward as extern "C" fn(c_int) as libc::sighandler_t;
        let signals = FORWARDED.into_iter().filter(|&signal| !under_nohup(signal));
        let previous = signals.map(|signal| (signal, swap_action(signal, Some(&action(handler))))).collect();
        Ok(Self { previous, socket: PhantomData })
    }
}

impl Drop for Forwarding<'_> {
    fn drop(&mut self) {
        for (signal, previous) in &self.previous {
            swap_action(*signal, Some(previous));
        }
        KEEPER.store(-1, SeqCst);
        while HANDLERS.load(SeqCst) != 0 {
            std::thread::yield_now();
        }
    }
}

extern "C" fn forward(signal: c_int) {
    HANDLERS.fetch_add(1, SeqCst);
    let keeper = KEEPER.load(SeqCst);
    // SAFETY: These calls are async-signal-safe, and errno is this thread's own. `keeper` is -1, or
    // stays open until `Forwarding::drop` has seen this handler leave.
    unsafe {
        let errno = *libc::__errno_location();
        let send = |byte: u8| {
            libc::send(keeper, (&raw const byte).cast(), 1, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
        };
        send(signal as u8);
        if signal == libc::SIGTSTP {
            libc::raise(libc::SIGSTOP);
            send(libc::SIGCONT as u8);
        }
        *libc::__errno_location() = errno;
    }
    HANDLERS.fetch_sub(1, SeqCst);
}

/// While this lives, the calling thread takes no signal.
pub(super) struct Blocked(libc::sigset_t);

impl Blocked {
    pub(super) fn all() -> Self {
        let mut all = empty_set();
        // SAFETY: `all` is a valid set.
        unsafe { libc::sigfillset(&mut all) };
        Self(swap_mask(&all))
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        swap_mask(&self.0);
    }
}

/// Drops the handlers that the keeper inherited, so that its children start with the defaults.
pub(super) fn reset_handlers() {
    for signal in (1..=libc::SIGRTMAX()).filter(|&signal| !under_nohup(signal)) {
        swap_action(signal, Some(&action(libc::SIG_DFL)));
    }
}

/// Keeps a child from inheriting the keeper's mask, which blocks everything.
pub(super) fn unblock_in(command: &mut Command) {
    // SAFETY: The closure makes only async-signal-safe calls.
    unsafe {
        command.pre_exec(|| {
            swap_mask(&empty_set());
            Ok(())
        })
    };
}

/// A descriptor that is readable while a SIGCHLD, which must be blocked, is pending.
pub(super) fn child_events() -> io::Result<OwnedFd> {
    let mut set = empty_set();
    // SAFETY: `set` is a valid set, and a descriptor from signalfd has no other owner.
    unsafe {
        libc::sigaddset(&mut set, libc::SIGCHLD);
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// Names a signal for a message.
pub(super) fn name(signal: c_int) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from)
}

fn signal_name(signal: c_int) -> Option<&'static str> {
    macro_rules! names {
        ($($name:ident)*) => { match signal { $(libc::$name => Some(stringify!($name)),)* _ => None } };
    }
    names!(SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
        SIGALRM SIGTERM SIGXCPU SIGXFSZ SIGSYS)
}

fn under_nohup(signal: c_int) -> bool {
    signal == libc::SIGHUP && swap_action(signal, None).sa_sigaction == libc::SIG_IGN
}

fn action(handler: libc::sighandler_t) -> libc::sigaction {
    // SAFETY: All zeroes is a valid sigaction, with an empty mask.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    action.sa_sigaction = handler;
    action.sa_flags = libc::SA_RESTART;
    action
}

/// Gives the previous action. Does nothing for a signal whose action cannot be changed.
fn swap_action(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut previous = action(libc::SIG_DFL);
    // SAFETY: Both pointers are valid, and each caller passes the default action, `forward`, or an
    // action that was installed before.
    unsafe { libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut previous) };
    previous
}

fn empty_set() -> libc::sigset_t {
    // SAFETY: On Linux, all zeroes is the empty set.
    unsafe { mem::zeroed() }
}

fn swap_mask(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut previous = empty_set();
    // SAFETY: Both sets are valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, &mut previous) };
    previous
}
