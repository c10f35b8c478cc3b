//! Generated planning problems.

use std::ops::Range;

use fastrand::Rng;

/// A block's lifetime, its size, and its offset if that is fixed.
pub type Row = (Range<u64>, usize, Option<usize>);

/// The height that every tight packing fills.
pub const TIGHT: usize = 1 << 20;

/// One block starts at each moment. Most are short-lived, and none outlives `longest`.
pub fn random(blocks: u64, longest: u64, random: &mut Rng) -> Vec<Row> {
    let row = |at: u64| {
        let upper = at + 1 + (random.u64(..longest) >> random.u32(..12));
        (at..upper, random.usize(1..1 << 20), None)
    };
    (0..blocks).map(row).collect()
}

/// Fixes about one row in `one_in`, each at a random free offset below `height`.
pub fn fix_some(rows: &mut [Row], one_in: u32, height: usize, random: &mut Rng) {
    let mut live: Vec<(u64, Range<usize>)> = Vec::new();
    for (time, size, offset) in rows {
        live.retain(|(upper, _)| *upper > time.start);
        let start = random.usize(..height - *size) / 256 * 256;
        let is_free = live.iter().all(|(_, used)| used.end <= start || used.start >= start + *size);
        if is_free && random.u32(..one_in) == 0 {
            *offset = Some(start);
            live.push((time.end, start..start + *size));
        }
    }
}

/// Makes a problem that is known to fit in [`TIGHT`].
type Family = fn(&mut Rng) -> Vec<Row>;

pub const TIGHT_FAMILIES: [(&str, Family); 8] = [
    ("cut, 60 times", |random| cut(500, 60, 1, random)),
    ("cut, 1,000 times", |random| cut(1000, 1000, 1, random)),
    ("cut, 100,000 times", |random| cut(3000, 100_000, 1, random)),
    ("cut, 256 sizes", |random| cut(600, 200, TIGHT / 256, random)),
    ("cut, with holes", |random| {
        cut(1000, 1000, 1, random).into_iter().filter(|_| random.u32(..20) > 0).collect()
    }),
    ("stacked, 16 layers", |random| stacked(16, 100, random)),
    ("stacked, 32 layers", |random| stacked(32, 200, random)),
    ("refilled", |random| refilled(40, 500, random)),
];

/// A rectangle that is cut in two, again and again, into sizes that are multiples of `unit`.
pub fn cut(blocks: usize, times: u64, unit: usize, random: &mut Rng) -> Vec<Row> {
    let mut rows = vec![(0..times, TIGHT, None)];
    while rows.len() < blocks {
        // The larger of two, so that the pieces are neither all alike nor mostly slivers.
        let area = |&at: &usize| (rows[at].0.end - rows[at].0.start) * rows[at].1 as u64;
        let at = std::cmp::max_by_key(random.usize(..rows.len()), random.usize(..rows.len()), area);
        let (time, size, _) = rows[at].clone();
        if random.bool() && time.end - time.start > 1 {
            let cut = random.u64(time.start + 1..time.end);
            rows[at].0.end = cut;
            rows.push((cut..time.end, size, None));
        } else if size > unit {
            let cut = random.usize(1..size / unit) * unit;
            rows[at].1 = cut;
            rows.push((time, size - cut, None));
        }
    }
    rows
}

/// A rectangle that is filled from the bottom, always at its lowest place, with `layers` or so.
pub fn stacked(layers: usize, times: usize, random: &mut Rng) -> Vec<Row> {
    let (mut levels, mut rows) = (vec![0; times], Vec::new());
    while let Some(start) = (0..times).min_by_key(|&at| levels[at]).filter(|&at| levels[at] < TIGHT)
    {
        let level = levels[start];
        let room = levels[start..].iter().take_while(|&&other| other == level).count();
        let end = start + random.usize(1..=times / 4).min(room);
        let size = (random.usize(1..=16) * (TIGHT / 8 / layers)).min(TIGHT - level);
        levels[start..end].fill(level + size);
        rows.push((start as u64..end as u64, size, None));
    }
    rows
}

/// Memory that is always full: at each of `times`, a few neighbours give way to new blocks.
pub fn refilled(layers: usize, times: u64, random: &mut Rng) -> Vec<Row> {
    let pieces = |bytes: usize, count: usize, time: u64, random: &mut Rng| {
        let mut cuts: Vec<_> = (1..count).map(|_| random.usize(..bytes)).collect();
        cuts.extend([0, bytes]);
        cuts.sort_unstable();
        cuts.dedup();
        cuts.windows(2).map(|ends| (time, ends[1] - ends[0])).collect::<Vec<_>>()
    };
    let (mut live, mut rows) = (pieces(TIGHT, layers, 0, random), Vec::new());
    for time in 1..times {
        let count = random.usize(1..=3).min(live.len());
        let first = random.usize(..=live.len() - count);
        let bytes = live[first..first + count].iter().map(|(_, size)| size).sum();
        let most = if live.len() < layers { 4 } else { 2 };
        let new = pieces(bytes, random.usize(1..=most), time, random);
        let old = live.splice(first..first + count, new);
        rows.extend(old.map(|(lower, size)| (lower..time, size, None)));
    }
    rows.extend(live.into_iter().map(|(lower, size)| (lower..times, size, None)));
    rows
}
