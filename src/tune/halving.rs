//! Chooses among arms by successive halving: each round has twice the photos and half the arms.

use anyhow::Result;

use crate::eval::answering::Arm;
use crate::eval::benchmarks::{Chair, Truth};
use crate::eval::{Answers, Comparison, Item};

/// The fewest photos in the first round. Fewer would tell little even of an arm that loops.
const FIRST_ROUND: usize = 15;

/// How many points more than unsteered an arm's Looping may be. One caption in fifty may be chance.
const MOST_LOOPING: f64 = 2.0;

pub struct Halving<'a> {
    pub truth: &'a Truth,
    pub items: &'a [Item],
    pub most_f1_loss: f64,
}

struct Standing {
    arm: Arm,
    /// CHAIR_S, less that of unsteered captions cut to the same recall.
    gap: f64,
    /// Points past the limits on looping and on F1.
    excess: f64,
}

impl Halving<'_> {
    /// `arms` starts with the unsteered one. Returns `None` if no other arm both keeps within the
    /// limits and has a gap below zero.
    pub fn choose(
        &self,
        arms: &[Arm],
        mut answer: impl FnMut(&[Item], &[Arm]) -> Result<Vec<Answers>>,
    ) -> Result<Option<Arm>> {
        let mut alive = arms.to_vec();
        let mut standings = Vec::new();
        for halvings in (0..=(self.items.len() / FIRST_ROUND).max(1).ilog2()).rev() {
            let items = &self.items[..self.items.len() >> halvings];
            tracing::info!("trying {} arms on {} photos", alive.len() - 1, items.len());
            let answers = answer(items, &alive)?;
            let comparison =
                Comparison::new(&*self.truth.scorer(items, &answers), items, &answers, 0);
            standings = Vec::from_iter(alive.drain(1..).map(|arm| self.standing(arm, &comparison)));
            // An early figure is noisy, so exceeding a limit lowers an arm's rank, but does not
            // rule it out.
            standings.sort_by(|a, b| (a.gap + a.excess).total_cmp(&(b.gap + b.excess)));
            alive.extend(
                standings
                    .iter()
                    .take(standings.len().div_ceil(2))
                    .map(|standing| standing.arm.clone()),
            );
        }
        Ok(standings
            .into_iter()
            .find(|standing| standing.excess == 0.0 && standing.gap < 0.0)
            .map(|standing| standing.arm))
    }

    fn standing(&self, arm: Arm, comparison: &Comparison) -> Standing {
        let row = comparison.row(&arm.name).expect("it was compared");
        let gap = comparison
            .verdicts
            .iter()
            .find(|verdict| verdict.arm == arm.name)
            .expect("it was compared")
            .change;
        let [recall, f1, length, looping] =
            [Chair::RECALL, Chair::F1, Chair::LENGTH, Chair::LOOPING]
                .map(|score| row.minus(&comparison.rows[0], score).value);

        tracing::info!(
            "{}: CHAIR_S {gap:+.1} against its control, recall {recall:+.1}, F1 {f1:+.1}, length {length:+.0}, looping {looping:+.1}",
            arm.name
        );
        Standing {
            arm,
            gap,
            excess: (-f1 - self.most_f1_loss).max(0.0) + (looping - MOST_LOOPING).max(0.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::eval::benchmarks::Reader;
    use crate::labels::{Labels, Objects};

    /// Every photo has a dog and a cup, and an arm's name is its caption. Also counts the answers.
    fn choose(names: &[&str], most_f1_loss: f64) -> (Option<String>, usize) {
        let images =
            Vec::from_iter((0..60).map(|id| json!({"id": id, "file_name": id.to_string()})));
        let objects =
            Vec::from_iter((0..120).map(|at| json!({"image_id": at / 2, "category_id": at % 2})));
        let categories = json!([{"id": 0, "name": "dog"}, {"id": 1, "name": "cup"}]);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            json!({"images": images, "annotations": objects, "categories": categories}).to_string(),
        )
        .unwrap();
        let labels = Labels::from_coco("".as_ref(), file.path()).unwrap();
        let (chair, items) =
            Chair::new(&labels, Reader { objects: Objects::common(), is_official: false }, "")
                .unwrap();
        let arms = Vec::from_iter(
            ["cat, dog, cup"]
                .iter()
                .chain(names)
                .map(|&name| Arm { name: name.into(), ..Arm::unsteered() }),
        );
        let mut asked = std::collections::HashSet::new();
        let chosen = Halving { truth: &Truth::Labels(chair.into()), items: &items, most_f1_loss }
            .choose(&arms, |items, arms| {
                asked.extend(
                    items
                        .iter()
                        .flat_map(|item| arms.iter().map(|arm| (item.truth, arm.name.clone()))),
                );
                Ok(arms
                    .iter()
                    .map(|arm| Answers {
                        arm: arm.name.clone(),
                        steering: None,
                        texts: vec![arm.name.clone(); items.len()],
                        verifications: None,
                        is_marking: false,
                    })
                    .collect())
            });
        (chosen.unwrap().map(|arm| arm.name), asked.len())
    }

    #[test]
    fn it_finds_the_gain_and_drops_poor_arms_early() {
        let (chosen, asked) = choose(&["cat", "bus, dog, cup", "cat, dog", "dog, cup"], 1.0);
        assert_eq!((chosen.as_deref(), asked), (Some("dog, cup"), 60 + 60 + 30 + 15 + 15));
    }

    #[test]
    fn it_takes_no_arm_that_loops_or_loses_too_much() {
        assert_eq!(choose(&[&"dog, cup, ".repeat(9), "dog", "bus, dog, cup"], 1.0).0, None);
        assert_eq!(choose(&["dog"], 15.0).0.as_deref(), Some("dog"));
    }
}
