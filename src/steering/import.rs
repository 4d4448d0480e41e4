//! Reads the PTI authors' `.pt` files. Each holds `keys` and `values`, which map a layer's number
//! to a `[1, kv_heads, head_dim]` tensor.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};

use super::{Directions, Strengths};
use crate::kernels::CacheShape;
use crate::model::Archive;

/// The paper's strengths for LLaVA-1.5-7B.
const STRENGTHS: Strengths =
    Strengths { image_key: 0.1, image_value: 0.6, text_key: 0.1, text_value: 0.6 };

/// A file's path, and its name for errors and provenance.
type Source<'a> = (&'a Path, &'a str);

pub fn import(image: Source, text: Source, model: String) -> Result<Directions> {
    let [image_key, image_value] = read(image)?;
    let [text_key, text_value] = read(text)?;
    let tensors = [image_key, image_value, text_key, text_value];
    let (layers, kv_heads, head_dim) = tensors[0].dims3()?;
    let shape = CacheShape { layers, kv_heads, head_dim };
    let mut vectors = <[Vec<f32>; 4]>::default();
    for (tensor, vector) in tensors.iter().zip(&mut vectors) {
        ensure!(
            tensor.dims() == shape.dims(),
            "the image keys are {shape}, and another part is {:?}",
            tensor.dims()
        );
        *vector = tensor.flatten_all()?.to_vec1()?;
        ensure!(vector.iter().all(|x| x.is_finite()), "the directions hold a NaN or an infinity");
    }
    let provenance = [
        ("method".into(), "pti directions import".into()),
        ("image_file".into(), image.1.into()),
        ("text_file".into(), text.1.into()),
    ];
    let vectors = vectors.map(Into::into);
    Ok(Directions {
        shape,
        vectors,
        is_fitted: false,
        strengths: STRENGTHS,
        model,
        provenance: provenance.into(),
    })
}

fn read((path, name): Source) -> Result<[Tensor; 2]> {
    read_parts(path).with_context(|| format!("cannot import {name}"))
}

fn read_parts(path: &Path) -> Result<[Tensor; 2]> {
    let archive = Archive::open(path)?;
    let part = |part: &str| {
        let count =
            archive.entries.keys().filter(|name| name.starts_with(&format!("{part}."))).count();
        ensure!(count > 0, "it has no `{part}`");
        let layers = (0..count).map(|layer| archive.read(&format!("{part}.{layer}")));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        if !layers.iter().all(|layer| {
            matches!(layer.dims(), [1, (1..), (1..)]) && layer.dims() == layers[0].dims()
        }) {
            bail!("its `{part}` are not all one [1, kv_heads, head_dim]");
        }
        Ok(Tensor::cat(&layers, 0)?.to_dtype(DType::F32)?)
    };
    Ok([part("keys")?, part("values")?])
}
