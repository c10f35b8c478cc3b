//! The command's readers on any bytes: nothing panics, and packing a file changes nothing.

use std::io::Write;

use arbitrary::{Result, Unstructured};
use flate2::Compression;
use flate2::write::GzEncoder;

#[allow(dead_code)]
#[path = "../../src/bin/device-arena/formats/mod.rs"]
mod readers;

/// Random bytes would rarely get past a reader's first check, so these are damaged instead.
const SAMPLES: [&[u8]; 5] = [
    b"",
    b"\x80\x04",
    b"id,lower,upper,size\na,0,2,8\nb,1,3,8\n",
    include_bytes!("../data/torch-mlp.json"),
    include_bytes!("../data/torch-snapshot.pickle"),
];

fn read(file: &[u8], device: Option<&str>) -> Option<(device_arena::Trace, Option<usize>)> {
    let head = readers::head(file).unwrap();
    let contents = readers::read(&head, &file[head.len()..], device).ok()?;
    Some((contents.trace, contents.pytorch_reserved))
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let mut file = input.choose(&SAMPLES)?.to_vec();
    // Packing takes most of the time, so most cases do without.
    let is_packed = input.int_in_range(0..=15)? == 15;
    let device = *input.choose(&[None, None, Some("cpu"), Some("cuda:0")])?;
    for _ in 0..input.int_in_range(0..=3)? {
        let start = input.int_in_range(0..=file.len())?;
        let end = file.len().min(start + input.int_in_range(0..=2)?);
        let len = if input.ratio(7, 8)? { end - start } else { input.arbitrary_len::<u8>()? };
        file.splice(start..end, input.bytes(len.min(input.len()))?.iter().copied());
    }
    let plain = read(&file, device);
    if !is_packed {
        return Ok(());
    }

    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(&file).unwrap();
    let mut packed = packer.finish().unwrap();
    if !file.starts_with(b"\x1f\x8b") {
        assert_eq!(read(&packed, device), plain);
    }
    // Damage to the packed file is noticed, unless it hits a byte that means nothing.
    let at = input.choose_index(packed.len())?;
    packed[at] ^= input.arbitrary::<u8>()?;
    assert!(read(&packed, device).is_none_or(|damaged| Some(damaged) == plain));
    Ok(())
}
