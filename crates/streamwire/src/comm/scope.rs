//! Nonblocking calls on borrowed memory.

use std::marker::PhantomData;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::request::Request;
use super::{Comm, receiving, sending};
use crate::address::{Destination, Source, TagFilter};
use crate::buffer::argument::{RecvBuf, SendBuf};
use crate::endpoint::{Handle, Item, Ticket};
use crate::error::{Error, Result};

/// Starts transfers on memory that is borrowed for `'env`. See [`Comm::scope`].
pub struct Scope<'env> {
    comm: &'env Comm,
    /// Each waits for its transfer when it is dropped, whatever has become of the request.
    keepers: Mutex<SmallVec<[Handle; 12]>>,
    /// Invariant, so that a borrow cannot be shorter than the scope.
    borrows: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl Comm {
    /// Runs `body`, which may start transfers on borrowed memory, and then waits for all of them.
    ///
    /// ```
    /// # let comm = streamwire::init()?;
    /// let mut received = [0; 3];
    /// comm.scope(|scope| {
    ///     let request = scope.irecv(&mut received, 0, 7)?;
    ///     scope.isend(&[1, 2, 3], 0, 7)?.wait()?;
    ///     request.wait()
    /// })?;
    /// assert_eq!(received, [1, 2, 3]);
    /// # Ok::<(), streamwire::Error>(())
    /// ```
    ///
    /// If `body` fails or panics, its receives that have no message yet are withdrawn.
    pub fn scope<'env, T, E: From<Error>>(
        &'env self,
        body: impl FnOnce(&Scope<'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let scope = Scope { comm: self, keepers: Mutex::default(), borrows: PhantomData };
        let value = body(&scope)?;
        scope.keepers.into_inner().into_iter().map(Handle::see_out).fold(Ok(()), Result::and)?;
        Ok(value)
    }
}

impl<'env> Scope<'env> {
    fn start(&self, name: &'static str, item: Item<'env>) -> Result<Request<'_>> {
        let mut ticket = self.comm.start_on_host(name, false, item)?;
        if let Ticket::Pending(handle) = &mut ticket {
            let mut keepers = self.keepers.lock();
            if keepers.len() == keepers.capacity() {
                keepers.retain(|keeper| !keeper.is_spent());
            }
            keepers.push(handle.split_borrow());
        }
        Request::new(self.comm, ticket, false)
    }

    /// Starts a send. The scope waits for it if its request does not.
    pub fn isend(
        &self,
        data: impl Into<SendBuf<'env>>,
        to: impl Into<Destination>,
        tag: u32,
    ) -> Result<Request<'_>> {
        self.start("isend", sending(data, to, tag))
    }

    /// Starts a receive. The scope waits for it if its request does not.
    pub fn irecv(
        &self,
        into: impl Into<RecvBuf<'env>>,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
    ) -> Result<Request<'_>> {
        self.start("irecv", receiving(into, from, tag))
    }
}
