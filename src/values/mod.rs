//! The values of a JSON answer: where they stand, and the ways in which people print them.

mod dates;
mod numbers;
mod scanner;
mod times;

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

pub use scanner::{Quoting, Scalar, Scanner, Step, pointer};

/// A text may differ in this share of its letters, and still be the right one.
const SLIPS: f64 = 0.1;

/// A kind of value that a schema wants in one form, and that is printed in many.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Date,
    Time,
    DateTime,
    Number,
    Integer,
}

static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    let (date, time) = (dates::pattern(), times::PATTERN);
    let date_time = format!("({date})((,? +| at | - )({time}))?");
    [&date, time, &date_time, &numbers::pattern()]
        .map(|pattern| Regex::new(&format!("^({pattern})$")).expect("it is tested"))
});

static TELLING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\d+(\.\d+)*|[\w&&[^\d_]]+").expect("it is fixed"));

impl Kind {
    /// Matches only what [`Kind::restate`] can bring into the schema's form.
    pub fn pattern(self) -> &'static Regex {
        &PATTERNS[match self {
            Self::Date => 0,
            Self::Time => 1,
            Self::DateTime => 2,
            Self::Number | Self::Integer => 3,
        }]
    }

    /// The JSON of a printed value. `None` if the text is no such value.
    pub fn restate(self, printed: &str) -> Option<String> {
        if !self.pattern().is_match(printed) {
            return None;
        }
        Some(match self {
            Self::Date => json!(dates::read(printed).to_string()).to_string(),
            Self::Time => json!(times::restate(printed)).to_string(),
            Self::DateTime => {
                let (date, time) = split_date_time(printed);
                json!(format!("{}T{}", dates::read(date), times::restate(time))).to_string()
            }
            Self::Number => numbers::restate(printed),
            Self::Integer => numbers::restate(printed).split('.').take(1).collect(),
        })
    }
}

/// The time is midnight if there is none.
fn split_date_time(printed: &str) -> (&str, &str) {
    let is = |kind: Kind, text| kind.pattern().is_match(text);
    let cuts = || printed.match_indices([' ', ',']).map(|(at, _)| printed.split_at(at));
    let parts =
        cuts().map(|(date, rest)| (date, rest.trim_start_matches([' ', ',', '-', 'a', 't'])));
    let mut parts = parts.filter(|&(date, time)| is(Kind::Date, date) && is(Kind::Time, time));
    parts.next().unwrap_or((printed, "0:00"))
}

/// Whether the text is a date, perhaps with a time, whose day and month could be either way round.
pub fn is_ambiguous_date(printed: &str) -> bool {
    Kind::DateTime.pattern().is_match(printed)
        && dates::read(split_date_time(printed).0).could_be_swapped
}

/// The same for a date in the schema's form, however it was printed.
pub fn may_be_swapped(restated: &str) -> bool {
    let parts = restated.get(..10).map(|date| Vec::from_iter(date.rsplit('-')).join("/"));
    parts.is_some_and(|day_first| is_ambiguous_date(&day_first))
}

