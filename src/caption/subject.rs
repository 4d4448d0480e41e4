//! What gets one row: a file, or one page of a PDF.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

use super::photos;
use crate::prompt::{ImageFile, Message, is_pdf};
use crate::storage::files::{digest, has_extension};

pub(super) struct Subject<'a> {
    pub path: &'a Path,
    /// A page's index, and its file.
    part_of: Option<(usize, Arc<Mutex<Pdf>>)>,
}

/// It is read for its first page, and let go of after its last, so a folder's files are not all held.
struct Pdf {
    pages_left: usize,
    /// Its pages and its digest.
    opened: Option<(Vec<ImageFile>, String)>,
}

pub(super) enum Contents {
    File(Vec<u8>),
    Page(ImageFile),
}

impl<'a> Subject<'a> {
    /// A PDF that cannot be opened is one subject, whose row will say why.
    pub fn all_in(path: &'a Path) -> Vec<Self> {
        let count = || {
            let file = photos::read(path).ok().filter(|file| is_pdf(file))?;
            Some(ImageFile::pages(file, ImageFile::MOST_PIXELS).ok()?.len())
        };
        let Some(count) = has_extension(path, "pdf").then(count).flatten() else {
            return vec![Self { path, part_of: None }];
        };
        let pdf = Arc::new(Mutex::new(Pdf { pages_left: count, opened: None }));
        (0..count).map(|index| Self { path, part_of: Some((index, pdf.clone())) }).collect()
    }

    /// Counted from 1.
    pub fn page(&self) -> Option<usize> {
        self.part_of.as_ref().map(|(index, _)| index + 1)
    }

    /// With the digest of the whole file. Each subject is read once.
    pub fn read(&self) -> Result<(Contents, String)> {
        let read = || photos::read(self.path).map(|file| (digest(&file), file));
        let Some((index, pdf)) = &self.part_of else {
            return read().map(|(digest, file)| (Contents::File(file), digest));
        };
        let mut pdf = pdf.lock().expect("nothing panics while it is held");
        pdf.pages_left -= 1;
        let (pages, digest) = match pdf.opened.take() {
            Some(opened) => opened,
            None => {
                let (digest, file) = read()?;
                (ImageFile::pages(file, ImageFile::MOST_PIXELS)?.collect::<Result<_, _>>()?, digest)
            }
        };
        let page = pages.get(*index).cloned();
        pdf.opened = (pdf.pages_left > 0).then(|| (pages, digest.clone()));
        Ok((Contents::Page(page.context("the file has changed")?), digest))
    }
}

impl Contents {
    pub fn into_message(self, question: &str) -> Result<Message> {
        Ok(match self {
            Self::File(file) => Message::about_file(file, question)?,
            Self::Page(page) => Message::about_pages(vec![page], question),
        })
    }
}
