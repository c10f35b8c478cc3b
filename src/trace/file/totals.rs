//! Tells a last row that holds the sums of the columns from a block.
//!
//! The name alone says nothing, since a block may be called "Total". The sums alone say little in a
//! short trace, where two blocks can add up to a third by chance.

use crate::trace::Lifetime;

/// So many rows do not add up to the next in every column by chance.
const BEYOND_CHANCE: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Block,
    /// It is read as a block, with a warning.
    Doubtful,
    Sums,
}

/// Whether `id` is what spreadsheets and people call a row of sums.
pub(super) fn is_label(id: &str) -> bool {
    const WORDS: [&str; 14] = [
        "total",
        "totals",
        "subtotal",
        "totale",
        "totaal",
        "sum",
        "sums",
        "suma",
        "summe",
        "gesamt",
        "итого",
        "合计",
        "总计",
        "合計",
    ];
    let id = id.to_lowercase();
    let words = id.trim_end_matches(':').trim_end();
    words.is_empty() || WORDS.contains(&words.strip_prefix("grand ").unwrap_or(words))
}

/// Judges the last of `rows`, in each of which `upper` is `end_addend` above the file's number.
pub(super) fn judge(rows: &[Lifetime], end_addend: u64) -> Verdict {
    let Some((last, above)) = rows.split_last().filter(|(_, above)| !above.is_empty()) else {
        return Verdict::Block;
    };
    let is_sum = |cell: &dyn Fn(&Lifetime) -> u64| {
        above.iter().map(|row| u128::from(cell(row))).sum::<u128>() == cell(last).into()
    };
    if !is_sum(&|row| row.size() as u64) {
        return Verdict::Block;
    }
    let times = is_sum(&Lifetime::lower) && is_sum(&|row| row.upper() - end_addend);
    // A planner has placed this row as a block, unless its offset is a sum too.
    let is_placed =
        last.offset.is_some_and(|at| at == 0 || !is_sum(&|row| row.offset.unwrap_or(0) as u64));
    let least_rows = if is_label(last.id()) { 2 } else { BEYOND_CHANCE };
    if times && !is_placed && above.len() >= least_rows {
        Verdict::Sums
    } else if is_label(last.id()) || (times && above.len() > 1) {
        Verdict::Doubtful
    } else {
        Verdict::Block
    }
}
