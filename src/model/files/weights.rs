//! A checkpoint's tensors, over all its shards, under the names that our networks use.

use std::collections::HashMap;

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::Tensor;

use super::Archive;
use crate::kernels::Kernels;

/// Pieces of stored names, and what replaces them. They apply in order, each at most once. A name
/// is matched with a dot before it, and one that starts with `^.` matches only at the start.
pub type Renames = [(&'static str, &'static str)];

/// The tensors whose names start with a prefix, and the kernels that they are for.
#[derive(Clone)]
pub struct Weights {
    all: Rc<Shards>,
    prefix: String,
}

struct Shards {
    archives: Vec<Archive>,
    /// Each tensor's shard and stored name.
    index: HashMap<String, (usize, String)>,
    kernels: Arc<dyn Kernels>,
}

impl Weights {
    pub fn new(archives: Vec<Archive>, renames: &Renames, kernels: Arc<dyn Kernels>) -> Self {
        let mut index = HashMap::new();
        for (shard, archive) in archives.iter().enumerate() {
            index.extend(
                archive.entries.keys().map(|name| (rename(name, renames), (shard, name.clone()))),
            );
        }
        Self { all: Rc::new(Shards { archives, index, kernels }), prefix: String::new() }
    }

    /// The size of the whole checkpoint, in the kernels' storage type.
    pub fn bytes(&self) -> u64 {
        let entries = self.all.archives.iter().flat_map(|archive| archive.entries.values());
        let count: usize = entries.map(|entry| entry.dims.iter().product::<usize>()).sum();
        (count * self.kernels().storage_dtype().size_in_bytes()) as u64
    }

    pub fn kernels(&self) -> &Arc<dyn Kernels> {
        &self.all.kernels
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { all: self.all.clone(), prefix: format!("{}{name}.", self.prefix) }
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

    /// The layer's bias, if it has one.
    pub fn bias(&self, length: usize) -> Result<Option<Tensor>> {
        self.has("bias").then(|| self.get("bias", &[length])).transpose()
    }

    /// The tensor, in host memory and in the type that it is stored in.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let (archive, stored) = self.find(name)?;
        let found = &archive.entries[stored].dims;
        ensure!(found == dims, "`{stored}` is {found:?}, where {dims:?} would fit the rest");
        archive.read(stored)
    }

    /// A table of vectors, as `[rows, width]`, however its rows are arranged.
    pub fn table(&self, name: &str, width: usize) -> Result<Tensor> {
        let (archive, stored) = self.find(name)?;
        let table = archive.read(stored)?;
        ensure!(table.dims().last() == Some(&width), "`{stored}` is not {width} wide");
        Ok(table.reshape(((), width))?)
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
