//! The names that text may call each object by.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;

use super::plural;
use crate::storage::files::read_lines;

#[derive(Default)]
pub struct Objects {
    /// The first name of each object.
    pub names: Vec<String>,
    /// The most words in a name.
    pub longest: usize,
    by_name: HashMap<String, usize>,
}

impl Objects {
    /// COCO's 80 objects, with the names in `objects.txt`.
    pub fn common() -> Self {
        let mut objects = Self::default();
        for line in include_str!("objects.txt").lines().filter(|line| !line.starts_with('#')) {
            objects.add(line.split(", "));
        }
        objects
    }

    /// A line for each object, in the form of CHAIR's synonym file.
    pub fn read(path: &Path) -> Result<Self> {
        let mut objects = Self::default();
        for line in read_lines(path, |line| Ok(line.to_lowercase()))? {
            objects.add(line.split(',').map(str::trim).filter(|name| !name.is_empty()));
        }
        Ok(objects)
    }

    /// Only `categories`, each with its common names if it has any. A name that is a category
    /// itself, such as `man` beside `person`, stays its own.
    pub fn only(categories: &[String]) -> Self {
        let common = Self::common();
        let mut objects = Self::default();
        objects.include(categories);
        for (name, &index) in &common.by_name {
            if let Some(found) =
                objects.names.iter().position(|found| *found == common.names[index])
            {
                objects.by_name.entry(name.clone()).or_insert(found);
            }
        }
        Self { longest: objects.longest.max(common.longest), ..objects }
    }

    /// Adds an object for each category that is not yet a known name. Text may spell a category's
    /// hyphen as a space, or leave it out.
    pub fn include(&mut self, categories: &[String]) {
        for name in categories.iter().filter(|name| !name.is_empty()) {
            let spellings = [name.replace('-', " "), name.clone(), name.replace('-', "")];
            match spellings.iter().find_map(|spelling| self.find(spelling)) {
                Some(known) => _ = self.by_name.entry(name.clone()).or_insert(known),
                None => self.add(spellings.iter().map(String::as_str)),
            }
        }
    }

    fn add<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        let index = self.names.len();
        for name in names {
            if self.names.len() == index {
                self.names.push(name.into());
            }
            self.longest = self.longest.max(name.split(' ').count());
            self.by_name.insert(name.into(), index);
            self.by_name.entry(plural(name)).or_insert(index);
        }
    }

    /// `name` is in lower case, and singular or plural.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }
}
