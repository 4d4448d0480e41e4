//! A checkpoint's tensors, over all its shards, under the names that our networks use.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;
use candle_core::Tensor;
use safetensors::Dtype;

use super::archive::Entry;
use super::{Archive, Format};
use crate::kernels::{Affine, Bits, Kernels, Linear, Projection, Weight};

/// A narrower decoder keeps its sensitive matrices in eight bits. That halves the harm of rounding
/// to a small model, and costs it little memory.
const STURDY_WIDTH: usize = 2048;

/// Pieces of stored names, and what replaces them. They apply in order, each at most once. A name
/// is matched with a dot before it, and one that starts with `^.` matches only at the start.
pub type Renames = [(&'static str, &'static str)];

/// The tensors whose names start with a prefix, and the kernels that they are for.
#[derive(Clone)]
pub struct Weights {
    all: Rc<Shards>,
    prefix: String,
    /// What a product's floats are rounded to, and what those of a sensitive one are.
    rounding: Option<[Bits; 2]>,
}

struct Shards {
    archives: Vec<Archive>,
    /// Each tensor's shard and stored name.
    index: HashMap<String, (usize, String)>,
    format: Option<Format>,
    decoder_rounding: Option<Bits>,
    kernels: Arc<dyn Kernels>,
}

impl Weights {
    pub fn new(
        archives: Vec<Archive>,
        renames: &Renames,
        format: Option<Format>,
        decoder_rounding: Option<Bits>,
        kernels: Arc<dyn Kernels>,
    ) -> Self {
        let mut index = HashMap::new();
        for (shard, archive) in archives.iter().enumerate() {
            index.extend(
                archive.entries.keys().map(|name| (rename(name, renames), (shard, name.clone()))),
            );
        }
        let all = Rc::new(Shards { archives, index, format, decoder_rounding, kernels });
        Self { all, prefix: String::new(), rounding: None }
    }

    /// About the size of the whole checkpoint, once it is loaded.
    pub fn bytes(&self) -> u64 {
        let float_bits = 8 * self.kernels().storage_dtype().size_in_bytes();
        let bits_of = |(name, (shard, stored)): (&String, &(usize, String))| {
            let Entry { dims, dtype, .. } = &self.all.archives[*shard].entries[stored];
            // The scales and zeros add a bit to each weight.
            let each = match (dtype, self.all.decoder_rounding) {
                (Some(Dtype::I32), _) => 32 + 8,
                (_, Some(bits)) if name.starts_with("text.layers.") => bits as usize + 1,
                _ => float_bits,
            };
            (each * dims.iter().product::<usize>()) as u64
        };
        self.all.index.iter().map(bits_of).sum::<u64>() / 8
    }

    pub fn is_quantized(&self) -> bool {
        self.all.format.is_some()
    }

    /// The same tensors, for a decoder of this width. Only a decoder's are rounded, since a tower is
    /// bound by arithmetic and not by memory.
    pub fn for_decoder(&self, width: usize) -> Self {
        let both = |bits| [bits, if width < STURDY_WIDTH { Bits::Eight } else { bits }];
        Self { rounding: self.all.decoder_rounding.map(both), ..self.clone() }
    }

    /// The same tensors, for a product that rounding harms the most.
    pub fn sensitive(self) -> Self {
        Self { rounding: self.rounding.map(|[_, sensitive]| [sensitive; 2]), ..self }
    }

    pub fn product(&self, mut weights: Projection) -> Result<Box<dyn Linear>> {
        if let Some([bits, _]) = self.rounding {
            let arithmetic = self.kernels().arithmetic();
            weights = weights.map(|part| {
                Ok(Affine { weight: arithmetic.rounded(part.weight, bits)?, ..part })
            })?;
        }
        Ok(self.kernels().linear(weights)?)
    }

    pub fn kernels(&self) -> &Arc<dyn Kernels> {
        &self.all.kernels
    }

    pub fn name(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// Whether there is a tensor of this name, or any under it.
    pub fn has(&self, name: &str) -> bool {
        let name = format!("{}{name}", self.prefix);
        let is_under = |rest: &str| rest.is_empty() || rest.starts_with('.');
        self.all.index.keys().any(|key| key.strip_prefix(&name).is_some_and(is_under))
    }

    /// The items of a numbered list, such as layers.
    pub fn list(&self, name: &str) -> impl Iterator<Item = Self> {
        let list = self.at(name);
        let count = (0usize..).take_while(|index| list.has(&index.to_string())).count();
        (0..count).map(move |index| list.at(index))
    }

    pub fn dims<const RANK: usize>(&self, name: &str) -> Result<[usize; RANK]> {
        let (archive, stored) = self.find(name)?;
        let dims = &archive.entries[stored].dims;
        let fitting = dims[..].try_into().ok().filter(|_| !dims.contains(&0));
        fitting.ok_or_else(|| anyhow!("`{stored}` cannot be {dims:?}"))
    }

    /// The weights of a linear layer, in the form that they are stored in.
    pub fn matrix(&self, inputs: usize) -> Result<Weight> {
        let quantized =
            self.all.format.as_ref().map_or(Ok(None), |format| format.read(self, inputs));
        match quantized
            .with_context(|| format!("cannot use the quantised layer `{}`", self.name()))?
        {
            Some(weight) => Ok(weight),
            None => Ok(self.get("weight", &[self.dims::<2>("weight")?[0], inputs])?.into()),
        }
    }

    /// The layer's bias, if it has one.
    pub fn bias(&self, length: usize) -> Result<Option<Tensor>> {
        self.has("bias").then(|| self.get("bias", &[length])).transpose()
    }

    /// The tensor, in host memory and in the type that it is stored in.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let (archive, stored) = self.find_fitting(name, dims)?;
        archive.read(stored)
    }

    /// The bits of a tensor that is stored as `dtype`.
    pub(super) fn bits<T: Pod>(&self, name: &str, dtype: Dtype, dims: &[usize]) -> Result<Vec<T>> {
        let (archive, stored) = self.find_fitting(name, dims)?;
        archive.read_bits(stored, dtype)
    }

    pub(super) fn entry(&self, name: &str) -> Result<&Entry> {
        let (archive, stored) = self.find(name)?;
        Ok(&archive.entries[stored])
    }

    /// A table of vectors, as `[rows, width]`, however its rows are arranged.
    pub fn table(&self, name: &str, width: usize) -> Result<Tensor> {
        let (archive, stored) = self.find(name)?;
        let table = archive.read(stored)?;
        ensure!(table.dims().last() == Some(&width), "`{stored}` is not {width} wide");
        Ok(table.reshape(((), width))?)
    }

    fn find_fitting(&self, name: &str, dims: &[usize]) -> Result<(&Archive, &str)> {
        let (archive, stored) = self.find(name)?;
        let found = &archive.entries[stored].dims;
        ensure!(found == dims, "`{stored}` is {found:?}, where {dims:?} would fit the rest");
        Ok((archive, stored))
    }

    fn find(&self, name: &str) -> Result<(&Archive, &str)> {
        let name = format!("{}{name}", self.prefix);
        let (shard, stored) = self
            .all
            .index
            .get(&name)
            .with_context(|| format!("its weights have nothing for `{name}`"))?;
        Ok((&self.all.archives[*shard], stored))
    }
}

fn rename(stored: &str, renames: &Renames) -> String {
    let renamed =
        renames.iter().fold(format!("^.{stored}"), |name, (from, to)| name.replacen(from, to, 1));
    renamed.trim_start_matches(['^', '.']).to_owned()
}
