use std::io::{self, Read};

use device_arena::ErrorKind::{InvalidInput, Io, Overflow};
use device_arena::trace::Step::{Alloc, Free};
use device_arena::{Lifetime, Result, Trace};

use crate::refused;

fn read(text: &str) -> Result<Trace> {
    Trace::read(text.as_bytes())
}

#[test]
fn files_as_people_save_them_give_the_same_trace() {
    let clean = Trace::new([Lifetime::new("a", 0..2, 100), Lifetime::new("b c", 1..3, 50)]);
    for text in [
        "id,lower,upper,size\na,0,2,100\nb c,1,3,50",
        "\u{feff}\"id\",lower,upper,size\r\na,0,2,100\r\nb c,1,3,50\r\n\r\n",
        "id,lower,upper,size\ra,0,2,100\rb c,1,3,50\r",
        "\n \n ID , Lower,UPPER, \"size\"\n\na , 0,\t2, \"100\"\n,,,\n\"b c\",1,3,50 \n",
        "size,upper,id,lower,,\n100,2,a,0,,\n50,3,b c,1\n",
        "buffer_id,start,end,size,offset,alignment\na,0,1,100,,\nb c,1,2,50,,\n",
        "id;lower;upper;size\na;0;2;100,0\nb c;1;3;5,0E+1\n",
        "id\tlower\tupper\tsize\t\na\t0\t2\t100\t\nb c\t1\t3\t50\t\n",
        "\u{feff}sep=;\r\nid;lower;upper;size\r\na;0;2;100\r\nb c;1;3;50\r\n",
        "A 5\" title, with size,,\n\n# by: me\nid,lower,upper,size\na,0,2,100\nb c,1,3,50",
        "```csv\nid,lower,upper,size\na,0.000,2.0,1.00E+2\nb c,1e0,30e-1,50.\n```\n",
    ] {
        assert_eq!(read(text), clean, "{text:?}");
        assert_eq!(read(text).unwrap().ignored_columns(), [""; 0]);
        assert_eq!(read(text).unwrap().warnings(), [""; 0]);
    }
}

#[test]
fn ignored_columns_are_named() {
    let trace = read(",id,lower,upper,size,hint\n7,a,0,2,1,\n").unwrap();
    assert_eq!(trace.ignored_columns(), ["unnamed column 1", "hint"]);
}

#[test]
fn what_is_wrong_is_refused_with_its_line_and_cause() {
    for (rows, kind, words) in [
        ("b,5,5,1", InvalidInput, "not above lower"),
        ("a,5,6,1", InvalidInput, "duplicate id, as in block \"a\" on line 2"),
        (",5,6,1", InvalidInput, "id is empty"),
        ("b,5,6", InvalidInput, "`size` is missing"),
        ("b,-1,6,1", InvalidInput, "`lower` is \"-1\""),
        ("b,5,6,1.5", InvalidInput, "whole number"),
        ("b,5,6,1e-999999999", InvalidInput, "whole number"),
        ("b,5,6,1 KiB", InvalidInput, "no unit"),
        ("b,5,6,70.000", InvalidInput, "thousands separator or a decimal mark"),
        ("b,5,6,\"1,024\"", InvalidInput, "thousands separator or a decimal mark"),
        ("b,5,6,1.23457E+11", InvalidInput, "a spreadsheet rounds"),
        ("b,5,6,1e999999999", Overflow, "overflows"),
        ("Total,,,100", InvalidInput, "row of totals"),
        ("b,5,6,1,,,024", InvalidInput, "7 cells"),
        ("b,5,6,1,,3", InvalidInput, "power of two"),
        ("b,5,6,1,8,16", InvalidInput, "not a multiple"),
        ("b,1,6,1,99,", InvalidInput, "clashes with block \"a\" on line 2"),
        ("\"b,5,6,1\nc,5,6,1", InvalidInput, "quote is not closed"),
        ("b,5,6,18446744073709551616", Overflow, "overflows"),
        ("b,5,6,9223372036854775800", Overflow, "overflow"),
    ] {
        for newline in ["\n", "\r\n", "\r"] {
            let text = format!("id,lower,upper,size,offset,alignment\na,0,2,100,0,\n\n{rows}\n");
            refused(read(&text.replace('\n', newline)), kind, &["line 4", words]);
        }
    }
}