/// A string's own text, or the JSON of any other value.
pub fn spelling(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// What a text means, whatever its spelling.
#[derive(PartialEq)]
enum Meaning {
    /// A date, a time or both, as RFC 3339 writes them.
    Moment(String),
    /// With the letters of any currency.
    Number(f64, String),
    /// Letters and digits in lower case, and any point between digits.
    Text(String),
}

impl Meaning {
    fn of(text: &str) -> Self {
        let text = text.trim().trim_end_matches('.');
        let printed = text.strip_suffix('Z').map_or(text.into(), |text| text.replacen('T', " ", 1));
        let mut kinds = [Kind::Date, Kind::DateTime, Kind::Time].into_iter();
        if let Some(moment) = kinds.find_map(|kind| kind.restate(&printed)) {
            return Self::Moment(moment.replace('"', ""));
        }
        match Kind::Number.restate(text).and_then(|number| number.parse().ok()) {
            Some(number) => Self::Number(number, text.replace(|c: char| !c.is_alphabetic(), "")),
            None => Self::Text(
                TELLING.find_iter(&text.to_lowercase()).map(|part| part.as_str()).collect(),
            ),
        }
    }
}

/// Whether two texts give one value. A date is the same as that date with a time.
pub fn are_same(one: &str, other: &str) -> bool {
    match (Meaning::of(one), Meaning::of(other)) {
        (Meaning::Moment(one), Meaning::Moment(other)) => {
            one.starts_with(&other) || other.starts_with(&one)
        }
        (Meaning::Number(one, unit), Meaning::Number(other, other_unit)) => {
            one == other && (unit == other_unit || unit.is_empty() || other_unit.is_empty())
        }
        (one, other) => one == other,
    }
}

/// As [`are_same`], but words may have a few slips. Digits may have none.
pub fn are_alike(one: &str, other: &str) -> bool {
    let (Meaning::Text(one), Meaning::Text(other)) = (Meaning::of(one), Meaning::of(other)) else {
        return are_same(one, other);
    };
    let digits = |text: &str| text.replace(char::is_alphabetic, "");
    digits(&one) == digits(&other) && strsim::normalized_levenshtein(&one, &other) >= 1.0 - SLIPS
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::string::string_regex;

    use super::*;

    #[test]
    fn printed_values_come_into_the_schemas_form() {
        use Kind::*;
        for (kind, printed, expected) in [
            (Date, "25/12/2018", r#""2018-12-25""#),
            (Date, "12/25/2018", r#""2018-12-25""#),
            (Date, "3.4.18", r#""2018-04-03""#),
            (Date, "1-2-98", r#""1998-02-01""#),
            (Date, "2018/3/4", r#""2018-03-04""#),
            (Date, "20180304", r#""2018-03-04""#),
            (Date, "2018年3月4日", r#""2018-03-04""#),
            (Date, "05 MAR 2018", r#""2018-03-05""#),
            (Date, "29-Feb-24", r#""2024-02-29""#),
            (Date, "September 3rd, 2021", r#""2021-09-03""#),
            (Time, "8:13:39 PM", r#""20:13:39Z""#),
            (Time, "12:05 a.m.", r#""00:05:00Z""#),
            (Time, "12pm", r#""12:00:00Z""#),
            (Time, "17:45", r#""17:45:00Z""#),
            (DateTime, "25 Dec 2018, 8:13 PM", r#""2018-12-25T20:13:00Z""#),
            (DateTime, "May 1, 2020 at 9am", r#""2020-05-01T09:00:00Z""#),
            (DateTime, "25/12/18", r#""2018-12-25T00:00:00Z""#),
            (Number, "RM 9.00", "9.00"),
            (Number, "$1,234.50", "1234.50"),
            (Number, "1.234,50 €", "1234.50"),
            (Number, "2.361.62 EUR", "2361.62"),
            (Number, "12,5", "12.5"),
            (Number, "1,234", "1234"),
            (Number, "0,125", "0.125"),
            (Number, "1.234", "1.234"),
            (Number, "1.234.567", "1234567"),
            (Number, "Rs. 1,23,456.70", "123456.70"),
            (Number, "CHF 1'200.–", "unread"),
            (Number, "1 200 000", "1200000"),
            (Number, "-£.99", "-0.99"),
            (Number, "007", "7"),
            (Integer, "12,000", "12000"),
            (Number, "1,234 567", "1234567"),
            (Integer, "INV-123", "unread"),
            (Integer, "3.00", "3"),
            (Date, "29/02/2019", "unread"),
            (Date, "31/04/2019", "unread"),
            (Time, "24:00", "unread"),
        ] {
            assert_eq!(kind.restate(printed).as_deref().unwrap_or("unread"), expected, "{printed}");
        }
    }

    #[test]
    fn only_a_day_that_could_be_the_month_is_ambiguous() {
        let dates =
            ["03/04/2018", "3.4.18 9:00", "13/04/2018", "04/04/2018", "2018-03-04", "3 Apr 18"];
        assert_eq!(dates.map(is_ambiguous_date), [true, true, false, false, false, false]);
    }

    #[test]
    fn values_compare_by_meaning() {
        for (one, other, same, alike) in [
            ("2018-12-25", "25/12/2018 8:13 PM.", true, true),
            ("20:13:00Z", "8:13 PM", true, true),
            ("2018-12-25T20:13:00Z", "25/12/18 20:14", false, false),
            ("9", "RM 9.00", true, true),
            ("ABC 123", "XYZ 123", false, false),
            ("1.5 kg", "15 kg", false, false),
            ("9.00", "900", false, false),
            ("Mr. D.I.Y.", "MR DIY", true, true),
            ("Gardenia Bakeries", "Gardenia Bakerles", false, true),
            ("Invoice ABC 1234567", "Invoice ABC 1234568", false, false),
        ] {
            assert_eq!([are_same(one, other), are_alike(one, other)], [same, alike], "{one}");
        }
    }

    fn printed(kind: Kind) -> impl Strategy<Value = String> {
        string_regex(kind.pattern().as_str().trim_matches(['^', '$'])).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn whatever_may_be_written_can_be_restated(moment in printed(Kind::DateTime), number in printed(Kind::Number)) {
            let json = Kind::DateTime.restate(&moment).unwrap();
            let parts = Vec::from_iter(json.split(['"', '-', 'T', ':', 'Z']).filter_map(|part| part.parse::<usize>().ok()));
            let [year, month, day, hour, minute, second] = parts[..] else { panic!("{json}") };
            let february = if year % 4 == 0 && year != 1900 { 29 } else { 28 };
            let days = [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
            prop_assert!((1..=days).contains(&day) && hour < 24 && minute < 60 && second < 60, "{json}");
            prop_assert_eq!(json.len(), 22);

            let number = |kind: Kind| kind.restate(&number).unwrap().parse::<Value>().unwrap();
            prop_assert_eq!(number(Kind::Number).as_f64().map(f64::trunc), number(Kind::Integer).as_f64());
        }
    }
}
