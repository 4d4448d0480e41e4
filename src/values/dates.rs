//! Dates as they are printed, in the years 1900 to 2099.

use std::fmt;

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// A year of two digits is in the 1900s from here on, as in POSIX.
const FIRST_SHORT_YEAR: u32 = 69;

const ANY_YEAR: [&str; 2] = ["(19|20)[0-9]{2}", "[0-9]{2}"];
const LEAP_YEAR: [&str; 2] =
    ["((19|20)(0[48]|[2468][048]|[13579][26])|2000)", "([02468][048]|[13579][26])"];

pub struct Date {
    year: u32,
    month: u32,
    day: u32,
    pub could_be_swapped: bool,
}

/// Matches only days that exist.
pub fn pattern() -> String {
    let calendar: [(&str, &[usize], _); 4] = [
        ("[1-9]|1[0-9]|2[0-8]", &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], ANY_YEAR),
        ("29|30", &[1, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], ANY_YEAR),
        ("31", &[1, 3, 5, 7, 8, 10, 12], ANY_YEAR),
        ("29", &[2], LEAP_YEAR),
    ];
    let layouts = calendar.into_iter().flat_map(|(days, months, [long_year, short_year])| {
        let any = |spell: &dyn Fn(usize) -> String| {
            format!("({})", Vec::from_iter(months.iter().map(|&month| spell(month))).join("|"))
        };
        let day = format!("({})", days.replacen("[1-9]", "0?[1-9]", 1));
        let padded_day = day.replace("0?", "0");
        let month = any(&|month| if month < 10 { format!("0?{month}") } else { month.to_string() });
        let padded_month = month.replace("0?", "0");
        let name = any(&|month| names(MONTHS[month - 1]));
        let year = format!("({long_year}|{short_year})");
        let nth = format!("{day}(st|nd|rd|th)?");
        [
            format!("({day}[-/. ]{month}|{month}[-/. ]{day})[-/. ]{year}"),
            format!(
                "{long_year}([-/.]{month}[-/.]{day}|{padded_month}{padded_day}|年{month}月{day}日)"
            ),
            format!(r"{nth}[-/. ]?{name}\.?,?[-/. ]?{year}"),
            format!(r"{name}\.?[-/ ]{nth},?[-/ ]{year}"),
        ]
    });
    Vec::from_iter(layouts).join("|")
}

fn names(month: &str) -> String {
    let name = format!("{}({})?", &month[..3], month[3..].replace("tember", "t|tember"));
    [name.to_uppercase(), name.to_lowercase(), name].join("|").replace("()?", "")
}

/// `printed` matches the pattern. The day comes before the month, unless it cannot.
pub fn read(printed: &str) -> Date {
    let runs = printed.split(|c: char| !c.is_ascii_digit()).filter(|run| !run.is_empty());
    let runs = match Vec::from_iter(runs)[..] {
        [compact] => vec![&compact[..4], &compact[4..6], &compact[6..]],
        ref runs => runs.into(),
    };
    let numbers = Vec::from_iter(runs.iter().map(|run| run.parse().expect("they are digits")));
    let named = || {
        let is_named = |month: &&str| printed.to_lowercase().contains(&month[..3].to_lowercase());
        1 + MONTHS.iter().position(is_named).expect("a month has a number or a name") as u32
    };
    let (year, month, day, could_be_swapped) = match numbers[..] {
        [year, month, day] if runs[0].len() == 4 => (year, month, day, false),
        [month, day @ 13..=31, year] => (year, month, day, false),
        [day, month, year] => (year, month, day, day <= 12 && day != month),
        _ => (numbers[1], named(), numbers[0], false),
    };
    let century = match year {
        ..FIRST_SHORT_YEAR => 2000,
        FIRST_SHORT_YEAR..100 => 1900,
        _ => 0,
    };
    Date { year: century + year, month, day, could_be_swapped }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:02}-{:02}", self.year, self.month, self.day)
    }
}