#[test]
fn a_header_that_is_missing_or_ambiguous_is_refused() {
    refused(read(""), InvalidInput, &["empty"]);
    refused(read("id,lower,size\n"), InvalidInput, &["line 1", "`upper`"]);
    refused(read("Title\nid;lower;size\n"), InvalidInput, &["line 2", "`upper`"]);
    refused(read("id lower upper size\n"), InvalidInput, &["id lower", "commas"]);
    refused(read("a,0,1,8\nid,lower,upper,size\n"), InvalidInput, &["line 1", "above the header"]);
    refused(read("id,lower,upper,size\n-,s,s,KiB\n"), InvalidInput, &["line 2", "units"]);
    refused(Trace::read(&b"\x1f\x8b\x08\0"[..]), InvalidInput, &["binary", "CSV", "PyTorch"]);
    refused(Trace::read(&b"\xff\xfei\0d\0"[..]), InvalidInput, &["UTF-16"]);
    refused(read("id,lower,upper,end,size\n"), InvalidInput, &["\"upper\" and \"end\""]);
    refused(
        Trace::read(&b"id,lower,upper,size\n\xe9,0,1,1\n"[..]),
        InvalidInput,
        &["line 2", "UTF-8"],
    );
    refused(Trace::load("no-such-trace.csv"), Io, &["no-such-trace.csv"]);
}

#[test]
fn more_blocks_than_the_limit_are_refused() {
    let endless = std::iter::repeat(Lifetime::new("", 0..1, 1));
    refused(Trace::new(endless), InvalidInput, &["at most 4000000 blocks"]);
}

#[test]
fn ids_stay_text_in_a_spreadsheet_and_read_back_unchanged() {
    let ids = ["=1+1", "'=x", "@a", "-7", "'plain", "a,\"b\"\nc"];
    let trace = Trace::new(ids.map(|id| Lifetime::new(id, 0..1, 1))).unwrap();
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    let rows =
        "'=1+1,0,1,1\n''=x,0,1,1\n'@a,0,1,1\n-7,0,1,1\n'plain,0,1,1\n\"a,\"\"b\"\"\nc\",0,1,1\n";
    assert_eq!(str::from_utf8(&text).unwrap(), format!("id,lower,upper,size\n{rows}"));
    assert_eq!(Trace::read(&text[..]), Ok(trace));
}

#[test]
fn lifetimes_are_half_open() {
    let trace = read("id,lower,upper,size\nb,2,3,7\na,0,2,5\n").unwrap();
    assert_eq!((trace.steps(), trace.live_peak()), (vec![Alloc(1), Free(1), Alloc(0), Free(0)], 7));
}

#[test]
fn numbers_in_other_notations_are_exact_and_a_rounded_look_is_pointed_out() {
    let rows =
        "a;0;1;1.024E+3\nb;0;1;9007199254740993.0\nc;0;1;4\u{a0}096\u{a0}000\nd;0;1;1.05E+06";
    let trace = read(&format!("id;lower;upper;size\n{rows}")).unwrap();
    let sizes: Vec<_> = trace.blocks().iter().map(Lifetime::size).collect();
    assert_eq!(sizes, [1024, 9_007_199_254_740_993, 4_096_000, 1_050_000]);
    assert!(
        matches!(trace.warnings(), [only] if only.contains("line 5") && only.contains("1050000"))
    );
}

#[test]
fn a_last_row_of_sums_is_refused_but_a_block_called_total_is_not() {
    let with =
        |last: &str| read(&format!("id,lower,upper,size,offset\na,1,2,10\nb,2,5,20\n{last}"));
    for sums in ["Total,3,7,30", "Grand total:,3,7,30", ",3,7,30"] {
        refused(with(sums), InvalidInput, &["line 4", "sums of the columns", "+30"]);
    }
    refused(read("id,start,end,size\na,1,2,10\nb,2,5,20\nSum,3,7,30"), InvalidInput, &["sums"]);
    let long = "id,lower,upper,size\na,0,1,1\nb,1,2,1\nc,2,3,1\nd,3,4,1\ne,4,5,1\nYhteensä,10,15,5";
    refused(read(long), InvalidInput, &["line 7", "sums"]);
    for (block, warnings) in [
        ("Total,3,7,31", 0),
        ("Total,3,7,+30", 0),
        ("Total,0,5,30", 1),
        ("Total,3,7,30,256", 1),
        ("c,3,7,30", 1),
    ] {
        let trace = with(block).unwrap();
        assert_eq!((trace.blocks().len(), trace.warnings().len()), (3, warnings), "{block}");
    }
    let (like_sums, mut text) = (with("Total,3,7,+30").unwrap(), Vec::new());
    like_sums.write(&mut text).unwrap();
    assert_eq!(Trace::read(&text[..]), Ok(like_sums));
}

