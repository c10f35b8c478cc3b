//! Repeatable randomness, and the lengths of randomised attempts.

/// The SplitMix64 generator. It always starts from the same state, so that plans repeat.
#[derive(Default)]
pub(super) struct Random(u64);

impl Random {
    /// A number in `0..limit`, or zero if that is empty.
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        ((u128::from(bits) * u128::from(limit)) >> 64) as u64
    }

    pub fn pick<T: Copy, const N: usize>(&mut self, options: [T; N]) -> T {
        options[self.below(N as u64) as usize]
    }
}

/// Luby's sequence 1, 1, 2, 1, 1, 2, 4, …, from index zero. When the right length for an attempt is
/// unknown, it gives each length an equal share of the time.
pub(super) fn luby(index: u64) -> u64 {
    let mut position = index + 1;
    while !(position + 1).is_power_of_two() {
        position -= (1 << position.ilog2()) - 1;
    }
    position.div_ceil(2)
}
