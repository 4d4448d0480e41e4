//! COCO's three ways to write a mask: polygons, run lengths, and run lengths as text.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(untagged, expecting = "a segmentation must be a list of polygons, or `size` and `counts`")]
pub enum Segmentation {
    /// Each is `x, y, x, y, …`.
    Polygons(Vec<Vec<f64>>),
    /// Runs go down the columns, and start with the background. `size` is height, then width.
    Runs { size: [usize; 2], counts: Counts },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Counts {
    Plain(Vec<usize>),
    Compressed(String),
}

pub struct Mask {
    width: usize,
    height: usize,
    /// Row by row.
    pub covered: Vec<bool>,
}

impl Mask {
    pub fn new(width: usize, height: usize) -> Self {
        Self { width, height, covered: vec![false; width * height] }
    }

    pub fn add(&mut self, object: &Segmentation) -> Result<()> {
        match object {
            Segmentation::Polygons(polygons) => {
                polygons.iter().try_for_each(|p| self.add_polygon(p))
            }
            Segmentation::Runs { size, counts } => {
                let [height, width] = *size;
                ensure!(
                    [height, width] == [self.height, self.width],
                    "it is {width} x {height}, and the photo is {} x {}",
                    self.width,
                    self.height
                );
                match counts {
                    Counts::Plain(runs) => self.add_runs(runs),
                    Counts::Compressed(text) => self.add_runs(&decompress(text)?),
                }
            }
        }
    }

    /// Covers the pixels whose centres are inside, by the even-odd rule.
    fn add_polygon(&mut self, coordinates: &[f64]) -> Result<()> {
        let (points, []) = coordinates.as_chunks::<2>() else {
            anyhow::bail!("a polygon has an odd number of coordinates");
        };
        for (y, row) in self.covered.chunks_mut(self.width).enumerate() {
            let y = y as f64 + 0.5;
            let mut crossings: Vec<usize> = (points.iter().zip(points.iter().cycle().skip(1)))
                .filter(|([_, y0], [_, y1])| (*y0 <= y) != (*y1 <= y))
                .map(|([x0, y0], [x1, y1])| x0 + (y - y0) / (y1 - y0) * (x1 - x0))
                .map(|x| (x.round() as usize).min(self.width))
                .collect();
            crossings.sort_unstable();
            for &[enter, leave] in crossings.as_chunks().0 {
                row[enter..leave].fill(true);
            }
        }
        Ok(())
    }

    fn add_runs(&mut self, runs: &[usize]) -> Result<()> {
        let total = runs.iter().try_fold(0usize, |total, &run| total.checked_add(run));
        ensure!(total == Some(self.covered.len()), "its runs do not add up to the photo's area");
        let mut start = 0;
        for (index, run) in runs.iter().enumerate() {
            if index % 2 == 1 {
                for at in start..start + run {
                    self.covered[at % self.height * self.width + at / self.height] = true;
                }
            }
            start += run;
        }
        Ok(())
    }
}

/// Each character from `0` up holds five bits of a signed number, lowest first, and a sixth bit
/// for "more". From the fourth run on, the number is the change from the run two before.
fn decompress(text: &str) -> Result<Vec<usize>> {
    ensure!(text.bytes().all(|byte| matches!(byte, b'0'..=b'o')), "`counts` has a stray character");
    let mut runs = Vec::<usize>::new();
    for digits in text.as_bytes().split_inclusive(|byte| (byte - b'0') & 32 == 0) {
        let is_whole = (digits[digits.len() - 1] - b'0') & 32 == 0;
        ensure!(is_whole && digits.len() <= 7, "`counts` has a number that does not end");
        let bits =
            digits.iter().rev().fold(0, |bits, byte| bits << 5 | i64::from((byte - b'0') & 31));
        let unused = 64 - 5 * digits.len();
        let base = if runs.len() > 2 { runs[runs.len() - 2] } else { 0 };
        let run = base.checked_add_signed((bits << unused >> unused) as isize);
        runs.push(run.context("`counts` has a negative run")?);
    }
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Deserialize)]
    struct Case {
        segmentation: Segmentation,
        rows: Vec<String>,
    }

    #[test]
    fn masks_match_pycocotools() {
        let cases: Vec<Case> =
            serde_json::from_str(include_str!("../../tests/fixtures/masks.json")).unwrap();
        for (index, Case { segmentation, rows }) in cases.iter().enumerate() {
            let mut mask = Mask::new(rows[0].len(), rows.len());
            mask.add(segmentation).unwrap();
            let expected = rows.concat();
            let differ =
                mask.covered.iter().zip(expected.chars()).filter(|&(&is, c)| is != (c == '#'));
            // pycocotools first rounds a polygon's edges to fifths of a pixel.
            let allowed = match segmentation {
                Segmentation::Polygons(_) => expected.matches('#').count() / 50,
                Segmentation::Runs { .. } => 0,
            };
            assert!(differ.count() <= allowed, "case {index}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(5000))]

        #[test]
        fn any_text_is_refused_or_covers_its_odd_runs(text in "[0-4]{0,6}|[/-p]{0,12}") {
            let mut mask = Mask::new(3, 2);
            let counts = Counts::Compressed(text.clone());
            let covered = match mask.add(&Segmentation::Runs { size: [2, 3], counts }) {
                Ok(()) => decompress(&text).unwrap().iter().skip(1).step_by(2).sum(),
                Err(_) => 0,
            };
            prop_assert_eq!(mask.covered.iter().filter(|&&is| is).count(), covered);
        }

        #[test]
        fn a_polygon_is_clipped_to_the_photo(near in -1e300..0.0f64, far in 9.0..1e300f64) {
            let mut mask = Mask::new(3, 2);
            mask.add_polygon(&[near, near, far, near, far, far, near, far]).unwrap();
            prop_assert_eq!(mask.covered, [true; 6]);
        }
    }
}
