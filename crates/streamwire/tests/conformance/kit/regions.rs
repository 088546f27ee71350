//! Regions that a case shares out, and one-sided calls in any order.

use std::time::Duration;

use streamwire::{At, Buffer, Comm, KEY_LEN, Permission, Region, Remote, Result, Source, Stream};

use super::{Kind, Order, Outcome, Rank};

impl Rank<'_> {
    /// The kinds of memory that can be registered.
    pub fn region_kinds(&self) -> Vec<Kind> {
        self.kinds().iter().copied().filter(|&kind| kind != Kind::Pool).collect()
    }

    /// Sends every rank the key of `owner`'s region, which only that rank passes.
    pub fn share_key(&self, owner: usize, region: Option<&Region>) -> Outcome<[u8; KEY_LEN]> {
        let mut key = region.map_or([0; KEY_LEN], |region| *region.key());
        self.broadcast(&mut key, owner)?;
        Ok(key)
    }

    /// Each of two ranks registers a buffer, and attaches the other's.
    pub fn swap_regions(&self, buffer: &Buffer<u8>, signals: usize) -> Outcome<(Region, Remote)> {
        let (region, mut key) = (self.register(buffer, Permission::ReadWrite, signals)?, [0; KEY_LEN]);
        self.exchange([(region.key(), self.peer(), 0)], [(&mut key, self.peer(), 0)])?;
        let remote = self.attach(&key)?;
        self.side.meet()?;
        Ok((region, remote))
    }

    pub fn ordered(&self, order: Order) -> Ordered<'_> {
        Ordered { comm: self.comm.clone(), stream: self.stream(order), timeout: self.config().timeout }
    }
}

/// Makes the one-sided calls of a thread or of a stream.
pub struct Ordered<'a> {
    comm: Comm,
    stream: Option<Stream<'a>>,
    timeout: Option<Duration>,
}

impl Ordered<'_> {
    pub fn within(self, timeout: Duration) -> Self {
        Self { comm: self.comm.with_timeout(timeout), timeout: Some(timeout), ..self }
    }

    pub fn put(&self, remote: &Remote, data: &Buffer<u8>, at: impl Into<At>, signal: Option<usize>) -> Result<()> {
        match (self.stream, signal) {
            (None, None) => remote.put(data, at),
            (None, Some(signal)) => remote.put_signal(data, at, signal),
            (Some(stream), None) => self.comm.on(stream).put(remote, data, at),
            (Some(stream), Some(signal)) => self.comm.on(stream).put_signal(remote, data, at, signal),
        }
    }

    pub fn get(&self, remote: &Remote, into: &Buffer<u8>, at: impl Into<At>) -> Result<()> {
        match self.stream {
            None => remote.get(into, at),
            Some(stream) => self.comm.on(stream).get(remote, into, at),
        }
    }

    pub fn signal(&self, remote: &Remote, signal: usize) -> Result<()> {
        self.stream.map_or_else(|| remote.signal(signal), |stream| self.comm.on(stream).signal(remote, signal))
    }

    pub fn flush(&self, remote: &Remote) -> Result<()> {
        self.stream.map_or_else(|| remote.flush(), |stream| self.comm.on(stream).flush(remote))
    }

    pub fn wait(&self, region: &Region, signal: usize, take: u32, peer: impl Into<Source>) -> Result<()> {
        match self.stream {
            None => region.with_timeout(self.timeout).wait(signal, take, peer),
            Some(stream) => self.comm.on(stream).wait_signal(region, signal, take, peer),
        }
    }
}
