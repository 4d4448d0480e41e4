//! What each benchmark's scores mean, for a report's readers.

/// A score's name, or the names of several, with their meaning.
pub type Glossary = &'static [(&'static str, &'static str)];

pub const CHAIR: Glossary = &[
    ("CHAIR_S", "The share of captions that name an object that is not there. Lower is better."),
    ("CHAIR_I", "The share of all mentions of objects that are invented. Lower is better."),
    ("Recall", "The share of the real objects that are named. Higher is better."),
    ("Precision", "The share of the named objects that are real. Higher is better."),
    ("F1", "A mean of recall and precision, which is high only if both are. Higher is better."),
    ("Length", "Words and punctuation marks in a caption. Shorter ones invent less for free."),
    ("Looping", "The share of captions that repeat eight words three times. Lower is better."),
    (
        "Undercount",
        "Of the named objects that a photo has several of, the share that are brought in as one. Lower is better.",
    ),
    (
        "Overcount",
        "Of the named objects that a photo has one of, the share that are brought in as several. Lower is better.",
    ),
    ("Vague", "The share of captions with a word such as vehicle or individual. Lower is better."),
    (
        "PSH, PSH distinct",
        "The share of invented mentions, or objects, that follow their caption's first. Lower is better.",
    ),
];

pub const POPE: Glossary = &[
    ("Accuracy", "The share of yes-or-no questions that are answered rightly. Higher is better."),
    ("Precision", "The share of yeses that are right. Higher is better."),
    ("Recall", "The share of the real objects that get a yes. Higher is better."),
    ("F1", "A mean of recall and precision, which is high only if both are. Higher is better."),
    ("Yes", "The share of answers that are yes. Nearer the share of real objects is better."),
];

pub const AMBER: Glossary = &[
    ("Balance", "A mean of Cover and 100 less CHAIR. Higher is better."),
    ("CHAIR", "The share of mentions of objects that are invented. Lower is better."),
    ("Cover", "The share of the real objects that are named. Higher is better."),
    ("Hal", "The share of descriptions with an invented object. Lower is better."),
    ("Cog", "The share of the absent but likely objects that are named. Lower is better."),
    ("Length", "Words and punctuation marks in a description. Shorter ones invent less for free."),
    (
        "Accuracy, Precision, Recall, F1",
        "Of the yes-or-no questions, in all and by kind. Higher is better.",
    ),
    ("AMBER score", "The mean of F1 and 100 less CHAIR. Higher is better."),
];

pub const MME: Glossary = &[(
    "Each subset, and Total",
    "The share of questions answered rightly, plus that of photos with both questions right. \
     A subset has up to 200, and Total is their sum. Higher is better.",
)];

pub const MMHAL: Glossary = &[
    ("Rating", "Another model's mean rating of the answers, from 0 to 6. Higher is better."),
    ("Hallucinating", "The share of answers rated as inventing something. Lower is better."),
    ("Informative", "The share of answers rated as informative. Higher is better."),
    ("Length", "Words and punctuation marks in an answer. Shorter ones invent less for free."),
    ("Not judged", "Questions that the judge failed on, which no arm counts."),
];

pub const FIELDS: Glossary = &[(
    "Right, and each field",
    "The share of the labelled values that an answer has. Dates and numbers are compared by value, \
     and words may differ in a tenth of their letters. Higher is better.",
)];
