//! A placed trace as one self-contained SVG: time across, offset up.

use std::fmt::{self, Write};
use std::ops::Range;

use bytesize::ByteSize;
use device_arena::{Lifetime, Trace};

const LEFT: f64 = 84.0;
const TOP: f64 = 64.0;
const WIDTH: f64 = 1080.0;
const HEIGHT: f64 = 480.0;
const MIB: f64 = (1 << 20) as f64;
/// The bytes of SVG for blocks that have a rectangle of their own. The smallest of the rest are
/// drawn as one shape on a grid, which takes under 0.6 MB however many they are.
const RECTANGLE_BUDGET: usize = 1_350_000;
const GRID: f64 = 3.0;
/// Each class's blocks are a quarter the size of the next's, so that neighbours usually differ.
const COLOURS: [&str; 6] = ["#8ecae6", "#f6bd60", "#84c69b", "#c9a7e0", "#f2a08d", "#6fa3d6"];
const LONGEST_ID: usize = 200;

#[derive(Clone, Copy)]
pub struct Limit {
    pub name: &'static str,
    pub bytes: usize,
}

struct Scale {
    time: Range<u64>,
    bytes: f64,
}

impl Scale {
    fn x(&self, time: u64) -> f64 {
        LEFT + (time - self.time.start) as f64 / (self.time.end - self.time.start) as f64 * WIDTH
    }

    fn y(&self, bytes: f64) -> f64 {
        TOP + HEIGHT - bytes / self.bytes * HEIGHT
    }

    /// Left, top, width and height. Nothing is drawn too thin to see.
    fn rectangle(&self, solid: &Solid) -> [f64; 4] {
        let (left, top) = (self.x(solid.time.start), self.y(solid.end as f64));
        [
            left,
            top,
            (self.x(solid.time.end) - left).max(0.5),
            (solid.size as f64 / self.bytes * HEIGHT).max(0.5),
        ]
    }
}

/// What is drawn as one rectangle: a block, or one piece of a block that has gaps.
struct Solid<'a> {
    id: &'a str,
    time: Range<u64>,
    size: usize,
    /// The offset just above it.
    end: usize,
}

fn solids(blocks: &[Lifetime]) -> impl Iterator<Item = Solid<'_>> {
    blocks.iter().flat_map(|block| {
        let offset = block.offset().unwrap_or(0);
        block.pieces().map(move |(time, bytes)| Solid {
            id: block.id(),
            time,
            size: bytes.len(),
            end: offset + bytes.end,
        })
    })
}

pub fn draw(trace: &Trace, title: &str, limit: Option<Limit>) -> Result<String, fmt::Error> {
    let solids = || solids(trace.allocations().blocks());
    let height = solids().map(|solid| solid.end).max().unwrap_or(0);
    // A limit far above the blocks would flatten them.
    let drawn_limit = limit.filter(|limit| limit.bytes / 3 <= height);
    let times = || trace.blocks().iter().flat_map(|block| [block.lower(), block.upper()]);
    let scale = Scale {
        time: times().min().unwrap_or(0)..times().max().unwrap_or(1),
        bytes: height.max(drawn_limit.map_or(1, |limit| limit.bytes.max(1))) as f64 * 1.03,
    };

    let mut svg = String::new();
    let (full_width, full_height) = (LEFT + WIDTH + 36.0, TOP + HEIGHT + 56.0);
    writeln!(
        svg,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{full_width}" height="{full_height}" viewBox="0 0 {full_width} {full_height}" font-family="sans-serif" font-size="13" fill="#222">"##
    )?;
    writeln!(
        svg,
        r##"<style>.b rect:hover{{fill:#222}}</style><path d="M0 0H{full_width}V{full_height}H0z" fill="#fff"/>"##
    )?;
    axes(&mut svg, &scale)?;
    let merged = rectangles(&mut svg, &scale, solids().collect())?;
    live_line(&mut svg, &scale, solids())?;

    let size = |bytes: usize| ByteSize(bytes as u64);
    writeln!(
        svg,
        r#"<text x="{LEFT}" y="24" font-size="16" font-weight="bold">{}</text>"#,
        Text(title)
    )?;
    write!(
        svg,
        r#"<text x="{LEFT}" y="48">{} blocks, up to {}"#,
        trace.blocks().len(),
        size(height)
    )?;
    if merged > 0 {
        write!(svg, " (the {merged} smallest in grey, without hover)")?;
    }
    write!(
        svg,
        r#"<tspan dx="24" font-weight="bold">— live bytes, peak {}</tspan>"#,
        size(trace.live_peak())
    )?;
    if let Some(Limit { name, bytes }) = limit {
        let note = if drawn_limit.is_some() { "" } else { " (above the picture)" };
        write!(
            svg,
            r##"<tspan dx="24" font-weight="bold" fill="#c1121f">- - {name} {}{note}</tspan>"##,
            size(bytes)
        )?;
    }
    writeln!(svg, "</text>")?;
    if let Some(limit) = drawn_limit {
        let y = scale.y(limit.bytes as f64);
        writeln!(
            svg,
            r##"<path d="M{LEFT} {y:.1}h{WIDTH}" stroke="#c1121f" stroke-width="1.5" stroke-dasharray="7 4"/>"##
        )?;
    }
    writeln!(svg, "</svg>")?;
    Ok(svg)
}