#[test]
#[ignore = "needs an optimised build, to reach the limit quickly"]
fn empty_lines_count_as_blank_rows_and_not_as_one_long_row() {
    let with = |lines: usize| read(&format!("id,lower,upper,size\n{}a,0,1,x", "\n".repeat(lines)));
    refused(with(17_000_000), InvalidInput, &["line 17000002", "`size`"]);
    refused(with(34_000_000), InvalidInput, &["32.0 MiB", "blank rows"]);
}

#[test]
#[ignore = "needs an optimised build, to reach the limit quickly"]
fn more_gaps_than_the_limit_are_refused() {
    let row = |id| format!("{id},0,1,1,{}\n", "0-0 ".repeat(Trace::MAX_GAPS / 4));
    let text = format!("id,lower,upper,size,gaps\n{}", String::from_iter((0..4).map(row)));
    let most = read(&text).unwrap();
    refused(read(&(text + "one,0,1,1,0-0")), InvalidInput, &["line 6", "at most 4000000 gaps"]);
    let more = [Lifetime::new("one", 0..1, 1).with_gap(0..0, 0..0)];
    refused(Trace::new([most.blocks(), &more].concat()), InvalidInput, &["at most 4000000 gaps"]);
}

#[test]
fn a_message_quotes_only_the_start_of_a_long_id() {
    let id = "é".repeat(100_000);
    for rows in [format!("{id},0,1,1\n{id},0,1,1"), format!("a,0,1,1,{id}")] {
        let message = read(&format!("id,lower,upper,size,alias\n{rows}")).unwrap_err().to_string();
        assert!(message.len() < 500 && message.contains("é\"…"), "{message}");
    }
}

#[test]
fn an_endless_row_is_refused() {
    let header = &b"id,lower,upper,size\n"[..];
    refused(Trace::read(io::repeat(b',')), InvalidInput, &["line 1", "16384 columns"]);
    refused(Trace::read(header.chain(io::repeat(b','))), InvalidInput, &["line 2", "columns"]);
    refused(Trace::read(header.chain(io::repeat(b'a'))), InvalidInput, &["line 2", "16.0 MiB"]);
    let blank = format!("{},\n", " ".repeat(1 << 20)).repeat(33);
    refused(Trace::read(header.chain(blank.as_bytes())), InvalidInput, &["blank rows"]);
    let wide = format!("id,lower,upper,size{}\n", ",x".repeat(500_000));
    refused(read(&wide), InvalidInput, &["line 1", "16384 columns"]);
}

#[test]
fn aliases_and_gaps_are_read_checked_and_written() {
    let with = |rows: &str| read(&format!("id,lower,upper,size,offset,alias,gaps\n{rows}"));
    let trace = with("c,5,7,8,,b,\na,0,2,64,,a,\nb,2,6,32,,a,\ng,0,9,16,,,7-8 0-7@4:12").unwrap();
    let gapped = Lifetime::new("g", 0..9, 16).with_gap(0..7, 4..12).with_gap(7..8, 0..0);
    assert_eq!((&trace.blocks()[3], trace.live_peak()), (&gapped, 64 + 8));
    assert_eq!([0, 1, 2, 3].map(|at| trace.allocation_of(at)), [0, 0, 0, 1]);
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    assert_eq!(Trace::read(&text[..]), Ok(trace));

    let inclusive = read("id,start,end,size,gaps\ng,0,8,16,0-6@4:12 7-7").unwrap();
    assert_eq!(inclusive.blocks(), [gapped]);
    for (rows, words) in [
        ("a,0,2,8,,x,", "id of no block"),
        ("a,0,2,8,,b,\nb,0,2,8,,a,", "circle"),
        ("a,0,2,8,0,,\nb,0,2,8,8,a,", "offsets differ"),
        ("a,0,2,8,0,,\nb,1,5,8,,a,\nc,3,4,8,0,,", "clashes"),
        ("a,0,9,8,,,1-2\nb,0,2,8,,a,", "no gaps"),
        ("a,0,9,8,,,3-Feb", "a gap is written"),
        ("a,0,9,8,,,5-10", "not within"),
        ("a,0,9,8,,,1-4 3-5", "overlaps"),
        ("a,0,9,8,,,1-4@0:9", "past the block's size"),
        ("a,0,9,8,0,,1-4@0:4\nb,1,4,5,3,,", "clashes"),
    ] {
        refused(with(rows), InvalidInput, &["line", words]);
    }
}
