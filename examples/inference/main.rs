//! A BERT encoder whose every activation comes from an arena.
//!
//! Without arguments it serves requests of several lengths on a small seeded model. With
//! `--model` and `--tokens` it maps real weights, and prints a sentence's embedding as JSON.

mod encoder;
mod kernels;
mod model;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bytesize::ByteSize;
use device_arena::{Arena, Checkpoint, CpuDevice, Pool};

use self::model::{Model, Result};

fn main() -> ExitCode {
    let flags = xflags::parse_or_exit! {
        /// A BERT checkpoint, such as model.safetensors of sentence-transformers/all-MiniLM-L6-v2
        optional --model path: PathBuf
        /// The sentence's token ids, separated by commas
        optional --tokens ids: String
        /// The number of attention heads, which a checkpoint does not record; 12 by default
        optional --heads count: usize
    };
    let outcome = match (flags.model, flags.tokens, flags.heads) {
        (None, None, None) => serve_requests(),
        (Some(path), Some(ids), heads) => embed_sentence(&path, &ids, heads.unwrap_or(12)),
        _ => Err("give both --model and --tokens, or no flags".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn serve_requests() -> Result<()> {
    let weights = Pool::new(CpuDevice::new()?)?;
    let model = Model::seeded(&weights)?;
    println!("a seeded model with {} of weights", size(weights.stats().live_bytes()));

    let mut arena = Arena::new(CpuDevice::new()?);
    println!("{:>6} {:>11} {:>11}  embedding", "tokens", "used", "held");
    for len in [8, 64, 16, 256, 32, 128] {
        let tokens: Vec<_> = (0..len).map(|at| at * 37 % model.vocabulary()).collect();
        let embedding = model.embed(&arena, &tokens)?;
        let (used, held) = (size(arena.peak_bytes()), size(arena.held_bytes()));
        println!("{len:>6} {used:>11} {held:>11}  {:+.3?} …", &embedding.as_slice()?[..3]);
        arena.reset();
        arena.reset_peak();
    }
    arena.trim()?;
    println!("held after trim: {}", size(arena.held_bytes()));
    Ok(())
}

fn embed_sentence(path: &Path, ids: &str, heads: usize) -> Result<()> {
    let parse = |id: &str| id.parse().map_err(|cause| format!("token id {id:?}: {cause}"));
    let tokens: Vec<usize> = ids.split(',').map(parse).collect::<std::result::Result<_, _>>()?;
    // SAFETY: nothing changes a model's file while it is being served.
    let checkpoint = unsafe { Checkpoint::map(path)? };
    let model = Model::from_checkpoint(&checkpoint, heads)?;
    let arena = Arena::new(CpuDevice::new()?);
    let embedding = model.embed(&arena, &tokens)?;
    println!("{}", serde_json::to_string(embedding.as_slice()?)?);
    let shapes = checkpoint.names().flat_map(|name| checkpoint.shape(name));
    let (mapped, used) =
        (size(shapes.map(|shape| shape.byte_len()).sum()), size(arena.peak_bytes()));
    eprintln!("{} tokens: {mapped} of weights mapped, {used} of activations", tokens.len());
    Ok(())
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference is ONNX Runtime 1.32 on the same weights.
    #[test]
    #[ignore = "needs MINILM_SAFETENSORS, the path of all-MiniLM-L6-v2's model.safetensors"]
    fn real_weights_give_the_reference_embeddings() {
        // SAFETY: nothing changes the file.
        let checkpoint =
            unsafe { Checkpoint::map(std::env::var("MINILM_SAFETENSORS").unwrap()) }.unwrap();
        let (model, arena) = (
            Model::from_checkpoint(&checkpoint, 12).unwrap(),
            Arena::new(CpuDevice::new().unwrap()),
        );
        let check = |line: &str| {
            let mut case: serde_json::Value = serde_json::from_str(line).unwrap();
            let tokens: Vec<usize> = serde_json::from_value(case["token_ids"].take()).unwrap();
            let expected: Vec<f32> = serde_json::from_value(case["embedding"].take()).unwrap();
            let found = model.embed(&arena, &tokens).unwrap().to_vec().unwrap();
            assert!(
                found.len() == 384 && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4)
            );
        };
        assert_eq!(
            include_str!("../../tests/data/minilm-reference.jsonl").lines().map(check).count(),
            3
        );
    }
}