fn axes(svg: &mut String, scale: &Scale) -> fmt::Result {
    let (bottom, step) = (TOP + HEIGHT, round_step(scale.bytes / MIB));
    let decimals = (-step.log10()).ceil().max(0.0) as usize;
    for mib in (0..).map(|n| f64::from(n) * step).take_while(|mib| mib * MIB <= scale.bytes) {
        let y = scale.y(mib * MIB);
        write!(svg, r##"<path d="M{LEFT} {y:.1}h{WIDTH}" stroke="#e4e4e4"/>"##)?;
        writeln!(
            svg,
            r#"<text x="{}" y="{:.1}" text-anchor="end">{mib:.decimals$}</text>"#,
            LEFT - 8.0,
            y + 4.0
        )?;
    }
    let step = round_step((scale.time.end - scale.time.start) as f64).max(1.0) as u64;
    let ticks = std::iter::successors(scale.time.start.checked_next_multiple_of(step), |time| {
        time.checked_add(step)
    });
    for time in ticks.take_while(|&time| time <= scale.time.end) {
        let x = scale.x(time);
        write!(svg, r##"<path d="M{x:.1} {bottom}v5" stroke="#222"/>"##)?;
        writeln!(
            svg,
            r#"<text x="{x:.1}" y="{}" text-anchor="middle">{time}</text>"#,
            bottom + 20.0
        )?;
    }
    writeln!(svg, r##"<path d="M{LEFT} {TOP}V{bottom}h{WIDTH}" stroke="#222" fill="none"/>"##)?;
    writeln!(
        svg,
        r#"<text x="{}" y="{}" text-anchor="middle">time</text>"#,
        LEFT + WIDTH / 2.0,
        bottom + 42.0
    )?;
    writeln!(
        svg,
        r#"<text transform="translate(18 {}) rotate(-90)" text-anchor="middle">offset (MiB)</text>"#,
        TOP + HEIGHT / 2.0
    )
}

/// 1, 2 or 5 times a power of ten, which cuts `span` into at most ten parts.
fn round_step(span: f64) -> f64 {
    let unit = 10f64.powf((span / 10.0).log10().floor());
    [1.0, 2.0, 5.0]
        .map(|n| n * unit)
        .into_iter()
        .find(|step| span / step <= 10.0)
        .unwrap_or(10.0 * unit)
}

/// Draws the blocks, and gives the number that had to be merged.
fn rectangles(
    svg: &mut String,
    scale: &Scale,
    mut blocks: Vec<Solid>,
) -> Result<usize, fmt::Error> {
    blocks.sort_unstable_by_key(|block| {
        std::cmp::Reverse(u128::from(block.time.end - block.time.start) * block.size as u128)
    });
    let mut by_colour = COLOURS.map(|_| String::new());
    let mut rest = &blocks[..];
    while let [block, others @ ..] = rest
        && by_colour.iter().map(String::len).sum::<usize>() < RECTANGLE_BUDGET
    {
        let [x, y, width, height] = scale.rectangle(block);
        let outline = if width.min(height) > 3.0 { r##" stroke="#fff""## } else { "" };
        writeln!(
            by_colour[block.size.ilog2() as usize / 2 % COLOURS.len()],
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}"{outline}><title>{}: {} bytes</title></rect>"#,
            Text(block.id),
            block.size,
        )?;
        rest = others;
    }
    merged(svg, scale, rest)?;
    for (colour, rectangles) in COLOURS.iter().zip(by_colour) {
        write!(svg, "<g class=\"b\" fill=\"{colour}\" stroke-width=\".6\">\n{rectangles}</g>\n")?;
    }
    Ok(rest.len())
}

/// One path over the cells of the grid that any of `blocks` touches.
fn merged(svg: &mut String, scale: &Scale, blocks: &[Solid]) -> fmt::Result {
    let (columns, rows) = ((WIDTH / GRID) as usize, (HEIGHT / GRID) as usize);
    let cells = |start: f64, len: f64, count: usize| {
        ((start / GRID) as usize).min(count - 1)..=(((start + len) / GRID) as usize).min(count - 1)
    };
    let mut grid = vec![vec![false; columns]; rows];
    for block in blocks {
        let [x, y, width, height] = scale.rectangle(block);
        grid[cells(y - TOP, height, rows)]
            .iter_mut()
            .for_each(|row| row[cells(x - LEFT, width, columns)].fill(true));
    }
    write!(
        svg,
        r##"<path transform="translate({LEFT} {TOP}) scale({GRID})" stroke="#d0d0d0" d="M0 0"##
    )?;
    for (y, row) in grid.iter().enumerate() {
        let mut x = 0;
        for run in row.chunk_by(|a, b| a == b) {
            if run[0] {
                write!(svg, "M{x} {y}.5h{}", run.len())?;
            }
            x += run.len();
        }
    }
    writeln!(svg, "\"/>")
}

/// The most bytes that are live within each column of pixels.
fn live_line<'a>(
    svg: &mut String,
    scale: &Scale,
    solids: impl Iterator<Item = Solid<'a>>,
) -> fmt::Result {
    let mut columns = vec![0; WIDTH as usize];
    let (mut live, mut since) = (0, scale.time.start);
    let changes =
        |Solid { time, size, .. }| [(time.start, size as i64), (time.end, -(size as i64))];
    let mut changes: Vec<_> = solids.flat_map(changes).collect();
    changes.sort_unstable_by_key(|&(time, _)| time);
    for (time, change) in changes {
        if time > since {
            let first = ((scale.x(since) - LEFT) as usize).min(columns.len() - 1);
            let last = ((scale.x(time) - LEFT).ceil() as usize).clamp(first + 1, columns.len());
            columns[first..last].iter_mut().for_each(|most| *most = live.max(*most));
        }
        (live, since) = (live + change, time);
    }
    write!(
        svg,
        r##"<path fill="none" stroke="#222" stroke-width="1.2" pointer-events="none" d="M{LEFT} {}"##,
        TOP + HEIGHT
    )?;
    for run in columns.chunk_by(|a, b| a == b) {
        write!(svg, "V{:.1}h{}", scale.y(run[0] as f64), run.len())?;
    }
    writeln!(svg, "\"/>")
}

/// A user's text as XML character data.
struct Text<'a>(&'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut chars = self.0.chars();
        chars.by_ref().take(LONGEST_ID).try_for_each(|char| match char {
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            // XML has no way to hold most of these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => char.escape_default().fmt(f),
            _ => f.write_char(char),
        })?;
        f.write_str(if chars.next().is_some() { "…" } else { "" })
    }
}
