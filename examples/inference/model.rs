//! The weights: views of a mapped file, or seeded tensors.

use device_arena::{Arena, TensorView, Weights};
use safetensors::{Dtype, SafeTensors};

use crate::Result;

pub type Weight<'w> = TensorView<'w, f32>;

/// A linear layer or a layer norm.
pub struct Affine<'w> {
    pub weight: Weight<'w>,
    pub bias: Weight<'w>,
}

pub struct Layer<'w> {
    pub query: Affine<'w>,
    pub key: Affine<'w>,
    pub value: Affine<'w>,
    pub attention_out: Affine<'w>,
    pub attention_norm: Affine<'w>,
    pub up: Affine<'w>,
    pub down: Affine<'w>,
    pub out_norm: Affine<'w>,
}

pub struct Model<'w> {
    pub words: Weight<'w>,
    pub positions: Weight<'w>,
    pub segments: Weight<'w>,
    pub norm: Affine<'w>,
    pub layers: Vec<Layer<'w>>,
    pub heads: usize,
}

struct Sizes {
    vocabulary: usize,
    positions: usize,
    width: usize,
    inner: usize,
    layers: usize,
    heads: usize,
}

const WORDS: &str = "embeddings.word_embeddings.weight";
const POSITIONS: &str = "embeddings.position_embeddings.weight";

impl<'w> Model<'w> {
    pub fn seeded(arena: &'w Arena) -> Result<Self> {
        let sizes =
            Sizes { vocabulary: 1000, positions: 256, width: 64, inner: 256, layers: 3, heads: 4 };
        let mut random = fastrand::Rng::with_seed(1);
        Self::assemble(&sizes, |name, dims| {
            let mean = if name.ends_with("LayerNorm.weight") { 1.0 } else { 0.0 };
            let mut tensor = arena.empty(dims)?;
            tensor.as_mut_slice()?.fill_with(|| mean + (random.f32() - 0.5) / 4.0);
            Ok(tensor.into())
        })
    }

    pub fn from_safetensors(weights: &'w Weights<'_>, heads: usize) -> Result<Self> {
        let (header_len, header) = SafeTensors::read_metadata(weights.block().as_slice()?)?;
        let info = |name: &str| header.info(name).ok_or_else(|| format!("the model has no {name}"));
        let dim = |name, axis: usize| -> Result<usize> {
            Ok(*info(name)?.shape.get(axis).ok_or_else(|| format!("{name} is not a matrix"))?)
        };
        let sizes = Sizes {
            vocabulary: dim(WORDS, 0)?,
            positions: dim(POSITIONS, 0)?,
            width: dim(WORDS, 1)?,
            inner: dim("encoder.layer.0.intermediate.dense.weight", 0)?,
            layers: (0..)
                .take_while(|n| info(&format!("encoder.layer.{n}.output.dense.bias")).is_ok())
                .count(),
            heads,
        };
        Self::assemble(&sizes, |name, dims| match info(name)? {
            found if found.dtype != Dtype::F32 || found.shape != dims => {
                Err(format!("{name} is {} {:?}, not F32 {dims:?}", found.dtype, found.shape).into())
            }
            // The data follows the header's length and the header.
            found => {
                Ok(weights.tensor(size_of::<u64>() + header_len + found.data_offsets.0, dims)?)
            }
        })
    }

    fn assemble(
        sizes: &Sizes,
        mut get: impl FnMut(&str, &[usize]) -> Result<Weight<'w>>,
    ) -> Result<Self> {
        let Sizes { width, inner, heads, .. } = *sizes;
        if width == 0 || !width.is_multiple_of(heads) {
            return Err(format!("a width of {width} cannot be split into {heads} heads").into());
        }
        let words = get(WORDS, &[sizes.vocabulary, width])?;
        let positions = get(POSITIONS, &[sizes.positions, width])?;
        let segments = get("embeddings.token_type_embeddings.weight", &[2, width])?;
        let mut affine = |name: &str, dims: &[usize]| -> Result<_> {
            Ok(Affine {
                weight: get(&format!("{name}.weight"), dims)?,
                bias: get(&format!("{name}.bias"), &dims[..1])?,
            })
        };
        let norm = affine("embeddings.LayerNorm", &[width])?;
        let layer = |n| {
            let mut part =
                |name, dims: &[usize]| affine(&format!("encoder.layer.{n}.{name}"), dims);
            Ok(Layer {
                query: part("attention.self.query", &[width, width])?,
                key: part("attention.self.key", &[width, width])?,
                value: part("attention.self.value", &[width, width])?,
                attention_out: part("attention.output.dense", &[width, width])?,
                attention_norm: part("attention.output.LayerNorm", &[width])?,
                up: part("intermediate.dense", &[inner, width])?,
                down: part("output.dense", &[width, inner])?,
                out_norm: part("output.LayerNorm", &[width])?,
            })
        };
        let layers = (0..sizes.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { words, positions, segments, norm, layers, heads })
    }

    pub fn vocabulary(&self) -> usize {
        self.words.dims()[0]
    }
}
