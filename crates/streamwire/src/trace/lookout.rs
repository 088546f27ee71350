//! Watches streams' clocks, in order to tell when they pass certain points. It makes no CUDA call.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::idle::Idle;
use crate::stream::lane::{Lane, Point};

/// Bounds the error of a time, where a core is free.
const LONGEST_NAP: Duration = Duration::from_micros(100);

/// The values of a lane's clock that are awaited, in order.
type Awaited<T> = VecDeque<(u64, T)>;

struct Watched<T> {
    lanes: Vec<(Arc<Lane>, Awaited<T>)>,
    has_news: bool,
    stopped: bool,
}

pub(crate) struct Lookout<T> {
    watched: Mutex<Watched<T>>,
    news: Condvar,
}

impl<T> Lookout<T> {
    pub fn new() -> Self {
        let watched = Watched { lanes: Vec::new(), has_news: false, stopped: false };
        Self { watched: Mutex::new(watched), news: Condvar::new() }
    }

    /// Has `item` handed out once `point` is reached.
    pub fn expect(&self, point: &Point, item: T) {
        let Watched { lanes, has_news, stopped: false } = &mut *self.watched.lock() else { return };
        let index = lanes.iter().position(|(lane, _)| Arc::ptr_eq(lane, &point.lane)).unwrap_or_else(|| {
            lanes.push((Arc::clone(&point.lane), VecDeque::new()));
            lanes.len() - 1
        });
        let queue = &mut lanes[index].1;
        queue.insert(queue.partition_point(|&(value, _)| value <= point.value), (point.value, item));
        *has_news = true;
        self.news.notify_one();
    }

    /// Hands out items until it is stopped, and then those that are due.
    pub fn watch(&self, mut sighted: impl FnMut(T)) {
        let (mut idle, mut due, mut watched) = (Idle::default(), Vec::new(), self.watched.lock());
        loop {
            watched.lanes.retain_mut(|(lane, queue)| {
                let now = lane.now();
                due.extend(queue.drain(..queue.partition_point(|&(value, _)| value <= now)));
                !queue.is_empty()
            });
            if std::mem::take(&mut watched.has_news) || !due.is_empty() {
                idle.reset();
                MutexGuard::unlocked(&mut watched, || due.drain(..).for_each(|(_, item)| sighted(item)));
            } else if watched.stopped {
                return watched.lanes.clear();
            } else if let Some(nap) = MutexGuard::unlocked(&mut watched, || idle.pause(16, || false))
                && !(watched.has_news || watched.stopped)
            {
                match watched.lanes.is_empty() {
                    true => self.news.wait(&mut watched),
                    false => _ = self.news.wait_for(&mut watched, nap.min(LONGEST_NAP)),
                }
            }
        }
    }

    pub fn stop(&self) {
        self.watched.lock().stopped = true;
        self.news.notify_one();
    }
}
