//! Finds the weights in a model's folder, as Hugging Face lays it out.

#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Result, error};

/// What transformers and diffusers open unless they are told otherwise, in their order.
const USUAL: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
];

/// A message names no more files than this.
const NAMED: usize = 8;

/// The safetensors file or the index to open: one with a usual name, or else the only one.
pub(super) fn weights(folder: &Path) -> Result<PathBuf> {
    let folder = main_revision(folder).unwrap_or_else(|| folder.into());
    let names = names(&folder)
        .map_err(|cause| error!(Io, "cannot read the folder {}: {cause}", folder.display()))?;
    if let Some(name) = USUAL.iter().find(|usual| names.iter().any(|name| name == *usual)) {
        return Ok(folder.join(name));
    }
    let ending_in = |end| Vec::from_iter(names.iter().filter(|name| name.ends_with(end)));
    let mut found = ending_in(".safetensors.index.json");
    if found.is_empty() {
        found = ending_in(".safetensors");
    }
    let fault = match (&found[..], &ending_in(".gguf")[..], &ending_in(".bin")[..]) {
        ([shard, ..], ..) if shard.contains("-of-0") => {
            format!("has the shard {shard:?}, but not its index, model.safetensors.index.json")
        }
        ([only], ..) => return Ok(folder.join(only)),
        ([_, ..], ..) => {
            format!(
                "has several checkpoints; name one, such as {:?}",
                &found[..found.len().min(NAMED)]
            )
        }
        (_, [gguf, ..], _) => {
            format!("has no safetensors file, only GGUF ({gguf:?}), which `Weights::map` opens")
        }
        (.., [other, ..]) => format!("has no safetensors file; convert {other:?} to one"),
        _ => "has no safetensors file".into(),
    };
    Err(error!(Io, "the folder {} {fault}", folder.display()))
}

/// The hub's cache has a folder for each revision of a model, and `refs/main` names the current one.
fn main_revision(model: &Path) -> Option<PathBuf> {
    let reference = Some(model.join("refs/main")).filter(|path| path.is_file())?;
    let revision = fs::read_to_string(reference).ok()?;
    let revision = Path::new(revision.trim()).file_name()?;
    Some(model.join("snapshots").join(revision)).filter(|folder| folder.is_dir())
}

/// Sorted, and without hidden files, such as the `._model.safetensors` that macOS leaves.
fn names(folder: &Path) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    names.sort();
    Ok(names)
}
