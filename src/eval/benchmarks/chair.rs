//! CHAIR: how often a caption names an object that is not in its photo.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::glossary::{self, Glossary};
use super::judged::Judged;
use super::mentions::Mention;
use super::{Benchmark, Reader, Scores, harmonic_mean, named, percent, words};
use crate::eval::{Answers, Item};
use crate::labels::{Labels, Photo, is_plural, is_vague, shows_number};

/// Who says what is in each photo.
pub enum Truth {
    Labels(Arc<Chair>),
    /// The model judges, by checking every answer with no shift.
    Model,
}

impl Truth {
    pub fn benchmark_name(&self) -> &'static str {
        match self {
            Self::Labels(_) => LABELLED_NAME,
            Self::Model => JUDGED_NAME,
        }
    }

    pub fn scorer(&self, items: &[Item], arms: &[Answers]) -> Arc<Chair> {
        match self {
            Self::Labels(chair) => chair.clone(),
            Self::Model => {
                let (judged, truths) = Judged::new(items, arms);
                let uncounted = |objects: BTreeSet<usize>| {
                    objects.into_iter().map(|object| (object, 0)).collect()
                };
                let truths = truths.into_iter().map(uncounted).collect();
                Arc::new(Chair { source: Source::Checks(judged), truths })
            }
        }
    }
}

const LABELLED_NAME: &str = "CHAIR";
const JUDGED_NAME: &str = "Model-judged CHAIR";

const CAPTIONS_SAMPLED: usize = 1000;
const LEAST_SHARE_NAMING: f64 = 0.1;

pub struct Chair {
    source: Source,
    /// For each photo, its objects, each with how many of it are labelled.
    truths: Vec<BTreeMap<usize, usize>>,
}

/// What a text says of one object, beside what the photo has.
pub struct Claim {
    pub span: Range<usize>,
    pub object: usize,
    pub is_real: bool,
    pub is_plural: bool,
    /// `None` if the labels do not tell, or if the object's name would not show it.
    pub are_several: Option<bool>,
}

/// What finds the objects that a caption names.
enum Source {
    Words(Reader),
    Checks(Judged),
}

impl Source {
    fn read(&self, text: &str) -> (Vec<Mention>, usize) {
        match self {
            Self::Words(reader) => reader.read(text),
            Self::Checks(judged) => judged.read(text),
        }
    }

    fn name(&self, object: usize) -> &str {
        match self {
            Self::Words(reader) => &reader.objects.names[object],
            Self::Checks(judged) => &judged.names[object],
        }
    }
}

/// A caption, read once so that it can be scored at any length.
pub struct Caption {
    pub length: usize,
    objects_present: usize,
    loops_from: Option<usize>,
    /// For each mention: how many words come before it, whether it is invented, and whether it is
    /// the first mention of its object.
    mentions: Vec<(usize, bool, bool)>,
    introductions: Vec<Introduction>,
    /// How many words come before the first vague one.
    vague_from: Option<usize>,
}

/// The sentence that first names an object whose number the labels tell.
struct Introduction {
    /// How many words come before the name.
    place: usize,
    are_several: bool,
    says_several: bool,
}

type Counts = [f64; 14];

impl Chair {
    pub const SENTENCES: &str = "CHAIR_S";
    pub const RECALL: &str = "Recall";
    pub const F1: &str = "F1";
    pub const LENGTH: &str = "Length";
    pub const LOOPING: &str = "Looping";
    pub const UNDERCOUNT: &str = "Undercount";
    pub const OVERCOUNT: &str = "Overcount";
    pub const VAGUE: &str = "Vague";

    /// A photo's truth is its labelled objects, and those that its own captions name.
    pub fn new(labels: &Labels, mut reader: Reader, question: &str) -> Result<(Self, Vec<Item>)> {
        reader.objects.include(&labels.categories);
        let truth = |photo: &Photo| {
            let mut counts = BTreeMap::new();
            for object in &photo.objects {
                let class =
                    object.category.and_then(|at| reader.objects.find(&labels.categories[at]));
                let class = class.with_context(|| format!("an object in {} has no name. COCO's labels need `categories`, and YOLO's --names", photo.path.display()))?;
                *counts.entry(class).or_default() += 1;
            }
            for mention in photo.captions.iter().flat_map(|text| reader.read(text).0) {
                counts.entry(mention.object).or_default();
            }
            Ok(counts)
        };
        let truths = labels.photos.iter().map(truth).collect::<Result<_>>()?;
        let item =
            |(index, photo): (_, &Photo)| Item::new(&photo.id, photo.path.clone(), question, index);
        let items = labels.photos.iter().enumerate().map(item).collect();
        Ok((Self { source: Source::Words(reader), truths }, items))
    }

