//! One line of a YOLO file: a class, and then a box, a polygon, or a box with keypoints.

use anyhow::{Context, Result, ensure};

use crate::labels::{Object, Region, rectangle};

const BOX_NUMBERS: usize = 4;

/// The fewest numbers in a polygon, which has at least three corners. A line of five is a box with
/// a detector's confidence.
const FEWEST_OF_A_POLYGON: usize = 6;

pub struct Line {
    category: Option<usize>,
    numbers: Vec<f64>,
}

/// How to read a data set's lines that have more numbers than a box.
#[derive(Clone, Copy)]
pub enum Shape {
    Polygon,
    BoxAndKeypoints,
    Unclear,
}

impl Line {
    /// `names` is the number of named classes, and is zero if no names were given.
    pub fn parse(text: &str, names: usize) -> Result<Self> {
        let mut fields = text.split_whitespace();
        // NumPy writes a class as `0.0`, or as `0.000000e+00`.
        let class = fields.next().and_then(|field| field.parse::<f64>().ok());
        let class = class.filter(|&class| class >= 0.0 && class.fract() == 0.0);
        let class = class.context("it does not start with a class's number")? as usize;
        ensure!(names == 0 || class < names, "class {class} has no name");
        let numbers = fields.map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        ensure!(
            numbers.iter().all(|share| (-1.0..=2.0).contains(share)),
            "its numbers are not shares of the photo's size"
        );
        ensure!(!(1..BOX_NUMBERS).contains(&numbers.len()), "it is neither a box nor a polygon");
        Ok(Self { category: (names > 0).then_some(class), numbers })
    }

    pub fn object(self, shape: Shape) -> Object {
        let Self { category, mut numbers } = self;
        let region = match (&numbers[..], shape) {
            (all, Shape::Polygon) if all.len() >= FEWEST_OF_A_POLYGON => {
                numbers.truncate(all.len() / 2 * 2);
                Region::Relative(numbers)
            }
            (all, Shape::Unclear) if all.len() >= FEWEST_OF_A_POLYGON => Region::Unclear,
            (&[x, y, width, height, ..], _) => {
                Region::Relative(rectangle([x - width / 2.0, y - height / 2.0, width, height]))
            }
            _ => Region::Pixels { mask: None, bounds: None },
        };
        Object { category, region }
    }

    /// A keypoint is x, y, and 0, 1 or 2 for how well it can be seen.
    fn has_visibilities(&self) -> bool {
        let (keypoints, rest) = self.numbers[BOX_NUMBERS..].as_chunks::<3>();
        rest.is_empty() && keypoints.iter().all(|[.., seen]| [0.0, 1.0, 2.0].contains(seen))
    }
}

impl Shape {
    /// `has_yaml` says that a `data.yaml` would have told of keypoints.
    pub fn of(lines: &[&Line], has_yaml: bool) -> Self {
        let is_long = |line: &&&Line| line.numbers.len() >= FEWEST_OF_A_POLYGON;
        let long = Vec::from_iter(lines.iter().filter(is_long));
        if long.iter().all(|line| line.has_visibilities()) {
            return Self::BoxAndKeypoints;
        }
        // Outlines differ in length, but for those of rotated boxes, which have eight numbers.
        let length = long[0].numbers.len();
        let are_alike =
            long.len() > 1 && length != 8 && long.iter().all(|line| line.numbers.len() == length);
        if are_alike && !has_yaml { Self::Unclear } else { Self::Polygon }
    }
}
