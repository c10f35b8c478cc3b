//! SmolLM2-135M, as candle-transformers' Llama. Nothing here knows of a pool.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};

const VOCABULARY: usize = 49_152;
const HIDDEN: usize = 576;
const KEYS: usize = 192;
const INTERMEDIATE: usize = 1536;
const LAYERS: usize = 30;

pub struct Model {
    llama: Llama,
    device: Device,
}

/// What greedy decoding gives.
#[derive(PartialEq)]
pub struct Reply {
    pub tokens: Vec<u32>,
    /// Those of the last token, bit for bit.
    logits: Vec<u32>,
}

impl Model {
    /// With the weights of a `model.safetensors`, or else with random ones that are always the same.
    pub fn load(weights: Option<&Path>, device: &Device) -> Result<Self> {
        let tensors = match weights {
            Some(path) => candle_core::safetensors::load(path, &Device::Cpu)?,
            None => random_weights()?,
        };
        let weights = VarBuilder::from_tensors(tensors, DType::F32, device);
        Ok(Self { llama: Llama::load(weights, &config())?, device: device.clone() })
    }

    pub fn new_cache(&self, keeps_keys: bool) -> Result<Cache> {
        Cache::new(keeps_keys, DType::F32, &config(), &self.device)
    }

    pub fn input(&self, tokens: &[u32]) -> Result<Tensor> {
        Tensor::new(tokens, &self.device)?.unsqueeze(0)
    }

    pub fn forward(&self, input: &Tensor, position: usize, cache: &mut Cache) -> Result<Tensor> {
        self.llama.forward(input, position, cache)?.squeeze(0)
    }

    /// Continues a prompt of `prompt_len` tokens by `count`, which is at least 1.
    pub fn generate(&self, prompt_len: usize, count: usize) -> Result<Reply> {
        let (mut cache, mut tokens) = (self.new_cache(true)?, Vec::new());
        let prompt: Vec<u32> = (1000..).take(prompt_len).collect();
        let mut logits = self.forward(&self.input(&prompt)?, 0, &mut cache)?;
        loop {
            let token = logits.argmax(D::Minus1)?.to_scalar::<u32>()?;
            tokens.push(token);
            if tokens.len() == count {
                return Ok(Reply { tokens, logits: bits(&logits)? });
            }
            let position = prompt_len + tokens.len() - 1;
            logits = self.forward(&self.input(&[token])?, position, &mut cache)?;
        }
    }
}

pub fn bits(logits: &Tensor) -> Result<Vec<u32>> {
    Ok(logits.to_vec1::<f32>()?.into_iter().map(f32::to_bits).collect())
}

fn config() -> Config {
    Config {
        hidden_size: HIDDEN,
        intermediate_size: INTERMEDIATE,
        vocab_size: VOCABULARY,
        num_hidden_layers: LAYERS,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        rope_theta: 100_000.0,
        max_position_embeddings: 8192,
        tie_word_embeddings: true,
        ..Config::config_7b_v2(false)
    }
}

fn random_weights() -> Result<HashMap<String, Tensor>> {
    // The period is prime, so no two rows of a matrix are equal.
    let mut random = fastrand::Rng::with_seed(1);
    let period: Vec<f32> = (0..100_003).map(|_| 0.2 * random.f32() - 0.1).collect();
    let values = period.repeat(VOCABULARY * HIDDEN / period.len() + 2);
    let mut matrix = |rows: usize, columns: usize| {
        let values = &values[random.usize(..period.len())..][..rows * columns];
        Tensor::from_slice(values, (rows, columns), &Device::Cpu)
    };
    let norm = Tensor::ones(HIDDEN, DType::F32, &Device::Cpu)?;

    let mut weights = HashMap::new();
    let mut add = |name: &str, tensor| weights.insert(format!("model.{name}.weight"), tensor);
    add("embed_tokens", matrix(VOCABULARY, HIDDEN)?);
    add("norm", norm.clone());
    for layer in 0..LAYERS {
        for (name, tensor) in [
            ("input_layernorm", norm.clone()),
            ("self_attn.q_proj", matrix(HIDDEN, HIDDEN)?),
            ("self_attn.k_proj", matrix(KEYS, HIDDEN)?),
            ("self_attn.v_proj", matrix(KEYS, HIDDEN)?),
            ("self_attn.o_proj", matrix(HIDDEN, HIDDEN)?),
            ("post_attention_layernorm", norm.clone()),
            ("mlp.gate_proj", matrix(INTERMEDIATE, HIDDEN)?),
            ("mlp.up_proj", matrix(INTERMEDIATE, HIDDEN)?),
            ("mlp.down_proj", matrix(HIDDEN, INTERMEDIATE)?),
        ] {
            add(&format!("layers.{layer}.{name}"), tensor);
        }
    }
    Ok(weights)
}
