//! How well confidences tell true claims from false ones. A sample is a claim's confidence, and
//! whether it is true.

const BANDS: usize = 5;

/// The samples with confidences in one range.
pub struct Band {
    pub up_to: f64,
    pub count: usize,
    pub mean_confidence: f64,
    pub share_true: f64,
}

pub fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole as f64
}

/// The chance that a true claim has more confidence than a false one.
pub fn auroc(samples: &[(f64, bool)]) -> f64 {
    let of = |wanted: bool| samples.iter().filter(move |(_, is_true)| *is_true == wanted);
    let mut of_true = Vec::from_iter(of(true).map(|&(confidence, _)| confidence));
    of_true.sort_by(f64::total_cmp);
    // In halves, since a tie counts as half a win.
    let wins_over = |&(rival, _): &(f64, bool)| {
        let below = of_true.partition_point(|&confidence| confidence < rival);
        let not_above = of_true.partition_point(|&confidence| confidence <= rival);
        2 * of_true.len() - below - not_above
    };
    share(of(false).map(wins_over).sum(), 2 * of_true.len() * of(false).count())
}

pub fn bands(samples: &[(f64, bool)]) -> impl Iterator<Item = Band> {
    let band_of = |confidence: f64| ((confidence * BANDS as f64) as usize).min(BANDS - 1);
    (0..BANDS).map(move |index| {
        let within = || samples.iter().filter(|&&(confidence, _)| band_of(confidence) == index);
        let count = within().count();
        Band {
            up_to: share(index + 1, BANDS),
            count,
            mean_confidence: within().map(|(confidence, _)| confidence).sum::<f64>() / count as f64,
            share_true: share(within().filter(|(_, is_true)| *is_true).count(), count),
        }
    })
}

/// As in `50% of 12 at 0.31; 90% of 40 at 0.88`.
pub fn describe_bands(samples: &[(f64, bool)]) -> String {
    let entries = bands(samples).filter(|band| band.count > 0).map(|band| {
        let Band { mean_confidence, share_true, count, .. } = band;
        format!("{:.0}% of {count} at {mean_confidence:.2}", 100.0 * share_true)
    });
    Vec::from_iter(entries).join("; ")
}
