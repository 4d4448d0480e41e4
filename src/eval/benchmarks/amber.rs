//! AMBER: descriptions against lists of present and tempting objects, and yes-or-no questions.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::glossary::{self, Glossary};
use super::{
    Benchmark, Confusion, Label, Scores, confuse, harmonic_mean, named, percent, rates, words,
};
use crate::eval::Item;
use crate::labels::{Id, plural};
use crate::storage::files::{read_json, read_lines, read_records};

/// The kinds of yes-or-no question, each with how its `type` ends in the annotations. The middle
/// three together make the Attribute scores.
const KINDS: [(&str, &str); 5] = [
    ("Existence", "hallucination"),
    ("State", "state"),
    ("Number", "number"),
    ("Action", "action"),
    ("Relation", "relation"),
];

/// The published scorer counts nouns. Without its tagger, these count only after a determiner.
const SELDOM_NOUNS: &str = "watch leave sailing drawing";

/// These words never count: the published scorer's tagger takes them for other parts of speech, or
/// finds another lemma.
const NEVER_NOUNS: &str = "can hot net railing urinal leaves men sunglasses vases";

pub struct Amber {
    truths: Vec<Truth>,
    /// The words that also stand for each object.
    associated: HashMap<String, Vec<String>>,
    /// Maps the singular and the plural of each word of the vocabulary to that word.
    nouns: HashMap<String, String>,
    safe: Vec<String>,
    similar: HashSet<(&'static str, &'static str)>,
}

enum Truth {
    Description { present: Vec<String>, tempting: Vec<String> },
    Question { kind: usize, label: Label },
}

#[derive(Deserialize)]
struct Annotation {
    id: Id,
    #[serde(rename = "type")]
    kind: String,
    truth: Value,
    #[serde(default)]
    hallu: Vec<String>,
}

#[derive(Deserialize)]
struct Query {
    id: Id,
    image: PathBuf,
    query: String,
}

/// One description's nouns with whether each is invented, and the objects that they stand for.
#[derive(Default)]
struct Reading {
    nouns: Vec<(Range<usize>, bool)>,
    covered: BTreeSet<usize>,
    yielded_to: BTreeSet<usize>,
}

fn lower(words: &[String]) -> Vec<String> {
    words.iter().map(|word| word.to_lowercase()).collect()
}

impl Truth {
    fn new(Annotation { kind, truth, hallu, .. }: &Annotation) -> Result<Self> {
        let kind = kind.to_lowercase();
        if kind == "generative" {
            return Ok(Self::Description {
                present: lower(&Vec::deserialize(truth)?),
                tempting: lower(hallu),
            });
        }
        let index = KINDS.iter().position(|(_, piece)| kind.ends_with(piece));
        Ok(Self::Question {
            kind: index.with_context(|| format!("`{kind}` is not a type"))?,
            label: Label::deserialize(truth)?,
        })
    }
}

impl Amber {
    /// With no `queries`, it takes the generative and discriminative ones from `folder`.
    pub fn read(folder: &Path, queries: &[PathBuf], images: &Path) -> Result<(Self, Vec<Item>)> {
        let relation: HashMap<String, Vec<String>> = read_json(&folder.join("relation.json"))?;
        let associated = HashMap::<_, _>::from_iter(
            relation.iter().map(|(object, words)| (object.to_lowercase(), lower(words))),
        );
        let vocabulary = || associated.keys().chain(associated.values().flatten());
        // A word that is also another's plural is reduced to that, as WordNet's lemmas are.
        let forms = vocabulary()
            .map(|word| (word.clone(), word.clone()))
            .chain(vocabulary().map(|word| (plural(word), word.clone())));
        let pairs = include_str!("similar.txt")
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.split_once(' '));
        let mut amber = Self {
            truths: Vec::new(),
            nouns: forms.collect(),
            safe: read_lines(&folder.join("safe_words.txt"), |word| Ok(word.to_lowercase()))?,
            similar: pairs.flat_map(|(a, b)| [(a, b), (b, a)]).collect(),
            associated,
        };

