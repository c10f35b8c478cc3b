//! A set of small numbers, one bit for each.

const WORD: usize = u64::BITS as usize;

#[derive(Default)]
pub struct Bits(Vec<u64>);

impl Bits {
    pub fn contains(&self, at: usize) -> bool {
        self.0.get(at / WORD).is_some_and(|word| word >> (at % WORD) & 1 == 1)
    }

    pub fn insert(&mut self, at: usize) {
        if self.0.len() <= at / WORD {
            self.0.resize(at / WORD + 1, 0);
        }
        self.0[at / WORD] |= 1 << (at % WORD);
    }

    pub fn remove(&mut self, at: usize) {
        self.0[at / WORD] &= !(1 << (at % WORD));
    }

    /// The first number from `at` on that is not in the set.
    pub fn next_absent(&self, mut at: usize) -> usize {
        while let Some(word) = self.0.get(at / WORD) {
            let absent = !word >> (at % WORD);
            if absent != 0 {
                return at + absent.trailing_zeros() as usize;
            }
            at = (at / WORD + 1) * WORD;
        }
        at
    }

    /// The first number from `at` on that is in the set, or `end` if there is none before that.
    pub fn next_present(&self, mut at: usize, end: usize) -> usize {
        while at < end
            && let Some(word) = self.0.get(at / WORD)
        {
            let present = word >> (at % WORD);
            if present != 0 {
                return end.min(at + present.trailing_zeros() as usize);
            }
            at = (at / WORD + 1) * WORD;
        }
        end
    }
}
