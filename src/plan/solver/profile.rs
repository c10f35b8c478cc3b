//! A level for every section, stored as the steps between levels.

use std::collections::BTreeMap;

use super::part::Span;

/// Costs a logarithm per span that is set, however long the span is.
pub(super) struct Profile {
    /// The level from each key up to the next. There is always a key at section zero.
    steps: BTreeMap<u32, u64>,
}

impl Profile {
    pub fn flat(level: u64) -> Self {
        Self { steps: BTreeMap::from([(0, level)]) }
    }

    /// Levels `span` at whatever `choose` makes of the lowest and the highest level that it had.
    pub fn level(&mut self, span: Span, choose: impl FnOnce(u64, u64) -> u64) {
        let (mut lowest, mut highest) = (u64::MAX, 0);
        let mut beyond = None;
        // Walks back from the span's end to the step that its start lies on.
        while let Some((&section, &level)) = self.steps.range(..span.end).next_back() {
            beyond.get_or_insert(level);
            (lowest, highest) = (lowest.min(level), highest.max(level));
            if section <= span.start {
                break;
            }
            self.steps.remove(&section);
        }
        self.steps.insert(span.start, choose(lowest, highest));
        if let Some(level) = beyond {
            self.steps.entry(span.end).or_insert(level);
        }
    }

    /// The level spans that make up the first `sections`, from last to first.
    pub fn into_spans(self, sections: usize) -> impl Iterator<Item = (Span, u64)> {
        let mut end = sections as u32;
        self.steps.into_iter().rev().filter_map(move |(start, level)| {
            let span = Span { start, end };
            end = start;
            (span.start < span.end).then_some((span, level))
        })
    }
}
