//! Rows for a person to read.

use std::io::Write;

use anstyle::{AnsiColor, Style};

use super::Row;
use super::columns::FieldCell;
use crate::values::spelling;
use crate::verify::{Status, summary};

const FILE: Style = Style::new().bold();
const DOUBTED: Style = AnsiColor::Red.on_default().underline();
const NOTE: Style = Style::new().dimmed();

/// The colours are left out unless the output is a terminal.
pub fn print(row: &Row) -> std::io::Result<()> {
    let Row { file, verification, error, .. } = row;
    let mut out = anstream::stdout().lock();
    let page = row.page.map(|page| format!(", page {page}")).unwrap_or_default();
    writeln!(out, "{FILE}{}{page}{FILE:#}", printable(file))?;
    match (error, &row.values) {
        (Some(error), _) => return writeln!(out, "No caption: {error}\n"),
        (None, Some(_)) => print_fields(&mut out, row)?,
        (None, None) => print_caption(&mut out, row)?,
    }
    let those = |supported| {
        summary(verification.verdicts().filter(|(_, verdict)| verdict.supported == Some(supported)))
    };
    let is_unchecked = verification.status == Some(Status::Unchecked);
    let notes = [
        ("Doubted", those(false)),
        ("Supported", if row.values.is_some() { String::new() } else { those(true) }),
        ("Removed", verification.removed.join(", ")),
        ("Status", if is_unchecked { "unchecked".into() } else { String::new() }),
    ];
    for (title, names) in notes.iter().filter(|(_, names)| !names.is_empty()) {
        writeln!(out, "{NOTE}{title}: {}{NOTE:#}", printable(names))?;
    }
    writeln!(out)
}

fn print_caption(
    out: &mut impl Write,
    Row { caption, verification, .. }: &Row,
) -> std::io::Result<()> {
    let doubted = verification.words().filter(|checked| checked.verdict.is_doubted());
    let mut spans = Vec::from_iter(doubted.map(|checked| checked.place.bytes_in(caption)));
    spans.sort_by_key(|span| span.start);
    let mut at = caption.len() - caption.trim_start().len();
    for span in spans {
        // A colour's words include its object's.
        let (start, end) = (span.start.max(at), span.end.max(at));
        let [before, words] = [at..start, start..end].map(|bytes| printable(&caption[bytes]));
        write!(out, "{before}{DOUBTED}{words}{DOUBTED:#}")?;
        at = end;
    }
    writeln!(out, "{}", printable(caption[at..].trim_end()))
}

fn print_fields(out: &mut impl Write, row: &Row) -> std::io::Result<()> {
    for FieldCell { name, value, confidence, is_doubted } in row.fields() {
        let style = if is_doubted { DOUBTED } else { Style::new() };
        write!(out, "{}: {style}{}{style:#}", printable(&name), printable(&spelling(&value)))?;
        confidence.map(|confidence| write!(out, " {NOTE}({confidence:.2}){NOTE:#}")).transpose()?;
        writeln!(out)?;
    }
    Ok(())
}

/// Blanks control characters, with which a file's name or a caption could command the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
