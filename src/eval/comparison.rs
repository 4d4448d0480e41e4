//! Scores every arm on the same draws of photos, so that their differences have paired intervals.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::benchmarks::{Benchmark, Caption, Chair, Scores};
use super::verdict::Verdict;
use super::{Answers, Item, by_photo, random_twin};

pub struct Comparison {
    pub photos: usize,
    /// The names of the scores to show. One that is NaN in every row is left out, except for CHAIR.
    pub names: Vec<String>,
    /// The baseline first.
    pub rows: Vec<Row>,
    pub verdicts: Vec<Verdict>,
    /// For CHAIR, what the verdicts rest on.
    pub gaps: Vec<Gap>,
    /// For CHAIR, the baseline's recall and CHAIR_S as its captions are cut shorter.
    pub curve: Vec<[f64; 2]>,
}

/// An arm and a control, of which the one that recalls more is cut to the other's recall.
#[derive(Serialize)]
pub struct Gap {
    pub arm: Side,
    pub control: Side,
    /// The arm's CHAIR_S less the control's.
    pub change: Estimate,
}

#[derive(Serialize)]
pub struct Side {
    pub name: String,
    pub chair_s: f64,
    pub recall: f64,
    pub length: f64,
}

impl Side {
    fn new(name: &str, cut: &Row) -> Self {
        let [chair_s, recall, length] =
            [Chair::SENTENCES, Chair::RECALL, Chair::LENGTH].map(|score| cut.estimate(score).value);
        Self { name: name.into(), chair_s, recall, length }
    }
}

pub struct Row {
    pub name: String,
    pub is_control: bool,
    names: Vec<String>,
    /// The scores on all the photos first, and then those on each bootstrap draw.
    scores: Vec<Vec<f64>>,
}

/// A figure with its 95% interval.
#[derive(Clone, Copy, Serialize)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    fn of(mut values: impl Iterator<Item = f64>) -> Self {
        let value = values.next().unwrap_or(f64::NAN);
        let mut draws = Vec::from_iter(values.filter(|value| !value.is_nan()));
        draws.sort_by(f64::total_cmp);
        let tail = draws.len() / 40;
        let [low, high] = [draws.get(tail), draws.iter().nth_back(tail)]
            .map(|end| end.copied().unwrap_or(f64::NAN));
        Self { value, low, high }
    }
}

impl Row {
    fn new(name: String, is_control: bool, scores: impl Iterator<Item = Scores>) -> Self {
        let mut scores = scores.peekable();
        let names = scores.peek().into_iter().flatten().map(|(name, _)| name.clone()).collect();
        Self {
            name,
            is_control,
            names,
            scores: scores
                .map(|of_draw| of_draw.into_iter().map(|(_, score)| score).collect())
                .collect(),
        }
    }

    fn values(&self, score: &str) -> impl Iterator<Item = f64> {
        let index = self.names.iter().position(|name| name == score);
        self.scores.iter().map(move |scores| index.map_or(f64::NAN, |index| scores[index]))
    }

    pub fn estimate(&self, score: &str) -> Estimate {
        Estimate::of(self.values(score))
    }

    pub fn minus(&self, other: &Self, score: &str) -> Estimate {
        Estimate::of(
            self.values(score).zip(other.values(score)).map(|(value, other)| value - other),
        )
    }
}

impl Comparison {
    pub const DRAWS: usize = 2000;

    /// The name of the control that is the baseline, cut to an arm's recall.
    pub fn cut_twin(arm: &str) -> String {
        format!("{arm}/cut")
    }

