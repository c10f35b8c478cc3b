//! The forward pass. The hidden state lives in the request's arena, and all else in scopes.

use device_arena::block::Owner;
use device_arena::{Arena, Device, Result, Scope, Tensor, TensorView};

use crate::kernels::{add, gelu, layer_norm, matmul, mean_normalised, softmax};
use crate::model::{Affine, Layer, Model};

impl<O: Owner> Model<O> {
    /// The mean of the last hidden state, scaled to length 1.
    pub fn embed<'a>(
        &self,
        arena: &'a Arena<impl Device>,
        tokens: &[usize],
    ) -> crate::Result<Tensor<'a, f32>> {
        let (longest, width) = (self.positions.dims()[0], self.words.dims()[1]);
        if !(1..=longest).contains(&tokens.len()) {
            return Err(
                format!("the model takes 1 to {longest} tokens, not {}", tokens.len()).into()
            );
        }
        if let Some(token) = tokens.iter().find(|&&token| token >= self.vocabulary()) {
            return Err(
                format!("token {token} is not in the vocabulary of {}", self.vocabulary()).into()
            );
        }

        let mut hidden = arena.empty(&[tokens.len(), width])?;
        for (at, &token) in tokens.iter().enumerate() {
            hidden
                .view_mut()
                .narrow(0, at..at + 1)?
                .copy_from(&self.words.view().narrow(0, token..token + 1)?)?;
        }
        add(&mut hidden, &self.positions.view().narrow(0, 0..tokens.len())?)?;
        add(&mut hidden, &self.segments.view().narrow(0, 0..1)?)?;
        let shape = arena.shape_block(hidden.shape())?;
        layer_norm(&mut hidden, &shape, &self.norm)?;

        for layer in &self.layers {
            arena.scope(|scratch| layer.attend(scratch, &mut hidden, self.heads))?;
            layer_norm(&mut hidden, &shape, &layer.attention_norm)?;
            arena.scope(|scratch| layer.feed_forward(scratch, &mut hidden))?;
            layer_norm(&mut hidden, &shape, &layer.out_norm)?;
        }

        let mut embedding = arena.zeros(&[width])?;
        mean_normalised(&mut embedding, &hidden.view())?;
        Ok(embedding)
    }
}

impl<O: Owner> Layer<O> {
    fn attend(
        &self,
        scratch: &Scope<'_>,
        hidden: &mut Tensor<'_, f32>,
        heads: usize,
    ) -> Result<()> {
        let (len, head_width) = (hidden.dims()[0], hidden.dims()[1] / heads);
        let query = linear(scratch, &hidden.view(), &self.query)?;
        let key = linear(scratch, &hidden.view(), &self.key)?;
        let value = linear(scratch, &hidden.view(), &self.value)?;
        let mut context = scratch.empty(hidden.dims())?;
        for head in 0..heads {
            let columns = || head * head_width..(head + 1) * head_width;
            scratch.scope(|scratch| {
                let mut scores = scratch.empty(&[len, len])?;
                let shape = scratch.shape_block(scores.shape())?;
                let key = key.view().narrow(1, columns())?.transpose(0, 1)?;
                matmul(&mut scores, &query.view().narrow(1, columns())?, &key)?;
                softmax(&mut scores, &shape, (head_width as f32).sqrt().recip())?;
                matmul(
                    &mut context.view_mut().narrow(1, columns())?,
                    &scores.view(),
                    &value.view().narrow(1, columns())?,
                )
            })?;
        }
        add(hidden, &linear(scratch, &context.view(), &self.attention_out)?.view())
    }

    fn feed_forward(&self, scratch: &Scope<'_>, hidden: &mut Tensor<'_, f32>) -> Result<()> {
        let mut inner = linear(scratch, &hidden.view(), &self.up)?;
        gelu(&mut inner)?;
        add(hidden, &linear(scratch, &inner.view(), &self.down)?.view())
    }
}

fn linear<'a>(
    scratch: &'a Scope<'_>,
    x: &TensorView<'_, f32>,
    layer: &Affine<impl Owner>,
) -> Result<Tensor<'a, f32>> {
    let mut y = scratch.empty(&[x.dims()[0], layer.bias.len()])?;
    matmul(&mut y, x, &layer.weight.view().transpose(0, 1)?)?;
    add(&mut y, &layer.bias.view())?;
    Ok(y)
}
