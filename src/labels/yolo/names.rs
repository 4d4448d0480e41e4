//! The names of YOLO's classes, from a text file.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::labels::category_name;
use crate::storage::files::read_with;

/// Far more classes than any data set has. The limit keeps a stray number from taking all memory.
const MOST_CLASSES: usize = 1_000_000;

/// Reads one name a line, either in the order of the classes or each after its class's number.
pub fn read(path: &Path) -> Result<Vec<String>> {
    read_with(path, |text| {
        let lines = Vec::from_iter(text.trim_end().lines().map(str::trim));
        ensure!(!lines.is_empty(), "it is empty");
        let numbered = numbered(&lines).unwrap_or_default();
        match numbered.iter().map(|&(number, _)| number).min() {
            Some(0) => return by_number(numbered),
            Some(1) => bail!(
                "its lines are numbered from 1, and YOLO's classes from 0. If the numbers belong to the names, use a data.yaml"
            ),
            _ => {}
        }
        if let Some(blank) = lines.iter().position(|line| line.is_empty()) {
            bail!(
                "line {} is blank, so it is not clear which number each later name has",
                blank + 1
            );
        }
        Ok(lines.into_iter().map(category_name).collect())
    })
}

/// `None` unless each line starts with a number that is no part of its name.
fn numbered<'a>(lines: &[&'a str]) -> Option<Vec<(usize, &'a str)>> {
    let filled = lines.iter().filter(|line| !line.is_empty());
    let numbered: Vec<_> = filled.map(|line| split_number(line)).collect::<Option<_>>()?;
    // Numbers with gaps and repeated names are part of the names, as in
    // `0 degrees` and `45 degrees`.
    let has_gaps = numbered.iter().any(|&(number, _)| number > numbered.len());
    let names = HashSet::<_>::from_iter(numbered.iter().map(|&(_, name)| name));
    (!has_gaps || names.len() == numbered.len()).then_some(numbered)
}

/// Such as `0 person`, `0: person` or `0,person`, but not `0.5 litres`.
fn split_number(line: &str) -> Option<(usize, &str)> {
    let (number, name) = line.split_once([' ', '\t', ':', ',', '.', '='])?;
    let is_fraction =
        line[number.len()..].starts_with(['.', ',']) && name.starts_with(char::is_numeric);
    let number = number.parse().ok().filter(|_| !is_fraction)?;
    Some((number, name.trim_start_matches([' ', '\t', ':', '=', '-'])))
}

/// A number that is left out has an empty name.
pub fn by_number(numbered: Vec<(usize, impl AsRef<str>)>) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (number, name) in numbered {
        ensure!(number < MOST_CLASSES, "class {number} is past the limit of {MOST_CLASSES}");
        names.resize(names.len().max(number + 1), String::new());
        ensure!(names[number].is_empty(), "class {number} has two names");
        names[number] = category_name(name.as_ref());
    }
    Ok(names)
}
