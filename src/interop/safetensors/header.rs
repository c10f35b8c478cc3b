//! The two JSON texts of a checkpoint: a file's header, and the index of a sharded one.
//!
//! A file is the header's length in 8 bytes, the header, and then the tensors with no gaps. The
//! `safetensors` crate reads each entry and checks that they fit together. The entries are taken
//! one at a time, so that an error can name its tensor and a name that is given twice is noticed.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::{Component, Path};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{Deserialize, Deserializer, Error as _, IgnoredAny, MapAccess, Visitor};

use crate::error::{Error, Result, Size, error};
use crate::shape::{DType, Shape};

/// The format's limit on a header. An index is given the same.
const MAX_JSON_BYTES: usize = 100_000_000;

/// Each tensor of `file`: its name, its shape, and the offset of its first byte in the file.
pub(super) fn tensors(file: &[u8]) -> Result<Vec<(String, Shape, usize)>> {
    check_format(file)?;
    let (header, data) = split(file)?;
    let Entries::<TensorInfo>(entries) = serde_json::from_slice(header)
        .map_err(|cause| error!(InvalidInput, "the header is malformed: {cause}"))?;
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(_, info)| info.data_offsets);

    let data_start = file.len() - data.len();
    let locate = |(name, info): &(String, TensorInfo)| {
        let shape = shape(info, data.len())
            .map_err(|cause| Error::new(cause.kind(), format!("tensor {name:?}: {cause}")))?;
        Ok((name.clone(), shape, data_start + info.data_offsets.0))
    };
    let tensors = entries.iter().map(locate).collect::<Result<_>>()?;
    let whole = Metadata::new(None, entries)
        .map_err(|cause| error!(InvalidInput, "the tensors overlap or leave a gap: {cause}"))?;
    match data.len() - whole.data_len() {
        0 => Ok(tensors),
        extra => Err(error!(InvalidInput, "the file has {} after its last tensor", Size(extra))),
    }
}

/// Puts the file's name before an error's message.
pub(super) fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |cause| Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}

/// Names what people often have in place of a checkpoint. Read as the length of a header, each of
/// these starts is over the limit, so no safetensors file has one.
fn check_format(file: &[u8]) -> Result<()> {
    let others: [(&[u8], &str); 3] = [
        (b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` gets the weights"),
        (b"GGUF", "a GGUF file, not safetensors; `Weights::map` opens those"),
        (
            b"PK\x03\x04\0\0\x08\x08",
            "a zip file, as `torch.save` writes; convert it to safetensors",
        ),
    ];
    match others.iter().find(|(start, _)| file.starts_with(start)) {
        Some((_, what)) => Err(error!(InvalidInput, "this is {what}")),
        None => Ok(()),
    }
}

/// The header, and the data after it.
fn split(file: &[u8]) -> Result<(&[u8], &[u8])> {
    let cut =
        || error!(InvalidInput, "the file is cut short in its header, at {}", Size(file.len()));
    let (len, rest) = file.split_first_chunk().ok_or_else(cut)?;
    let len = usize::from_le_bytes(*len);
    if len > MAX_JSON_BYTES {
        return Err(error!(
            InvalidInput,
            "this is not a safetensors file: its header would be {len} bytes, and the limit is \
             {MAX_JSON_BYTES}"
        ));
    }
    rest.split_at_checked(len).ok_or_else(cut)
}

/// The tensor's shape, if it agrees with its offsets and they lie within `data_len` bytes.
fn shape(info: &TensorInfo, data_len: usize) -> Result<Shape> {
    let (shape, (start, end)) = (Shape::new(dtype(info.dtype)?, &info.shape)?, info.data_offsets);
    if end.checked_sub(start) != Some(shape.byte_len()) {
        let size = Size(shape.byte_len());
        return Err(error!(
            InvalidInput,
            "{shape} takes {size}, but its offsets are {start}..{end}"
        ));
    }
    if end > data_len {
        return Err(error!(
            InvalidInput,
            "the file is cut short: the tensor ends at byte {end} of {data_len} after the header"
        ));
    }
    Ok(shape)
}

fn dtype(dtype: Dtype) -> Result<DType> {
    Ok(match dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::Bf16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        Dtype::F8_E4M3 => DType::F8E4M3,
        Dtype::F8_E5M2 => DType::F8E5M2,
        Dtype::F8_E4M3FNUZ => DType::F8E4M3Fnuz,
        Dtype::F8_E5M2FNUZ => DType::F8E5M2Fnuz,
        Dtype::F8_E8M0 => DType::F8E8M0,
        Dtype::F6_E2M3 => DType::F6E2M3,
        Dtype::F6_E3M2 => DType::F6E3M2,
        Dtype::F4 => DType::F4,
        Dtype::C64 => DType::C64,
        _ => return Err(error!(InvalidInput, "the type {dtype} is newer than this library")),
    })
}

/// The file that each tensor is in, relative to the folder of `index`.
pub(super) fn shards(index: &[u8]) -> Result<BTreeMap<String, String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: Entries<String>,
    }

    check_format(index)?;
    if index.len() > MAX_JSON_BYTES {
        return Err(error!(InvalidInput, "the index is over the limit of {MAX_JSON_BYTES} bytes"));
    }
    let text = index.strip_prefix("\u{feff}".as_bytes()).unwrap_or(index);
    let Index { weight_map: Entries(shards) } = serde_json::from_slice(text)
        .map_err(|cause| error!(InvalidInput, "the index is malformed: {cause}"))?;
    let descends = |part: Component| matches!(part, Component::Normal(_) | Component::CurDir);
    match shards.values().find(|file| !Path::new(file).components().all(descends)) {
        Some(file) => Err(error!(InvalidInput, "the shard {file:?} is outside the index's folder")),
        None => Ok(shards),
    }
}

/// A JSON object with a `T` for each tensor. A plain map would keep the last of two that share a
/// name, and say nothing.
struct Entries<T>(BTreeMap<String, T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for EntriesVisitor<T> {
    type Value = Entries<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with an entry for each tensor")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut entries = BTreeMap::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let named = |cause| M::Error::custom(format!("tensor {name:?}: {cause}"));
            if entries.insert(name.clone(), map.next_value().map_err(named)?).is_some() {
                return Err(M::Error::custom(format!("tensor {name:?} is listed twice")));
            }
        }
        Ok(Entries(entries))
    }
}
