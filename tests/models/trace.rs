//! The trace reader on any text: what it accepts is valid, and survives being written.

use arbitrary::{Result, Unstructured};
use device_arena::Trace;

const PIECES: &[&str] = &[
    ",",
    ",",
    ",",
    "\n",
    "\r\n",
    "\r",
    "\"",
    " ",
    "'",
    "=",
    "-",
    "0",
    "1",
    "2",
    "64",
    "a",
    ";",
    ".",
    "e",
    "Total",
    "b,0,9,8,,1-2@0:4 ",
    "c,0,9,8,a,\n",
    "é",
    "\u{feff}",
    "a,0,1,8\n",
    ",1,3,256,2,0\n",
    ",0,9,1\n",
    "18446744073709551615",
    "4611686018427387904",
];

pub fn check(input: &mut Unstructured) -> Result<()> {
    let headers = [
        "",
        "id,lower,upper,size\n",
        "buffer,start,end,size,alignment,offset\n",
        "id,lower,upper,size,alias,gaps\n",
    ];
    let mut text = input.choose(&headers)?.as_bytes().to_vec();
    if input.arbitrary()? {
        text.extend(input.bytes(input.len())?);
    }
    for _ in 0..input.int_in_range(0..=12)? {
        text.extend(input.choose(PIECES)?.bytes());
    }
    let Ok(trace) = Trace::read(&text[..]) else { return Ok(()) };
    assert!(trace.blocks().iter().all(|block| block.lower() < block.upper()
        && block.pieces().all(|(_, used)| used.len() <= trace.live_peak())));
    let mut written = Vec::new();
    trace.write(&mut written).unwrap();
    assert_eq!(Trace::read(&written[..]), Ok(trace));
    Ok(())
}
