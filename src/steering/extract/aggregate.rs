//! Reduces one layer's differences to a direction.

use nalgebra::{DMatrix, DVector, SymmetricEigen};

/// A singular value below this is rounding, not variance.
const LEAST_SPREAD: f64 = 1e-4;

/// The mean of `rows`, plus their leading principal components at unit length. Each component
/// points to the side of the sample that lies farthest along it.
pub fn direction(rows: &[Vec<f32>], components: usize) -> Vec<f32> {
    let mut samples = DMatrix::from_fn(rows.len(), rows[0].len(), |i, j| f64::from(rows[i][j]));
    let mut direction = samples.row_mean();
    if components > 0 {
        samples.row_iter_mut().for_each(|mut row| row -= &direction);
        for axis in principal_axes(&samples).take(components) {
            let scores = &samples * &axis;
            direction += axis.transpose() * scores[scores.iamax()].signum();
        }
    }
    direction.iter().map(|&x| x as f32).collect()
}

/// The axes that have any variance, the widest first. Centred rows are never of full rank, and
/// nalgebra's SVD can be off by a percent on such a matrix, so this decomposes the smaller Gram
/// matrix.
fn principal_axes(centred: &DMatrix<f64>) -> impl Iterator<Item = DVector<f64>> {
    let is_wide = centred.nrows() < centred.ncols();
    let gram = if is_wide { centred * centred.transpose() } else { centred.tr_mul(centred) };
    let SymmetricEigen { eigenvalues, eigenvectors } = gram.symmetric_eigen();
    let mut order = Vec::from_iter(0..eigenvalues.len());
    order.retain(|&index| eigenvalues[index] > LEAST_SPREAD.powi(2));
    order.sort_by(|&a, &b| eigenvalues[b].total_cmp(&eigenvalues[a]));
    order.into_iter().map(move |index| match is_wide {
        true => centred.tr_mul(&eigenvectors.column(index)).normalize(),
        false => eigenvectors.column(index).into(),
    })
}

#[cfg(test)]
mod tests {
    use nalgebra::DMatrix;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use serde::Deserialize;

    #[derive(Deserialize)]
    struct Case {
        rows: Vec<Vec<f32>>,
        components: usize,
        direction: Vec<f32>,
    }

    #[test]
    fn axes_are_eigenvectors_of_the_covariance_at_any_rank() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..5000 {
            let rows = rng.random_range(2..8);
            let width = rng.random_range(1..20);
            let mut centred = DMatrix::from_fn(rows, width, |_, _| rng.random_range(-3.0..3.0));
            let mean = centred.row_mean();
            centred.row_iter_mut().for_each(|mut row| row -= &mean);
            let axes = Vec::from_iter(super::principal_axes(&centred));
            assert_eq!(axes.len(), width.min(rows - 1));
            for axis in axes {
                let image = centred.tr_mul(&(&centred * &axis));
                assert!((&image - &axis * axis.dot(&image)).norm() < 1e-6, "{centred}");
            }
        }
    }

    #[test]
    fn components_and_their_signs_match_numpy() {
        let cases: Vec<Case> =
            serde_json::from_str(include_str!("../../../tests/fixtures/aggregate.json")).unwrap();
        for (index, case) in cases.iter().enumerate() {
            let direction = super::direction(&case.rows, case.components);
            assert_eq!(direction.len(), case.direction.len());
            for (actual, expected) in direction.iter().zip(&case.direction) {
                assert!((actual - expected).abs() < 1e-5, "case {index}: {direction:?}");
            }
        }
    }
}
