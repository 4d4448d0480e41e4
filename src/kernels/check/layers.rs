//! The checks of products, norms, gates, lookups and a tower's attention.

use candle_core::{Device, Result, Tensor};

use super::{ORACLE, Outcome, random, random_rotation, to_host, to_kernels, worst};
use crate::kernels::{Affine, Form, Kernels, Linear, NormWeights, Operation, Projection};

/// To keep the check quick, only this many of a product's first and last outputs are compared.
const OUTPUTS_COMPARED: usize = 80;

/// Runs `work` on `kernels` and on the oracle.
pub fn compare(
    operation: Operation,
    shape: String,
    kernels: &dyn Kernels,
    work: impl Fn(&dyn Kernels) -> Result<Vec<Tensor>>,
) -> Outcome {
    let error = work(kernels).and_then(|actual| worst(&actual, &work(&**ORACLE)?));
    Outcome::new(operation, shape, kernels, error)
}

pub fn describe(weights: &Projection) -> String {
    let (Affine { weight, bias }, kind) = match weights {
        Projection::Dense(dense, activation) => (dense, format!("{activation:?}")),
        Projection::Gated { up, .. } => (up, "Gated".into()),
    };
    let (outputs, inputs) = weight.dims().unwrap_or_default();
    let bias = if bias.is_some() { ", bias" } else { "" };
    let form = match weights.quantized().map(|parts| parts[0].form) {
        Some(Form { bits, is_transformed: true }) => format!(", {} transformed", bits.name()),
        Some(Form { bits, .. }) => format!(", {}", bits.name()),
        None => String::new(),
    };
    format!("[{outputs}, {inputs}], {kind}{bias}{form}")
}

/// `linear` was made from `weights`.
pub fn product(
    kernels: &dyn Kernels,
    linear: &Result<Box<dyn Linear>>,
    weights: &Projection,
    row_counts: &[usize],
) -> Outcome {
    let error = || {
        let linear = linear.as_ref().map_err(candle_core::Error::msg)?;
        let (outputs, inputs) = weights.parts()[0].weight.dims()?;
        let ends = (0..outputs).filter(|at| at.min(&(outputs - 1 - at)) < &OUTPUTS_COMPARED);
        let ends = Tensor::from_iter(ends.map(|at| at as u32), &Device::Cpu)?;
        let oracle = ORACLE.linear(weights.clone().map(|part| {
            let Affine { weight, bias } =
                part.rows(|all| all.contiguous()?.index_select(&ends, 0))?;
            Ok(Affine { weight: weight.floats()?.to_dtype(kernels.storage_dtype())?.into(), bias })
        })?)?;
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        for (seed, &rows) in (0..).zip(row_counts) {
            let x = random(seed, &[rows, inputs], 2.0)?;
            let residual = (seed % 2 == 1).then(|| random(1, &[rows, outputs], 1.0)).transpose()?;
            let placed = residual.as_ref().map(|all| to_kernels(all, kernels)).transpose()?;
            let y = linear.forward(&to_kernels(&x, kernels)?, placed.as_ref())?;
            actual.push(to_host(&y)?.index_select(&ends, 1)?);
            let residual = residual.map(|all| all.index_select(&ends, 1)).transpose()?;
            expected.push(oracle.forward(&x, residual.as_ref())?);
        }
        worst(&actual, &expected)
    };
    Outcome::new(Operation::Product, describe(weights), kernels, error())
}

/// Stands for a product, so that a norm's check does not depend on one.
struct Identity;

impl Linear for Identity {
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        residual.map_or_else(|| x.copy(), |residual| x + residual)
    }
}

pub fn norm(kernels: &dyn Kernels, width: usize, has_bias: bool, rows: usize) -> Outcome {
    let shape = format!("{width}, {}", if has_bias { "LayerNorm" } else { "RMSNorm" });
    compare(Operation::Norm, shape, kernels, |kernels| {
        let bias = has_bias.then(|| random(1, &[width], 1.0)).transpose()?;
        let norm =
            kernels.norm(NormWeights { scale: random(2, &[width], 2.0)?, bias, eps: 0.1 })?;
        let input = |seed, width| to_kernels(&(random(seed, &[rows, width], 2.0)? + 1.0)?, kernels);
        let [sum, normed] = norm.after(&Identity, &input(3, width)?, &input(4, width)?)?;
        let heads = norm.of_heads(&input(5, 4 * width)?, 1..3, width)?;
        Ok(vec![norm.forward(&input(6, width)?)?, sum, normed, heads])
    })
}

pub fn gate(kernels: &dyn Kernels) -> Outcome {
    compare(Operation::Gate, "3 x 300".into(), kernels, |kernels| {
        let input = |seed| to_kernels(&random(seed, &[3, 300], 4.0)?, kernels);
        Ok(vec![kernels.gate().forward(&input(1)?, &input(2)?)?])
    })
}

pub fn lookup(kernels: &dyn Kernels) -> Outcome {
    compare(Operation::Lookup, "4 of 9 x 300".into(), kernels, |kernels| {
        let table = to_kernels(&random(1, &[9, 300], 1.0)?, kernels)?;
        let indices = kernels.upload(&Tensor::new(&[8u32, 0, 3, 3], &Device::Cpu)?)?;
        Ok(vec![kernels.lookup().rows(&table, &indices)?])
    })
}

pub fn tower_attention(
    kernels: &dyn Kernels,
    heads: usize,
    head_dim: usize,
    windows: &[usize],
) -> Outcome {
    let shape = format!("{heads} heads of {head_dim}, windows {windows:?}");
    compare(Operation::TowerAttention, shape, kernels, |kernels| {
        let attention = kernels.window_attention(heads, head_dim)?;
        let rows = windows.iter().sum();
        let qkv = to_kernels(&random(1, &[rows, 3 * heads * head_dim], 2.0)?, kernels)?;
        let rotation = head_dim
            .is_multiple_of(2)
            .then(|| random_rotation(2, rows, head_dim / 2))
            .transpose()?;
        [None, rotation.as_ref()]
            .into_iter()
            .map(|rotation| to_host(&attention.forward(&qkv, windows, rotation)?))
            .collect()
    })
}
