//! Lists that a call borrows from its thread, so that the steady state allocates nothing.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

/// Declares the thread's spare list of a type.
macro_rules! spare {
    ($name:ident: $type:ty) => {
        thread_local! {
            static $name: std::cell::Cell<Vec<$type>> = const { std::cell::Cell::new(Vec::new()) };
        }
    };
}
pub(crate) use spare;

type Home<T> = &'static LocalKey<Cell<Vec<T>>>;

/// An empty list with the capacity that it last had. `T` is `Kept` with any lifetimes.
pub(crate) struct Scratch<T, Kept: 'static = T> {
    list: Vec<T>,
    home: Home<Kept>,
}

/// Collecting from a list's own iterator keeps its allocation.
#[inline]
fn emptied<A, B>(mut list: Vec<A>) -> Vec<B> {
    list.clear();
    list.into_iter().map(|_| unreachable!("the list is empty")).collect()
}

impl<T, Kept> Scratch<T, Kept> {
    pub fn borrow(home: Home<Kept>) -> Self {
        Self { list: emptied(home.try_with(Cell::take).unwrap_or_default()), home }
    }
}

impl<T, Kept> Drop for Scratch<T, Kept> {
    fn drop(&mut self) {
        let list = emptied(std::mem::take(&mut self.list));
        // A thread that is ending keeps nothing.
        let _ = self.home.try_with(|home| home.set(list));
    }
}

impl<T, Kept> Deref for Scratch<T, Kept> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.list
    }
}

impl<T, Kept> DerefMut for Scratch<T, Kept> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.list
    }
}
