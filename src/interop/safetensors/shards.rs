//! The tensors of a checkpoint that is split into several files, with an index that names them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::header::{self, in_file};
use super::stored::Stored;
use crate::error::{Result, error};
use crate::tensor::map_file;

/// # Safety
/// As [`Checkpoint::map`](super::Checkpoint::map).
pub(super) unsafe fn map_all(index: &Path) -> Result<BTreeMap<String, Stored>> {
    // SAFETY: the caller's promise.
    let shard_of = header::shards(&unsafe { map_file(index)? }).map_err(in_file(index))?;
    let contradiction = |what: String| in_file(index)(error!(InvalidInput, "{what}"));

    // A file is mapped once, however many paths lead to it.
    let mut spellings = BTreeMap::<PathBuf, BTreeSet<&String>>::new();
    for shard in BTreeSet::from_iter(shard_of.values()) {
        let path = index.with_file_name(shard);
        spellings.entry(fs::canonicalize(&path).unwrap_or(path)).or_default().insert(shard);
    }
    let mut tensors = BTreeMap::new();
    for spellings in spellings.values() {
        let Some(shard) = spellings.first() else { continue };
        // SAFETY: the caller's promise.
        for (name, stored) in unsafe { Stored::map_all(&index.with_file_name(shard))? } {
            match shard_of.get(&name) {
                // Where two shards have one name, the index decides.
                Some(listed) if !spellings.contains(listed) => {}
                None if tensors.contains_key(&name) => {
                    return Err(contradiction(format!("{name:?} is unlisted, and in two shards")));
                }
                _ => _ = tensors.insert(name, stored),
            }
        }
    }
    match shard_of.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        Some((name, shard)) => Err(contradiction(format!("{shard:?} has no tensor {name:?}"))),
        None => Ok(tensors),
    }
}