    /// Warns if few of `texts` name any class. That is the sign of class names that no one would
    /// write, such as `class_0`.
    pub fn warn_if_seldom_named(&self, texts: &[&String], what: &str) {
        let sample = &texts[..texts.len().min(CAPTIONS_SAMPLED)];
        let naming = sample.iter().filter(|text| !self.source.read(text).0.is_empty()).count();
        if (naming as f64) < LEAST_SHARE_NAMING * sample.len() as f64 {
            tracing::warn!(
                "only {naming} of {} of {what} name any class, so the scores say little. Check the classes' names, or give --synonyms",
                sample.len()
            );
        }
    }

    pub fn is_model_judged(&self) -> bool {
        matches!(self.source, Source::Checks(_))
    }

    pub fn caption(&self, item: &Item, text: &str) -> Caption {
        let (mentions, length) = self.source.read(text);
        let truth = &self.truths[item.truth];
        let mut seen = BTreeSet::new();
        let tokens = words::tokens(text);
        let last_place = length.saturating_sub(1);
        let is_vague = |span: &Range<usize>| self.is_vague(&text[span.clone()]);
        Caption {
            introductions: self.introductions(item, text, &mentions),
            vague_from: tokens.iter().position(is_vague).map(|place| place.min(last_place)),
            length,
            objects_present: truth.len(),
            loops_from: words::loop_end(text, &tokens).map(|end| end.min(last_place)),
            mentions: mentions
                .iter()
                .map(|mention| {
                    (
                        mention.place,
                        !truth.contains_key(&mention.object),
                        seen.insert(mention.object),
                    )
                })
                .collect(),
        }
    }

    /// Each object that a text names, with whether it is invented and where it is mentioned.
    pub fn objects(&self, item: &Item, text: &str) -> Vec<(bool, Vec<Range<usize>>)> {
        let mut spans = BTreeMap::<usize, Vec<_>>::new();
        for mention in self.source.read(text).0 {
            spans.entry(mention.object).or_default().push(mention.span);
        }
        let truth = &self.truths[item.truth];
        spans.into_iter().map(|(object, spans)| (!truth.contains_key(&object), spans)).collect()
    }

    pub fn claims(&self, item: &Item, text: &str) -> Vec<Claim> {
        self.source.read(text).0.iter().map(|mention| self.claim(item, text, mention)).collect()
    }

    fn claim(&self, item: &Item, text: &str, Mention { object, span, .. }: &Mention) -> Claim {
        let count = self.truths[item.truth].get(object).copied();
        let telling = count.filter(|&count| count > 0 && shows_number(self.source.name(*object)));
        Claim {
            span: span.clone(),
            object: *object,
            is_real: count.is_some(),
            is_plural: is_plural(&text[span.clone()].to_lowercase()),
            are_several: telling.map(|count| count > 1),
        }
    }

    /// Only the sentence that first names an object counts, so that a long caption has no advantage.
    /// A plural there makes several, and so do two names, as in "a man and a woman".
    fn introductions(&self, item: &Item, text: &str, mentions: &[Mention]) -> Vec<Introduction> {
        let claims = Vec::from_iter(mentions.iter().map(|mention| self.claim(item, text, mention)));
        let name = |claim: &Claim| &text[claim.span.clone()];
        let mut seen = BTreeSet::new();
        let mut introductions = Vec::new();
        for (mention, first) in mentions.iter().zip(&claims) {
            if let Some(are_several) = first.are_several.filter(|_| seen.insert(first.object)) {
                let rest = text[first.span.end..].find(['.', '!', '?', '\n']);
                let end = rest.map_or(text.len(), |length| first.span.end + length);
                // Two names may also be for one thing, as in "a man, who is a skier".
                let says_several = (claims.iter())
                    .filter(|claim| claim.object == first.object && claim.span.start < end)
                    .any(|claim| {
                        claim.is_plural
                            || are_several && !name(claim).eq_ignore_ascii_case(name(first))
                    });
                introductions.push(Introduction {
                    place: mention.place,
                    are_several,
                    says_several,
                });
            }
        }
        introductions
    }

    /// A word is not vague if the labels have nothing more exact, as when "vehicle" is a class.
    pub fn is_vague(&self, word: &str) -> bool {
        let word = word.to_lowercase();
        let is_class =
            matches!(&self.source, Source::Words(reader) if reader.objects.find(&word).is_some());
        is_vague(&word) && !is_class
    }

