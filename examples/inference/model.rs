//! The weights: tensors of a checkpoint, or seeded ones in a pool.

use device_arena::block::Owner;
use device_arena::interop::Mapped;
use device_arena::pool::Pooled;
use device_arena::{Checkpoint, DType, Pool, Shape, TensorOf};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// `O` owns the memory: a checkpoint's mapping, or a pool.
pub type Weight<O> = TensorOf<f32, O>;

/// A linear layer or a layer norm.
pub struct Affine<O> {
    pub weight: Weight<O>,
    pub bias: Weight<O>,
}

pub struct Layer<O> {
    pub query: Affine<O>,
    pub key: Affine<O>,
    pub value: Affine<O>,
    pub attention_out: Affine<O>,
    pub attention_norm: Affine<O>,
    pub up: Affine<O>,
    pub down: Affine<O>,
    pub out_norm: Affine<O>,
}

pub struct Model<O> {
    pub words: Weight<O>,
    pub positions: Weight<O>,
    pub segments: Weight<O>,
    pub norm: Affine<O>,
    pub layers: Vec<Layer<O>>,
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

impl Model<Pooled> {
    pub fn seeded(pool: &Pool) -> Result<Self> {
        let sizes =
            Sizes { vocabulary: 1000, positions: 256, width: 64, inner: 256, layers: 3, heads: 4 };
        let mut random = fastrand::Rng::with_seed(1);
        Self::assemble(&sizes, |name, dims| {
            let mean = if name.ends_with("LayerNorm.weight") { 1.0 } else { 0.0 };
            let mut tensor = pool.empty(dims)?;
            tensor.as_mut_slice()?.fill_with(|| mean + (random.f32() - 0.5) / 4.0);
            Ok(tensor)
        })
    }
}

impl Model<Mapped> {
    pub fn from_checkpoint(checkpoint: &Checkpoint, heads: usize) -> Result<Self> {
        let dim = |name, axis: usize| -> Result<usize> {
            let dim = checkpoint.shape(name)?.dims().get(axis);
            Ok(*dim.ok_or_else(|| format!("{name} is not a matrix"))?)
        };
        let sizes = Sizes {
            vocabulary: dim(WORDS, 0)?,
            positions: dim(POSITIONS, 0)?,
            width: dim(WORDS, 1)?,
            inner: dim("encoder.layer.0.intermediate.dense.weight", 0)?,
            layers: (0..)
                .take_while(|n| {
                    checkpoint.shape(&format!("encoder.layer.{n}.output.dense.bias")).is_ok()
                })
                .count(),
            heads,
        };
        Self::assemble(&sizes, |name, dims| {
            let (found, expected) = (checkpoint.shape(name)?, Shape::new(DType::F32, dims)?);
            if *found != expected {
                return Err(format!("{name} is {found}, not {expected}").into());
            }
            Ok(checkpoint.tensor(name)?.typed()?)
        })
    }
}

impl<O: Owner> Model<O> {
    fn assemble(
        sizes: &Sizes,
        mut get: impl FnMut(&str, &[usize]) -> Result<Weight<O>>,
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
