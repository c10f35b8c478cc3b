//! The weights of a Llama-style decoder, as `f32` in the pool.

use device_arena::{Bf16, Checkpoint, Pool, PoolTensor, Result};

pub type Weight = PoolTensor<f32>;

/// What a checkpoint's shapes do not say.
pub struct Config {
    pub layers: usize,
    pub head: usize,
    pub rope_theta: f32,
}

/// Matrices have a row for each output.
pub struct Layer {
    pub attention_norm: Weight,
    pub query: Weight,
    pub key: Weight,
    pub value: Weight,
    pub output: Weight,
    pub mlp_norm: Weight,
    pub gate: Weight,
    pub up: Weight,
    pub down: Weight,
}

pub struct Model {
    pub config: Config,
    /// Also turns the last hidden state into logits.
    pub embedding: Weight,
    pub layers: Vec<Layer>,
    pub norm: Weight,
}

impl Model {
    /// HuggingFaceTB/SmolLM2-135M-Instruct, from its `model.safetensors`.
    pub fn smollm2(pool: &Pool, checkpoint: &Checkpoint) -> Result<Self> {
        let config = Config { layers: 30, head: 64, rope_theta: 100_000.0 };
        Self::assemble(config, |name| {
            let stored = checkpoint.tensor(&format!("model.{name}.weight"))?.typed::<Bf16>()?;
            let mut weight = pool.request().label("weights").empty::<f32>(stored.dims())?;
            for (wide, narrow) in weight.as_mut_slice()?.iter_mut().zip(stored.as_slice()?) {
                *wide = f32::from_bits(u32::from(narrow.0) << 16);
            }
            Ok(weight)
        })
    }

    /// A small model with random weights.
    pub fn generated(pool: &Pool) -> Result<Self> {
        let (config, width) = (Config { layers: 16, head: 32, rope_theta: 10_000.0 }, 128);
        let mut random = fastrand::Rng::with_seed(1);
        Self::assemble(config, |name| {
            let dims: &[usize] = match name.rsplit('.').next() {
                Some("embed_tokens") => &[1000, width],
                Some("q_proj" | "o_proj") => &[width, width],
                Some("k_proj" | "v_proj") => &[width / 2, width],
                Some("gate_proj" | "up_proj") => &[3 * width, width],
                Some("down_proj") => &[width, 3 * width],
                _ => &[width],
            };
            let mut weight = pool.request().label("weights").empty::<f32>(dims)?;
            let value = || if dims.len() == 1 { 1.0 } else { (random.f32() - 0.5) / 2.0 };
            weight.as_mut_slice()?.fill_with(value);
            Ok(weight)
        })
    }

    fn assemble(config: Config, mut weight: impl FnMut(&str) -> Result<Weight>) -> Result<Self> {
        let layer = |at| {
            let mut weight = |name| weight(&format!("layers.{at}.{name}"));
            Ok(Layer {
                attention_norm: weight("input_layernorm")?,
                query: weight("self_attn.q_proj")?,
                key: weight("self_attn.k_proj")?,
                value: weight("self_attn.v_proj")?,
                output: weight("self_attn.o_proj")?,
                mlp_norm: weight("post_attention_layernorm")?,
                gate: weight("mlp.gate_proj")?,
                up: weight("mlp.up_proj")?,
                down: weight("mlp.down_proj")?,
            })
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { config, layers, embedding: weight("embed_tokens")?, norm: weight("norm")? })
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.dims()[0]
    }

    pub fn width(&self) -> usize {
        self.embedding.dims()[1]
    }

    /// The bytes of one token's keys, or values, in one layer.
    pub fn token_bytes(&self) -> usize {
        self.layers[0].key.dims()[0] * size_of::<f32>()
    }
}