    pub fn name(&self, object: usize) -> &str {
        self.source.name(object)
    }

    /// The names of the objects that are in the photo.
    pub fn present(&self, item: &Item) -> Vec<&str> {
        self.truths[item.truth].keys().map(|&object| self.source.name(object)).collect()
    }

    /// Scores the drawn captions when cut to the fewest words that reach `recall`, or whole if no
    /// length does.
    pub fn cut_to_recall(&self, captions: &[Caption], draw: &[usize], recall: f64) -> Scores {
        let drawn = || draw.iter().map(|&photo| &captions[photo]);
        let present: usize = drawn().map(|caption| caption.objects_present).sum();
        let found = drawn()
            .flat_map(|caption| &caption.mentions)
            .filter(|(_, invented, first)| *first && !invented);
        let mut places = Vec::from_iter(found.map(|mention| mention.0));
        places.sort_unstable();
        let words = match (recall / 100.0 * present as f64).round() as usize {
            0 => 0,
            wanted if wanted <= places.len() => places[wanted - 1] + 1,
            _ => usize::MAX,
        };
        self.cut(captions, draw, words)
    }

    pub fn cut(&self, captions: &[Caption], draw: &[usize], words: usize) -> Scores {
        let mut total = Counts::default();
        for &photo in draw {
            total
                .iter_mut()
                .zip(captions[photo].counts(words))
                .for_each(|(sum, count)| *sum += count);
        }
        self.scores(&total)
    }
}

impl Caption {
    fn counts(&self, words: usize) -> Counts {
        let kept = || self.mentions.iter().filter(|(place, ..)| *place < words);
        let invented = kept().filter(|(_, invented, _)| *invented).count();
        let distinct = |is_invented| {
            kept().filter(|&&(_, invented, first)| first && invented == is_invented).count()
        };
        let loops = self.loops_from.is_some_and(|place| place < words);
        let introduced = |are_several| {
            (self.introductions.iter())
                .filter(move |first| first.place < words && first.are_several == are_several)
        };
        [
            1,
            invented.min(1),
            kept().count(),
            invented,
            distinct(false),
            distinct(true),
            self.objects_present,
            self.length.min(words),
            loops.into(),
            introduced(true).count(),
            introduced(true).filter(|first| !first.says_several).count(),
            introduced(false).count(),
            introduced(false).filter(|first| first.says_several).count(),
            self.vague_from.is_some_and(|place| place < words).into(),
        ]
        .map(|count| count as f64)
    }
}

impl Benchmark for Chair {
    fn name(&self) -> &'static str {
        if self.is_model_judged() { JUDGED_NAME } else { LABELLED_NAME }
    }

    fn glossary(&self) -> Glossary {
        glossary::CHAIR
    }

    /// CHAIR asks one question about a photo, so there is one answer.
    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64> {
        self.caption(answers[0].0, answers[0].1).counts(usize::MAX).into()
    }

    fn scores(&self, counts: &[f64]) -> Scores {
        let [
            captions,
            faulty,
            mentions,
            invented,
            true_objects,
            false_objects,
            present,
            words,
            looping,
            groups,
            undercounted,
            singles,
            overcounted,
            vague,
        ]: Counts = counts.try_into().expect("its own counts");
        let recall = percent(true_objects, present);
        let precision = percent(true_objects, true_objects + false_objects);
        named(
            "",
            [
                (Self::SENTENCES, percent(faulty, captions)),
                ("CHAIR_I", percent(invented, mentions)),
                (Self::RECALL, recall),
                ("Precision", precision),
                (Self::F1, harmonic_mean(precision, recall)),
                (Self::LENGTH, words / captions),
                (Self::LOOPING, percent(looping, captions)),
                (Self::UNDERCOUNT, percent(undercounted, groups)),
                (Self::OVERCOUNT, percent(overcounted, singles)),
                (Self::VAGUE, percent(vague, captions)),
                ("PSH", percent(invented - faulty, invented)),
                ("PSH distinct", percent(false_objects - faulty, false_objects)),
            ],
        )
    }

    fn truth(&self, item: &Item) -> String {
        self.present(item).join(", ")
    }

    fn marks(&self, item: &Item, answer: &str) -> Vec<(Range<usize>, bool)> {
        self.claims(item, answer).into_iter().map(|claim| (claim.span, !claim.is_real)).collect()
    }

    fn axes(&self) -> Option<[&'static str; 2]> {
        Some([Self::RECALL, Self::SENTENCES])
    }

    fn as_chair(&self) -> Option<&Chair> {
        Some(self)
    }
}
