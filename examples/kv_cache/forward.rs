//! One step of the decoder, for new tokens of several sequences at once.

use device_arena::{Arena, Device, Result, Sequence};

use crate::model::{Model, Weight};

/// A sequence that has just grown by `tokens`.
pub struct Work<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
}

impl Model {
    /// An arena of this size is enough for [`Model::forward`].
    pub fn arena_bytes(&self, sequences: usize, tokens: usize) -> usize {
        let (width, inner) = (self.width(), self.layers[0].gate.dims()[0]);
        let floats = tokens * (6 * width + 2 * inner) + sequences * (2 * width + self.vocabulary());
        floats * size_of::<f32>() + (16 << 10)
    }

    /// Writes the new tokens' keys and values, and gives the logits after each sequence's last.
    pub fn forward<'a>(
        &self,
        arena: &'a Arena<impl Device>,
        batch: &mut [Work<'_>],
    ) -> Result<&'a [f32]> {
        let (width, embedding) = (self.width(), self.embedding.as_slice()?);
        let tokens: Vec<u32> = batch.iter().flat_map(|work| work.tokens).copied().collect();
        let hidden = floats(arena, tokens.len() * width)?;
        for (row, &token) in hidden.chunks_mut(width).zip(&tokens) {
            row.copy_from_slice(&embedding[token as usize * width..][..width]);
        }

        for (at, layer) in self.layers.iter().enumerate() {
            arena.scope(|scratch| {
                let input = normalised(scratch, hidden, &layer.attention_norm)?;
                let [query, key, value] =
                    [&layer.query, &layer.key, &layer.value].map(|it| linear(scratch, input, it));
                let query = query?;
                self.attend(at, batch, query, key?, value?)?;
                add_product(hidden, query, &layer.output)
            })?;
            arena.scope(|scratch| {
                let input = normalised(scratch, hidden, &layer.mlp_norm)?;
                let (gate, up) =
                    (linear(scratch, input, &layer.gate)?, linear(scratch, input, &layer.up)?);
                up.iter_mut()
                    .zip(gate)
                    .for_each(|(up, gate)| *up *= *gate / (1.0 + (-*gate).exp()));
                add_product(hidden, up, &layer.down)
            })?;
        }

        let (last, mut end) = (floats(arena, batch.len() * width)?, 0);
        for (row, work) in last.chunks_mut(width).zip(batch) {
            end += work.tokens.len() * width;
            row.copy_from_slice(&hidden[end - width..end]);
        }
        Ok(linear(arena, normalised(arena, last, &self.norm)?, &self.embedding)?)
    }

    /// Stores each token's key and value, and replaces its query with what it attends to.
    fn attend(
        &self,
        layer: usize,
        batch: &mut [Work<'_>],
        queries: &mut [f32],
        keys: &mut [f32],
        values: &[f32],
    ) -> Result<()> {
        let (width, head, kv_width) = (self.width(), self.config.head, self.token_bytes() / 4);
        let mut rows =
            queries.chunks_mut(width).zip(keys.chunks_mut(kv_width).zip(values.chunks(kv_width)));
        for Work { sequence, tokens } in batch {
            let positions = sequence.len() - tokens.len()..sequence.len();
            for (position, (query, (key, value))) in positions.zip(&mut rows) {
                self.rotate(query, position);
                self.rotate(key, position);
                for (plane, row) in [(2 * layer, &*key), (2 * layer + 1, value)] {
                    sequence
                        .token_mut(plane, position)?
                        .copy_from_host(bytemuck::cast_slice(row))?;
                }
                let [keys, values] =
                    [0, 1].map(|plane| rows_of(sequence, 2 * layer + plane, kv_width));
                let (keys, values) = (&keys?[..=position], &values?[..=position]);
                for (at, query) in query.chunks_mut(head).enumerate() {
                    let start = at / (width / kv_width) * head;
                    attend_head(query, keys, values, start);
                }
            }
        }
        Ok(())
    }

    /// The rotary embedding, which pairs each head's two halves.
    fn rotate(&self, row: &mut [f32], position: usize) {
        let half = self.config.head / 2;
        for at in 0..half {
            let frequency = self.config.rope_theta.powf(-(at as f32) / half as f32);
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            for head in row.chunks_mut(2 * half) {
                let (a, b) = (head[at], head[at + half]);
                (head[at], head[at + half]) = (a * cos - b * sin, b * cos + a * sin);
            }
        }
    }
}

/// Every token's row in one plane. Each block's are one slice.
fn rows_of(sequence: &Sequence, plane: usize, width: usize) -> Result<Vec<&[f32]>> {
    let mut rows = Vec::with_capacity(sequence.len());
    for index in 0..sequence.table().len() {
        rows.extend(
            bytemuck::cast_slice(sequence.block(plane, index)?.into_slice()?).chunks(width),
        );
    }
    Ok(rows)
}

/// Attention for one head, whose part of each row of `keys` and `values` is at `start`.
fn attend_head(query: &mut [f32], keys: &[&[f32]], values: &[&[f32]], start: usize) {
    let scale = (query.len() as f32).sqrt().recip();
    let score = |key: &&[f32]| query.iter().zip(&key[start..]).map(|(q, k)| q * k).sum::<f32>();
    let mut weights: Vec<f32> = keys.iter().map(score).collect();
    let most = weights.iter().copied().fold(f32::MIN, f32::max);
    weights.iter_mut().for_each(|weight| *weight = ((*weight - most) * scale).exp());
    let total: f32 = weights.iter().sum();
    query.fill(0.0);
    for (weight, value) in weights.iter().zip(values) {
        query
            .iter_mut()
            .zip(&value[start..])
            .for_each(|(sum, value)| *sum += weight / total * value);
    }
}

fn floats(arena: &Arena<impl Device>, len: usize) -> Result<&mut [f32]> {
    arena.zeros::<f32>(&[len])?.into_slice()
}

/// Each row over its root mean square, times `weight`.
fn normalised<'a>(arena: &'a Arena<impl Device>, x: &[f32], weight: &Weight) -> Result<&'a [f32]> {
    let (y, weight) = (floats(arena, x.len())?, weight.as_slice()?);
    for (y, x) in y.chunks_mut(weight.len()).zip(x.chunks(weight.len())) {
        let scale = (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32 + 1e-5).sqrt().recip();
        y.iter_mut().zip(x).zip(weight).for_each(|((y, x), weight)| *y = x * scale * weight);
    }
    Ok(y)
}

fn linear<'a>(arena: &'a Arena<impl Device>, x: &[f32], weight: &Weight) -> Result<&'a mut [f32]> {
    let y = floats(arena, x.len() / weight.dims()[1] * weight.dims()[0])?;
    add_product(y, x, weight).map(|()| y)
}

/// `y += x · weightᵀ`.
fn add_product(y: &mut [f32], x: &[f32], weight: &Weight) -> Result<()> {
    let (n, k, w) = (weight.dims()[0], weight.dims()[1], weight.as_ptr()?);
    let (m, x, y_len, y) = (x.len() / k, x.as_ptr(), y.len(), y.as_mut_ptr());
    assert_eq!(y_len, m * n);
    let (k_step, n_step) = (k as isize, n as isize);
    // SAFETY: each matrix has the dimensions and strides given, and `y` shares no element.
    unsafe { matrixmultiply::sgemm(m, k, n, 1.0, x, k_step, 1, w, 1, k_step, 1.0, y, n_step, 1) };
    Ok(())
}
