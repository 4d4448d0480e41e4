//! How a decoder turns positions into rotations.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::kernels::Rotation;
use crate::prompt::Position;

/// `rope_scaling`, or in transformers 5, `rope_parameters`.
#[derive(Clone, Default, Deserialize)]
pub struct RopeConfig {
    rope_theta: Option<f32>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    /// How many frequencies follow time, row and column.
    pub mrope_section: Option<[usize; 3]>,
    #[serde(default)]
    pub mrope_interleaved: bool,
    pub partial_rotary_factor: Option<f32>,
}

impl RopeConfig {
    pub fn check(&self) -> Result<()> {
        let kind = self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default");
        ensure!(["default", "mrope"].contains(&kind), "its RoPE scaling `{kind}` is not supported");
        Ok(())
    }
}

pub struct Rope {
    theta: f32,
    /// For each frequency, the axis of a [`Position`] that it follows.
    axes: Vec<usize>,
    /// The frequencies for a prompt whose stretch is 1.
    frequencies: Vec<f32>,
}

impl Rope {
    /// `theta` is used if `config` has none, as older checkpoints keep it outside that object. The
    /// first `rotated` values of each head are rotated.
    pub fn new(config: &RopeConfig, theta: f32, rotated: usize) -> Result<Self> {
        let theta = config.rope_theta.unwrap_or(theta);
        let count = rotated / 2;
        let [time, rows, columns] = config.mrope_section.unwrap_or([count, 0, 0]);
        let total = time.saturating_add(rows).saturating_add(columns);
        ensure!(total == count, "its `mrope_section` does not fit its {count} frequencies");
        let axis = |index: usize| match (config.mrope_interleaved, index % 3) {
            (false, _) => usize::from(index >= time) + usize::from(index >= time + rows),
            (true, 1) if index < 3 * rows => 1,
            (true, 2) if index < 3 * columns => 2,
            (true, _) => 0,
        };
        Ok(Self {
            theta,
            axes: (0..count).map(axis).collect(),
            frequencies: frequencies(theta, count),
        })
    }

    pub fn pairs(&self) -> usize {
        self.axes.len()
    }

    pub fn rotation(&self, positions: &[Position]) -> Rotation {
        let count = self.axes.len();
        let mut angles = Vec::with_capacity(positions.len() * count);
        for run in positions.chunk_by(|a, b| a.stretch == b.stretch) {
            // Dynamic NTK scaling: the slowest frequency is divided by the stretch, and the fastest
            // is unchanged.
            let stretched = (run[0].stretch > 1).then(|| {
                let factor = f64::from(run[0].stretch).powf(count as f64 / (count as f64 - 1.0));
                frequencies(self.theta * factor as f32, count)
            });
            let frequencies = stretched.as_ref().unwrap_or(&self.frequencies);
            for Position { axes: at, .. } in run {
                angles.extend(
                    frequencies.iter().zip(&self.axes).map(|(f, &axis)| at[axis] as f32 * f),
                );
            }
        }
        Rotation::new(count, angles.into_iter())
    }
}

pub fn frequencies(theta: f32, count: usize) -> Vec<f32> {
    (0..count).map(|index| theta.powf(index as f32 / count as f32).recip()).collect()
}
