//! A set of small numbers that finds a number's neighbours in a few steps.

/// A bit for each number, and above those a bit for each word that is not zero, and so on.
pub(crate) struct NumberSet {
    levels: Vec<Vec<u64>>,
}

impl NumberSet {
    /// An empty set for the numbers up to and including `most`.
    pub fn new(mut most: usize) -> Self {
        let mut levels = Vec::new();
        while levels.is_empty() || most > 0 {
            most /= 64;
            levels.push(vec![0; most + 1]);
        }
        Self { levels }
    }

    pub fn insert(&mut self, mut number: usize) {
        for level in &mut self.levels {
            level[number / 64] |= 1 << (number % 64);
            number /= 64;
        }
    }

    pub fn remove(&mut self, mut number: usize) {
        for level in &mut self.levels {
            level[number / 64] &= !(1 << (number % 64));
            number /= 64;
            if level[number] != 0 {
                break;
            }
        }
    }

    /// The least member above `number`.
    pub fn after(&self, number: usize) -> Option<usize> {
        self.nearest(number, |bit| !1 << bit, u64::trailing_zeros)
    }

    /// The greatest member below `number`.
    pub fn before(&self, number: usize) -> Option<usize> {
        self.nearest(number, |bit| (1 << bit) - 1, u64::ilog2)
    }

    /// Climbs until a word has a bit on the `side` of the number's own, and descends by `pick`.
    fn nearest(
        &self,
        mut number: usize,
        side: impl Fn(usize) -> u64,
        pick: impl Fn(u64) -> u32,
    ) -> Option<usize> {
        for (height, level) in self.levels.iter().enumerate() {
            let bits = level[number / 64] & side(number % 64);
            number /= 64;
            if bits != 0 {
                let below = self.levels[..height].iter().rev();
                let found = number * 64 + pick(bits) as usize;
                return Some(
                    below.fold(found, |word, level| word * 64 + pick(level[word]) as usize),
                );
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::NumberSet;

    #[test]
    fn neighbours_are_those_of_an_ordered_set() {
        let mut random = fastrand::Rng::with_seed(0);
        for most in [0, 63, 64, 4095, 4096, 300_000] {
            let (mut set, mut model) = (NumberSet::new(most), std::collections::BTreeSet::new());
            for _ in 0..2000 {
                let number = random.usize(..=most);
                assert_eq!(set.after(number), model.range(number + 1..).next().copied());
                assert_eq!(set.before(number), model.range(..number).next_back().copied());
                if let Some(member) = set.after(number).filter(|_| random.bool()) {
                    set.remove(member);
                    model.remove(&member);
                } else {
                    set.insert(number);
                    model.insert(number);
                }
            }
        }
    }
}
