//! The figures that a benchmark gives, as JSON and as tables.

use std::fmt;

use serde::Serialize;

use super::Work;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub work: Work,
    pub prompt_tokens: usize,
    pub rows: Vec<Row>,
}

/// The first three figures are of plain requests. The ratios are of total speeds.
#[derive(Serialize)]
pub struct Row {
    pub clients: usize,
    pub first_token_ms: Spread,
    pub stream_tokens_per_second: Spread,
    pub total_tokens_per_second: Spread,
    pub steered_to_unsteered: Spread,
    pub logprobs_to_plain: Spread,
    pub schema_to_plain: Spread,
}

#[derive(Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let median = values[values.len() / 2].midpoint(values[(values.len() - 1) / 2]);
        Self { median, min: values[0], max: values[values.len() - 1] }
    }

    fn show(&self, digits: usize) -> String {
        let Self { median, min, max } = self;
        format!("{median:.digits$} ({min:.digits$}-{max:.digits$})")
    }
}

/// A column's heading, and the function that gives a row's cell in it.
type Column = (&'static str, fn(&Row) -> String);

const SPEEDS: [Column; 4] = [
    ("first token, ms", |row| row.first_token_ms.show(0)),
    ("one stream, tokens/s", |row| row.stream_tokens_per_second.show(1)),
    ("total, tokens/s", |row| row.total_tokens_per_second.show(1)),
    ("steered / unsteered", |row| row.steered_to_unsteered.show(3)),
];

const EXTRAS: [Column; 2] = [
    ("with logprobs / plain", |row| row.logprobs_to_plain.show(3)),
    ("with a schema / plain", |row| row.schema_to_plain.show(3)),
];

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Work { model, kernels, dtype, tokens, repeats, random_weights, .. } = &self.work;
        let weights = if *random_weights { " with random weights" } else { "" };
        writeln!(f, "{model}{weights}, {dtype}, on the {kernels} kernels")?;
        writeln!(
            f,
            "{} tokens in, {tokens} out. The median of {repeats} runs, and their range.",
            self.prompt_tokens
        )?;
        for columns in [&SPEEDS[..], &EXTRAS] {
            writeln!(f)?;
            write_line(f, "clients", columns.iter().map(|(heading, _)| heading.to_string()))?;
            for row in &self.rows {
                write_line(f, row.clients, columns.iter().map(|(_, cell)| cell(row)))?;
            }
        }
        Ok(())
    }
}

fn write_line(
    f: &mut fmt::Formatter,
    clients: impl fmt::Display,
    cells: impl Iterator<Item = String>,
) -> fmt::Result {
    let padded: String = cells.map(|cell| format!("{cell:<23} ")).collect();
    writeln!(f, "{clients:>7}  {}", padded.trim_end())
}
