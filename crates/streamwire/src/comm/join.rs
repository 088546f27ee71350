//! Joining a job that something else has started, through an allgather that the program supplies.

use std::io;

use super::Comm;
use super::assemble::{MAX_SAYING, Seat, assemble, garbled};
use crate::bootstrap::secret::{self, Secret};
use crate::config::Config;
use crate::error::{Attempt, Result};

/// Makes a communicator of `size` ranks that can already talk, such as those of an MPI communicator.
/// The settings are those of the environment. A process may be in several such communicators at once.
///
/// Every rank calls it. It calls `allgather(mine, all)` a few times, with `mine` equally long on every rank, and
/// that must fill `all` with each rank's bytes in rank order. It is not kept, and `init_timeout` does not limit it.
/// The ranks may be on several hosts. It carries the job's key, so either strangers must not be able to read it, or
/// `STREAMWIRE_SECRET` must be set.
///
/// A failure on one rank fails the call on all, unless it is `allgather` that fails. With `device=auto`, a thread
/// that has a current CUDA context keeps that GPU.
///
/// ```
/// let comm = streamwire::join(0, 1, |mine, all| {
///     all.copy_from_slice(mine);
///     Ok(())
/// })?;
/// assert_eq!(comm.size(), 1);
/// # Ok::<(), streamwire::Error>(())
/// ```
pub fn join(
    rank: usize,
    size: usize,
    allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
) -> Result<Comm> {
    join_with(Config::from_env(), rank, size, allgather)
}

/// Like [`join`], with these settings. A rank that could not make its settings passes the error, so that the others
/// hear of it instead of waiting.
pub fn join_with(
    config: Result<Config>,
    rank: usize,
    size: usize,
    mut allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
) -> Result<Comm> {
    let secret = std::env::var_os(secret::VARIABLE).map(|_| Secret::find()).transpose();
    let config = secret.clone().and(config);
    let secret = secret.ok().flatten().map(|secret| secret.bytes().to_vec());
    let seat = Seat { keeps_context: true, secret, ..Seat::new(rank, size) };
    assemble(config, seat, |mine| gather_texts(size, &mut allgather, mine))
}

/// An allgather of texts of any lengths.
fn gather_texts(
    size: usize,
    mut allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
    text: &str,
) -> Result<Vec<String>> {
    let (attempt, mut lengths) = ("gather from the other ranks", vec![0u64; size]);
    allgather(&(text.len() as u64).to_ne_bytes(), bytemuck::cast_slice_mut(&mut lengths)).to(attempt)?;
    if let Some(rank) = lengths.iter().position(|length| !(1..=MAX_SAYING as u64).contains(length)) {
        return Err(garbled(rank));
    }
    let longest = lengths.iter().fold(1, |longest, &length| longest.max(length as usize));
    let (mut mine, mut all) = (text.as_bytes().to_vec(), vec![0; longest * size]);
    mine.resize(longest, 0);
    allgather(&mine, &mut all).to(attempt)?;
    let texts = all.chunks(longest).zip(lengths);
    Ok(texts.map(|(text, length)| String::from_utf8_lossy(&text[..length as usize]).into()).collect())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use parking_lot::Mutex;

    use super::*;
    use crate::{ErrorKind, config};

    /// Joins three threads, each of which gets its settings and its rank from `arguments`.
    fn join_threads(arguments: impl Fn(usize) -> (Result<Config>, usize) + Sync) -> [Result<Comm>; 3] {
        let (table, barrier) = (Mutex::new([const { Vec::new() }; 3]), Barrier::new(3));
        let join = |index: usize| {
            let (config, rank) = arguments(index);
            join_with(config, rank, 3, |mine, all| {
                table.lock()[index] = mine.to_vec();
                barrier.wait();
                all.copy_from_slice(&table.lock().concat());
                barrier.wait();
                Ok(())
            })
        };
        thread::scope(|scope| {
            [0, 1, 2].map(|index| scope.spawn(move || join(index))).map(|one| one.join().unwrap())
        })
    }

    fn with(name: &str, value: &str) -> Result<Config> {
        let mut config = Config { device: config::Device::None, ..Config::default() };
        config.set(name, value).map(|()| config)
    }

    #[test]
    fn ranks_connect_after_the_one_that_made_the_folder_has_left() {
        let [first, second, third] = join_threads(|rank| (with("timeout", "10"), rank)).map(Result::unwrap);
        first.close().unwrap();
        let mut received = [0];
        second.send(&[7], 2, 0).unwrap();
        third.recv(&mut received, 1, 0).unwrap();
        assert_eq!(received, [7]);
        assert_eq!(third.recv(&mut received, 0, 0).unwrap_err().kind(), ErrorKind::PeerLost);
    }

    #[test]
    fn a_failure_on_one_rank_reaches_all() {
        for setting in ["engine", "device"] {
            let config = |rank| if rank == 1 { with(setting, "999") } else { with("timeout", "10") };
            let [first, second, third] = join_threads(|rank| (config(rank), rank)).map(Result::unwrap_err);
            for other in [first, third] {
                assert_eq!(other.kind(), ErrorKind::Aborted);
                assert_eq!(other.to_string(), format!("rank 1 could not join: {second}"));
            }
        }
    }

    #[test]
    fn ranks_that_disagree_all_say_why() {
        for outcome in join_threads(|rank| (with("eager_limit", &rank.to_string()), rank)) {
            assert!(outcome.unwrap_err().to_string().contains("must agree on eager_limit"));
        }
        for outcome in join_threads(|rank| (with("timeout", "10"), 2 * rank)) {
            assert!(outcome.unwrap_err().to_string().contains("rank 1 of 3 calls itself rank 2"));
        }
    }

    #[test]
    fn a_faulty_allgather_is_an_error() {
        let refused = join(0, 1, |_, _| Err(io::Error::other("no route"))).unwrap_err();
        assert!(refused.to_string().ends_with("no route"), "{refused}");
        assert_eq!(join(0, 2, |_, _| Ok(())).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
