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
    ] {
        assert_eq!(read(text), clean, "{text:?}");
        assert_eq!(read(text).unwrap().ignored_columns(), [""; 0]);
    }
}

#[test]
fn ignored_columns_are_named() {
    let trace = read(",id,lower,upper,size,gaps\n7,a,0,2,1,\n").unwrap();
    assert_eq!(trace.ignored_columns(), ["unnamed column 1", "gaps"]);
}

#[test]
fn what_is_wrong_is_refused_with_its_line_and_cause() {
    for (rows, kind, words) in [
        ("b,5,5,1", InvalidInput, "not above lower"),
        ("a,5,6,1", InvalidInput, "duplicate id, as in block \"a\" on line 2"),
        (",5,6,1", InvalidInput, "id is empty"),
        ("b,5,6", InvalidInput, "`size` is missing"),
        ("b,-1,6,1", InvalidInput, "`lower` is \"-1\""),
        ("b,5,6,1.5E+9", InvalidInput, "whole number"),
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
    refused(read("id;lower;upper;size\n"), InvalidInput, &["id;lower", "commas"]);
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