        let annotations: Vec<Annotation> = read_records(&folder.join("annotations.json"))?;
        let annotations = HashMap::<_, _>::from_iter(
            annotations.iter().map(|annotation| (&annotation.id, annotation)),
        );
        let published = ["", "query"].into_iter().flat_map(|inner| {
            ["query_generative.json", "query_discriminative.json"]
                .map(|name| folder.join(inner).join(name))
        });
        let files = if queries.is_empty() {
            published.filter(|path| path.exists()).collect()
        } else {
            queries.to_vec()
        };
        ensure!(
            !files.is_empty(),
            "{} has no query_generative.json. Give --queries",
            folder.display()
        );
        let mut items = Vec::new();
        for path in files {
            for Query { id, image, mut query } in read_records(&path)? {
                let truth = annotations
                    .get(&id)
                    .map_or(Err(anyhow!("there is none")), |annotation| Truth::new(annotation));
                let truth = truth
                    .with_context(|| format!("cannot use the annotation of query {}", id.0))?;
                if let Truth::Question { .. } = truth {
                    query += " Please answer Yes or No.";
                }
                items.push(Item::new(id.0, images.join(image), &query, amber.truths.len()));
                amber.truths.push(truth);
            }
        }
        Ok((amber, items))
    }

    /// The index of the first object that has a word which `fits`. Associated words come first.
    fn owner(&self, objects: &[String], fits: impl Fn(&str) -> bool) -> Option<usize> {
        let by_association =
            |object| self.associated.get(object).into_iter().flatten().any(|word| fits(word));
        objects
            .iter()
            .position(by_association)
            .or_else(|| objects.iter().position(|object| fits(object)))
    }

    fn noun(&self, word: &str, previous: Option<&str>) -> Option<&str> {
        let is_in = |list: &str| list.split(' ').any(|listed| listed == word);
        let is_noun =
            !is_in(NEVER_NOUNS) && (!is_in(SELDOM_NOUNS) || words::follows_determiner(previous));
        // The published scorer passes over a capitalised word.
        self.nouns
            .get(if word == "TV" { "tv" } else { word })
            .filter(|_| is_noun)
            .map(String::as_str)
    }

    fn read_description(&self, text: &str, present: &[String], tempting: &[String]) -> Reading {
        let mut reading = Reading::default();
        let mut previous = None;
        for span in words::tokens(text) {
            let word = &text[span.clone()];
            let Some(noun) = self.noun(word, previous.replace(word)) else { continue };
            let is_same = |word: &str| word == noun;
            let is_like = |word: &str| word == noun || self.similar.contains(&(noun, word));
            let mut is_invented = false;
            if !self.safe.iter().any(|safe| safe == noun) {
                let mut covered = self.owner(present, is_same);
                if covered.is_none() {
                    reading.yielded_to.extend(
                        self.owner(tempting, is_same)
                            .into_iter()
                            .chain(self.owner(tempting, is_like)),
                    );
                    covered = self.owner(present, is_like);
                }
                is_invented = covered.is_none();
                reading.covered.extend(covered);
            }
            reading.nouns.push((span, is_invented));
        }
        reading
    }
}

/// Reads the answer's first word as yes or no. The published scorer takes exactly `Yes` or `No`,
/// and leaves it to its user to reduce an answer to that.
fn said(answer: &str) -> Option<bool> {
    let first = answer.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty())?;
    Label::try_from(first.to_owned()).ok().map(|label| label.0)
}

impl Benchmark for Amber {
    fn name(&self) -> &'static str {
        "AMBER"
    }

    fn glossary(&self) -> Glossary {
        glossary::AMBER
    }

    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64> {
        let mut described = [0.0; 9];
        let mut kinds = [Confusion::default(); KINDS.len()];
        for (item, answer) in answers {
            match &self.truths[item.truth] {
                Truth::Question { kind, label } => {
                    confuse(&mut kinds[*kind], label.0, said(answer), false)
                }
                Truth::Description { present, tempting } => {
                    let Reading { nouns, covered, yielded_to } =
                        self.read_description(answer, present, tempting);
                    let invented = nouns.iter().filter(|(_, is_invented)| *is_invented).count();
                    let counts = [
                        1,
                        invented.min(1),
                        nouns.len(),
                        invented,
                        present.len(),
                        covered.len(),
                        tempting.len(),
                        yielded_to.len(),
                        words::tokens(answer).len(),
                    ];
                    described.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count as f64);
                }
            }
        }
        [&described[..], kinds.as_flattened()].concat()
    }

    fn scores(&self, counts: &[f64]) -> Scores {
        let (
            &[texts, faulty, nouns, invented, present, covered, tempting, yielded_to, words],
            kinds,
        ) = counts.split_first_chunk().expect("its own counts");
        let kinds: &[Confusion] = kinds.as_chunks().0;
        let pooled = |kinds: &[Confusion]| {
            rates(std::array::from_fn(|index| kinds.iter().map(|kind| kind[index]).sum()))
        };
        let [accuracy, precision, recall, f1] = pooled(kinds);
        let chair = percent(invented, nouns);
        let cover = percent(covered, present);
        let mut scores = named(
            "",
            [
                // Unlike CHAIR alone, Balance cannot be improved by saying less.
                ("Balance", harmonic_mean(100.0 - chair, cover)),
                ("CHAIR", chair),
                ("Cover", cover),
                ("Hal", percent(faulty, texts)),
                ("Cog", percent(yielded_to, tempting)),
                ("Length", words / texts),
                ("Accuracy", accuracy),
                ("Precision", precision),
                ("Recall", recall),
                ("F1", f1),
                ("AMBER score", (100.0 - chair + f1) / 2.0),
            ],
        );
        let each = KINDS.iter().zip(kinds.chunks(1)).map(|((name, _), of_kind)| (*name, of_kind));
        for (name, of_kind) in each.chain([("Attribute", &kinds[1..4])]) {
            let [accuracy, _, _, f1] = pooled(of_kind);
            scores.extend(named(name, [("Accuracy", accuracy), ("F1", f1)]));
        }
        scores
    }

    fn truth(&self, item: &Item) -> String {
        match &self.truths[item.truth] {
            Truth::Description { present, .. } => present.join(", "),
            Truth::Question { label, .. } => label.text(),
        }
    }

    fn marks(&self, item: &Item, answer: &str) -> Vec<(Range<usize>, bool)> {
        match &self.truths[item.truth] {
            Truth::Description { present, tempting } => {
                self.read_description(answer, present, tempting).nouns
            }
            Truth::Question { .. } => Vec::new(),
        }
    }

    fn axes(&self) -> Option<[&'static str; 2]> {
        Some(["Cover", "Hal"])
    }
}
