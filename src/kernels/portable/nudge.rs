//! Nudges vectors toward a direction, and keeps their lengths.

use candle_core::{D, Result, Tensor};

#[derive(Clone, Copy)]
pub enum Push {
    Even(f32),
    /// Up to twice as strong, for a vector that points away from the direction.
    Opposing(f32),
    /// As `Opposing`, times the length of the direction.
    Weighted(f32),
}

/// The vectors lie along the last dimension. `toward` is broadcast to `x`.
pub fn nudge(x: &Tensor, toward: &Tensor, push: Push) -> Result<Tensor> {
    let heading = unit(x)?;
    let way = unit(toward)?;
    let opposing = |strength: f32| {
        let opposition = heading.broadcast_mul(&way)?.sum_keepdim(D::Minus1)?.neg()?.relu()?;
        (opposition + 1.0)? * f64::from(strength)
    };
    let push = match push {
        Push::Even(strength) => (&way * f64::from(strength))?,
        Push::Opposing(strength) => opposing(strength)?.broadcast_mul(&way)?,
        Push::Weighted(strength) => opposing(strength)?.broadcast_mul(toward)?,
    };
    unit(&heading.broadcast_add(&push)?)?.broadcast_mul(&length(x)?)
}

fn length(x: &Tensor) -> Result<Tensor> {
    x.sqr()?.sum_keepdim(D::Minus1)?.sqrt()
}

/// A zero vector stays zero. The floor comes before the root, whose gradient at zero is infinite.
fn unit(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&x.sqr()?.sum_keepdim(D::Minus1)?.maximum(1e-24)?.sqrt()?)
}
