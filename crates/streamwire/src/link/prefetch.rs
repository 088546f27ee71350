//! Asks for the cache lines of what another core has written, so that their trips overlap.

const LINE: usize = 64;

/// Only a hint, which has no effect on other processors than x86-64.
#[inline]
pub(crate) fn prefetch<const TO_WRITE: bool, T>(item: &T) {
    let start = std::ptr::from_ref(item).cast::<u8>();
    for _line in (0..size_of::<T>()).step_by(LINE).map(|offset| start.wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: neither instruction faults, or changes a register or memory.
        unsafe {
            match TO_WRITE {
                true => {
                    std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
                }
                false => {
                    std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
                }
            }
        }
    }
}
