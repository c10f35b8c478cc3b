//! The arithmetic. Row-wise kernels take their sizes from a shape block, as they would on a GPU.

use std::f32::consts::FRAC_1_SQRT_2;

use device_arena::block::Owner;
use device_arena::{Result, Tensor, TensorView};

use crate::model::Affine;

/// `c = a · b`, for matrices with any strides.
pub fn matmul(
    c: &mut Tensor<'_, f32>,
    a: &TensorView<'_, f32>,
    b: &TensorView<'_, f32>,
) -> Result<()> {
    let (m, k, n) = (a.dims()[0], a.dims()[1], b.dims()[1]);
    assert_eq!([a.dims(), b.dims(), c.dims()], [[m, k], [k, n], [m, n]]);
    let [(ar, ac), (br, bc), (cr, cc)] = [a.shape(), b.shape(), c.shape()]
        .map(|shape| (shape.strides()[0] as isize, shape.strides()[1] as isize));
    // SAFETY: each matrix has the dimensions and strides given, and `c` shares no element.
    unsafe {
        matrixmultiply::sgemm(
            m,
            k,
            n,
            1.0,
            a.as_ptr()?,
            ar,
            ac,
            b.as_ptr()?,
            br,
            bc,
            0.0,
            c.as_mut_ptr()?,
            cr,
            cc,
        )
    };
    Ok(())
}

/// `x += y`, with `y` repeated as often as it fits.
pub fn add(x: &mut Tensor<'_, f32>, y: &TensorView<'_, f32>) -> Result<()> {
    let y = y.as_slice()?;
    for part in x.as_mut_slice()?.chunks_mut(y.len()) {
        part.iter_mut().zip(y).for_each(|(x, y)| *x += y);
    }
    Ok(())
}

pub fn gelu(x: &mut Tensor<'_, f32>) -> Result<()> {
    x.as_mut_slice()?.iter_mut().for_each(|x| *x *= 0.5 * (1.0 + libm::erff(*x * FRAC_1_SQRT_2)));
    Ok(())
}

pub fn softmax(x: &mut Tensor<'_, f32>, shape: &TensorView<'_, i64>, scale: f32) -> Result<()> {
    for row in x.as_mut_slice()?.chunks_mut(row_len(shape)?) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|x| *x = ((*x - largest) * scale).exp());
        let sum: f32 = row.iter().sum();
        row.iter_mut().for_each(|x| *x /= sum);
    }
    Ok(())
}

pub fn layer_norm(
    x: &mut Tensor<'_, f32>,
    shape: &TensorView<'_, i64>,
    norm: &Affine<impl Owner>,
) -> Result<()> {
    let (width, weight) = (row_len(shape)?, norm.weight.as_slice()?);
    for row in x.as_mut_slice()?.chunks_mut(width) {
        let mean = row.iter().sum::<f32>() / width as f32;
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / width as f32;
        let scale = (variance + 1e-12).sqrt().recip();
        row.iter_mut().zip(weight).for_each(|(x, weight)| *x = (*x - mean) * scale * weight);
    }
    add(x, &norm.bias.view())
}

/// Adds the rows of `x` to `sum`, and scales that to length 1.
pub fn mean_normalised(sum: &mut Tensor<'_, f32>, x: &TensorView<'_, f32>) -> Result<()> {
    for row in 0..x.dims()[0] {
        add(sum, &x.view().narrow(0, row..row + 1)?)?;
    }
    let sum = sum.as_mut_slice()?;
    let length = sum.iter().map(|x| x * x).sum::<f32>().sqrt();
    sum.iter_mut().for_each(|x| *x /= length);
    Ok(())
}

/// A descriptor starts with its rank and then its dimensions.
fn row_len(shape: &TensorView<'_, i64>) -> Result<usize> {
    let words = shape.as_slice()?;
    Ok(words[words[0] as usize] as usize)
}
