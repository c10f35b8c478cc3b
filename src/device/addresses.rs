//! How many addresses a device of the default capacity claims.
//!
//! Addresses can be short: under `ulimit -v`, under valgrind, or on a board with 39 bits of them.
//! A device then takes only a share, so that the rest of the process can go on allocating. It reads
//! how many are left from the system. To find that out by claiming them would make another thread's
//! `malloc` fail meanwhile.

use std::sync::Mutex;

use crate::align::Alignment;
use crate::error::Result;
use crate::sync::ForkDelay;

/// After a refusal, the next claim is this many times smaller. Small steps would end just under a
/// bound that the system did not tell of, and so take all that is left.
const STEP_DOWN: usize = 4;

/// Claims `wish` bytes of addresses or, if that is less, one of so many `parts` of those that the
/// process has left. The first claim that succeeds is kept.
pub(crate) fn claim_share<T>(
    wish: usize,
    parts: usize,
    unit: Alignment,
    claim: impl Fn(usize) -> Result<T>,
) -> Result<T> {
    // Two threads that counted at once would each take a share of the same addresses.
    static CLAIMING: Mutex<()> = Mutex::new(());
    let whole_units = |bytes| unit.round_down(bytes).max(unit.get());

    let no_fork = ForkDelay::new();
    let alone = CLAIMING.lock();
    let mut size = whole_units(wish.min(left() / parts));
    let mut claimed = claim(size);
    while claimed.is_err() && size > unit.get() {
        size = whole_units(size / STEP_DOWN);
        claimed = claim(size);
    }
    drop((alone, no_fork));

    if size < unit.round_down(wish) {
        tracing::debug!(size, "address space is short: claiming a share of it");
    }
    claimed
}

/// The longest range that the process could claim, as far as the system tells.
#[cfg(target_os = "linux")]
fn left() -> usize {
    // The kernel puts the first thread's stack, where these random bytes lie, at the top of the
    // address space. Valgrind puts it at the top of the part that it leaves to the program.
    // SAFETY: `getauxval` has no preconditions.
    let top = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
    match std::fs::read("/proc/self/maps") {
        Ok(maps) => left_between(&String::from_utf8_lossy(&maps), top, allowed()),
        Err(_) => allowed().min(top),
    }
}

#[cfg(all(unix, not(target_os = "linux")))]
fn left() -> usize {
    allowed()
}

#[cfg(windows)]
fn left() -> usize {
    super::cpu::free_addresses()
}

/// The bound of `ulimit -v`.
#[cfg(unix)]
fn allowed() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the system writes one structure, or nothing.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    limit.rlim_cur as usize
}

/// The longest gap below `top`, or what the mappings leave of `allowed` if that is less.
/// `maps` has a line for each mapping, in order, that starts with `start-end` in hexadecimal.
#[cfg(target_os = "linux")]
fn left_between(maps: &str, top: usize, allowed: usize) -> usize {
    let range = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let (mut mapped, mut longest_gap, mut last_end) = (0, 0, 0);
    for mapping in maps.lines().filter_map(range) {
        mapped += mapping.len();
        longest_gap = longest_gap.max(mapping.start.min(top).saturating_sub(last_end));
        last_end = mapping.end;
    }
    longest_gap.min(allowed.saturating_sub(mapped))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::device::pages::HUGE_PAGE;
    use crate::error::error;

    const GIB: usize = 1 << 30;

    #[test]
    fn a_bound_that_cannot_be_read_costs_only_refusals() {
        let granted = RefCell::new(Vec::new());
        let claim = |size| {
            if size > 40 << 20 {
                return Err(error!(OutOfMemory, "refused"));
            }
            granted.borrow_mut().push(size);
            Ok(size)
        };
        assert_eq!(claim_share(64 << 20, 2, HUGE_PAGE, claim), Ok(16 << 20));
        assert_eq!(granted.into_inner(), [16 << 20]);

        let refuse = |_| Err::<(), _>(error!(OutOfMemory, "refused"));
        assert!(claim_share(GIB, 2, HUGE_PAGE, refuse).is_err());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_board_with_39_bits_has_its_longest_gap_or_what_the_limit_leaves() {
        let maps = "5500000000-5540000000 r-xp 00000000 b3:02 71 /usr/bin/engine\n\
                    5f00000000-7f00000000 ---p 00000000 00:00 0\n\
                    7fc0000000-8000000000 rw-p 00000000 00:00 0 [stack]\n";
        assert_eq!(left_between(maps, 0x7f_ffff_f000, usize::MAX), 340 * GIB);
        assert_eq!(left_between(maps, 0x7f_ffff_f000, 140 * GIB), 10 * GIB);
        assert_eq!(left_between(maps, 0x7f_ffff_f000, GIB), 0);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn what_lies_above_the_stack_is_not_the_programs() {
        let maps = "00108000-40000000 r-xp 00000000 fe:00 71 /usr/bin/engine\n\
                    1000000000-1fc0000000 rwxp 00000000 00:00 0\n\
                    1ffeffe000-1fff001000 rw-p 00000000 00:00 0\n\
                    7fe25b6ae000-7fe25b6b2000 r--p 00000000 00:00 0 [vvar]\n";
        assert_eq!(left_between(maps, 0x1f_ff00_0fde, usize::MAX), 63 * GIB);
    }
}
