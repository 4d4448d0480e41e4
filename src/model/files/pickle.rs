//! Finds the tensors in a file from `torch.save`.
//!
//! Such a file is a zip of raw storages and a pickle that describes them. The pickle is parsed
//! into plain data and searched. Nothing that it names is ever called.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, bail, ensure};
use candle_core::pickle::{Object, Stack};
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::archive::Entry;

/// A tensor as the pickle describes it, in elements.
struct View<'a> {
    storage: &'a str,
    dtype: Option<Dtype>,
    offset: usize,
    dims: Vec<usize>,
    strides: Vec<usize>,
}

/// A tensor in nested dictionaries is named by their keys, joined with dots.
pub fn index(file: &File) -> Result<HashMap<String, Entry>> {
    let mut zip = ZipArchive::new(BufReader::new(file)).context("it is not a PyTorch file")?;
    let folder = (zip.file_names().flatten())
        .find_map(|name| Some(name.strip_suffix("data.pkl")?.to_owned()))
        .context("it is not a PyTorch file")?;
    let mut stack = Stack::empty();
    stack.read_loop(&mut BufReader::new(zip.by_name(&format!("{folder}data.pkl"))?))?;
    let root = stack.finalize()?;

    let mut entries = HashMap::new();
    let mut pending = vec![(Vec::new(), &root)];
    while let Some((path, object)) = pending.pop() {
        if let Object::Dict(items) = object {
            for (key, value) in items {
                let key = match key {
                    Object::Unicode(key) => key.clone(),
                    Object::Int(key) => key.to_string(),
                    _ => continue,
                };
                pending.push(([&path[..], &[key]].concat(), value));
            }
        } else if let Some(view) = view(object) {
            let name = path.join(".");
            let storage = zip.by_name(&format!("{folder}data/{}", view.storage))?;
            ensure!(storage.compression() == CompressionMethod::Stored, "it is compressed");
            let start = storage.data_start().context("it is damaged")?;
            let size = storage.size().min(file.metadata()?.len().saturating_sub(start));
            let entry = view.locate(start, size).with_context(|| format!("`{name}` is invalid"))?;
            entries.insert(name, entry);
        }
    }
    Ok(entries)
}

fn view(object: &Object) -> Option<View<'_>> {
    let Object::Reduce { callable, args } = object else { return None };
    let (Object::Class { class_name, .. }, Object::Tuple(args)) = (&**callable, &**args) else {
        return None;
    };
    let (storage, offset, dims, strides) = match (class_name.as_str(), &args[..]) {
        ("_rebuild_parameter", [tensor, ..]) => return view(tensor),
        ("_rebuild_tensor_v2", [Object::PersistentLoad(storage), offset, dims, strides, ..]) => {
            (storage, offset, dims, strides)
        }
        _ => return None,
    };
    let Object::Tuple(storage) = &**storage else { return None };
    let [_, Object::Class { class_name, .. }, Object::Unicode(storage), ..] = &storage[..] else {
        return None;
    };
    let number = |object: &Object| usize::try_from(object.clone().int_or_long().ok()?).ok();
    let numbers = |object: &Object| object.clone().tuple().ok()?.iter().map(number).collect();
    let dtype = match class_name.as_str() {
        "FloatStorage" => Some(Dtype::F32),
        "BFloat16Storage" => Some(Dtype::BF16),
        "HalfStorage" => Some(Dtype::F16),
        _ => None,
    };
    let dims: Option<_> = numbers(dims);
    let strides: Option<_> = numbers(strides);
    Some(View { storage, dtype, offset: number(offset)?, dims: dims?, strides: strides? })
}

impl View<'_> {
    /// `start` and `size` are the storage's, in bytes.
    fn locate(self, start: u64, size: u64) -> Result<Entry> {
        let Self { dtype, offset, dims, strides, .. } = self;
        ensure!(dims.len() == strides.len(), "its strides do not fit its shape");
        let mut order: Vec<usize> = (0..dims.len()).collect();
        order.sort_by_key(|&dim| std::cmp::Reverse(strides[dim]));
        let mut elements = 1usize;
        for &dim in order.iter().rev().filter(|&&dim| dims[dim] != 1) {
            if strides[dim] != elements {
                bail!("its elements are not stored together");
            }
            elements = elements.saturating_mul(dims[dim]);
        }
        let width = dtype.map_or(1, |dtype| dtype.bitsize() / 8);
        ensure!(
            elements.saturating_add(offset).saturating_mul(width) as u64 <= size,
            "it is cut short"
        );
        Ok(Entry { dims, dtype, start: start + (offset * width) as u64, order })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::model::Archive;

    const FILE: &[u8] = include_bytes!("../../../tests/fixtures/authors/image.pt");

    proptest! {
        #![proptest_config(crate::seeded_cases(3000))]

        #[test]
        fn a_damaged_file_is_refused_or_readable(at in 0..FILE.len(), byte: u8) {
            let mut bytes = FILE.to_vec();
            bytes[at] = byte;
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            if let Ok(archive) = Archive::open(file.path()) {
                for (name, entry) in archive.entries.iter().filter(|(_, entry)| entry.dtype.is_some()) {
                    match archive.read(name) {
                        Ok(tensor) => prop_assert_eq!(tensor.dims(), &entry.dims[..]),
                        Err(error) => prop_assert!(error.root_cause().to_string().contains("NaN")),
                    }
                }
            }
        }
    }
}
