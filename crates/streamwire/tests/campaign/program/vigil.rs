//! Ends a rank's waits for another that is alive, but has given their step up.
//!
//! A rank whose call fails at once for a lost peer never makes its transfers with the others, and the library cannot know
//! that they will not come. A real program would tell the others or exit. Here the rank says so in the ledger.

use std::cell::RefCell;

use crate::ledger::Row;

struct Vigil {
    rows: Vec<&'static Row>,
    step: u64,
    fired: bool,
}

thread_local! {
    static VIGIL: RefCell<Vigil> = const { RefCell::new(Vigil { rows: Vec::new(), step: 0, fired: false }) };
}

/// Runs `calls`, which end as if by a timeout once one of `rows` has deserted `step`.
pub fn keep<T>(rows: Vec<&'static Row>, step: u64, calls: impl FnOnce() -> T) -> T {
    fn is_deserted() -> bool {
        VIGIL.with_borrow_mut(|vigil| {
            vigil.fired = vigil.rows.iter().any(|row| row.has_deserted(vigil.step));
            vigil.fired
        })
    }
    VIGIL.set(Vigil { rows, step, fired: false });
    streamwire::interruptible(is_deserted, calls)
}

/// Whether a wait of `step` has been ended.
pub fn has_fired(step: u64) -> bool {
    VIGIL.with_borrow(|vigil| vigil.fired && vigil.step == step)
}
