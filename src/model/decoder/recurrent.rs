//! A decoder's layer that keeps a state of fixed size for each sequence.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};

use crate::kernels::{Activation, Recurrence, RecurrenceShape, RecurrenceWeights};
use crate::model::files::Weights;
use crate::model::layers::{Layer, LayerShape, affine, join, linear};

pub fn load(
    weights: &Weights,
    layer: LayerShape,
    shape: RecurrenceShape,
) -> Result<(Layer, Box<dyn Recurrence>)> {
    let mixer = weights.at("linear_attn");
    let parts = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"];
    let parts = parts.iter().map(|name| affine(&mixer.at(name), layer.width));
    let input = join(&parts.collect::<Result<Vec<_>>>()?)?;
    ensure!(
        input.outputs()? == shape.inputs(),
        "its recurrent layers' weights do not fit their config"
    );
    let output = linear(mixer.at("out_proj"), shape.outputs(), layer.width, Activation::Identity)?;

    let wide = |name, dims: &[usize]| anyhow::Ok(mixer.get(name, dims)?.to_dtype(DType::F32)?);
    let by_channel = wide("conv1d.weight", &[shape.channels(), 1, shape.taps])?;
    let columns = Tensor::from_iter(shape.all_columns(), &Device::Cpu)?;
    let by_head = by_channel.index_select(&columns, 0)?.reshape((shape.heads, (), shape.taps))?;
    let recurrence = weights.kernels().recurrence(RecurrenceWeights {
        filters: by_head.transpose(1, 2)?.contiguous()?,
        decay_rates: wide("A_log", &[shape.heads])?.exp()?,
        step_biases: wide("dt_bias", &[shape.heads])?,
        scale: wide("norm.weight", &[shape.value_dim])?,
        eps: layer.eps,
        shape,
    })?;
    Ok((Layer::around(weights, layer, input, output)?, recurrence))
}