    /// With no `draws`, there are figures and no intervals.
    pub fn new(benchmark: &dyn Benchmark, items: &[Item], arms: &[Answers], draws: usize) -> Self {
        let groups = by_photo(items);
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let photos = groups.len();
        let drawn =
            (0..draws).map(|_| Vec::from_iter((0..photos).map(|_| rng.random_range(0..photos))));
        let draws = Vec::from_iter([Vec::from_iter(0..photos)].into_iter().chain(drawn));
        let is_random = |arm: &Answers| arms.iter().any(|other| random_twin(&other.arm) == arm.arm);
        let row = |arm: &Answers| {
            let count = |group: &Vec<usize>| {
                benchmark
                    .count(&Vec::from_iter(group.iter().map(|&at| (&items[at], &*arm.texts[at]))))
            };
            let counts = Vec::from_iter(groups.iter().map(count));
            Row::new(
                arm.arm.clone(),
                is_random(arm),
                draws.iter().map(|draw| benchmark.scores(&sum(&counts, draw))),
            )
        };
        let captions = |chair: &Chair, arm: &Answers| {
            Vec::from_iter(
                groups.iter().map(|group| chair.caption(&items[group[0]], &arm.texts[group[0]])),
            )
        };

        let mut all = Self {
            photos,
            names: Vec::new(),
            rows: vec![row(&arms[0])],
            verdicts: Vec::new(),
            gaps: Vec::new(),
            curve: Vec::new(),
        };
        let baseline = benchmark.as_chair().map(|chair| (chair, captions(chair, &arms[0])));
        // Marks alone leave the answers as they were, so there is nothing to compare.
        let only_marks = |arm: &Answers| arm.is_marking && arm.texts == arms[0].texts;
        for arm in arms[1..].iter().filter(|arm| !is_random(arm) && !only_marks(arm)) {
            let of_arm = row(arm);
            let random = arms.iter().find(|other| other.arm == random_twin(&arm.arm));
            let Some((chair, baseline)) = &baseline else {
                all.verdicts.push(Verdict::by_first_score(
                    &of_arm,
                    &all.rows[0],
                    &of_arm.names,
                    photos,
                ));
                all.rows.extend([of_arm].into_iter().chain(random.map(row)));
                continue;
            };
            let own_captions = captions(chair, arm);
            // Whichever recalls more is cut to the other's recall, and at a tie both are. The
            // length is fitted again in each draw, since the recall to match is uncertain too.
            let at_equal_recall = |other: &Row, other_captions: &[Caption]| {
                let recalls = || {
                    draws.iter().zip(of_arm.values(Chair::RECALL).zip(other.values(Chair::RECALL)))
                };
                let cut_own = recalls()
                    .map(|(draw, (_, theirs))| chair.cut_to_recall(&own_captions, draw, theirs));
                let cut_other = recalls()
                    .map(|(draw, (ours, _))| chair.cut_to_recall(other_captions, draw, ours));
                let control = Row::new(Self::cut_twin(&arm.arm), true, cut_other);
                let cut = Row::new(String::new(), false, cut_own);
                let gap = Gap {
                    arm: Side::new(&arm.arm, &cut),
                    control: Side::new(&other.name, &control),
                    change: cut.minus(&control, Chair::SENTENCES),
                };
                (gap, control)
            };
            let (gap, control) = at_equal_recall(&all.rows[0], baseline);
            let change = gap.change;
            all.gaps.push(gap);
            let random = random.map(|random| {
                let row = row(random);
                let (gap, _) = at_equal_recall(&row, &captions(chair, random));
                let change = gap.change;
                all.gaps.push(gap);
                (change, row)
            });
            all.verdicts.push(Verdict::by_controls(
                &of_arm,
                &all.rows[0],
                change,
                random.as_ref(),
                photos,
            ));
            all.rows.extend([of_arm, control].into_iter().chain(random.map(|(_, row)| row)));
        }
        if let Some((chair, captions)) = &baseline {
            let longest = captions.iter().map(|caption| caption.length).max().unwrap_or(0);
            let cuts = Row::new(
                String::new(),
                true,
                (0..=100).map(|share| chair.cut(captions, &draws[0], longest * share / 100)),
            );
            all.curve = cuts
                .values(Chair::RECALL)
                .zip(cuts.values(Chair::SENTENCES))
                .map(Into::into)
                .collect();
        }
        // CHAIR shows all its scores, even those that are NaN.
        let is_shown = |name: &&String| {
            baseline.is_some() || all.rows.iter().any(|row| !row.estimate(name).value.is_nan())
        };
        all.names = all.rows[0].names.iter().filter(is_shown).cloned().collect();
        all
    }

    pub fn row(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.name == name)
    }
}

fn sum(counts: &[Vec<f64>], draw: &[usize]) -> Vec<f64> {
    let mut total = vec![0.0; counts[0].len()];
    for &photo in draw {
        total.iter_mut().zip(&counts[photo]).for_each(|(sum, count)| *sum += count);
    }
    total
}
