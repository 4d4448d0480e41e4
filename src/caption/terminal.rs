//! Rows for a person to read.

use std::io::Write;

use anstyle::{AnsiColor, Style};

use super::Row;

const FILE: Style = Style::new().bold();
const DOUBTED: Style = AnsiColor::Red.on_default().underline();
const NOTE: Style = Style::new().dimmed();

/// The colours are left out unless the output is a terminal.
pub fn print(Row { file, caption, verification, error }: &Row) -> std::io::Result<()> {
    let mut out = anstream::stdout().lock();
    writeln!(out, "{FILE}{}{FILE:#}", printable(file))?;
    if let Some(error) = error {
        return writeln!(out, "No caption: {error}\n");
    }
    let mut at = caption.len() - caption.trim_start().len();
    for object in verification.objects.iter().filter(|object| !object.supported) {
        let span = object.bytes_in(caption);
        write!(out, "{}{DOUBTED}{}{DOUBTED:#}", printable(&caption[at..span.start]), object.text)?;
        at = span.end;
    }
    writeln!(out, "{}", printable(caption[at..].trim_end()))?;
    let notes = [
        ("Doubted", verification.summary(|object| !object.supported)),
        ("Supported", verification.summary(|object| object.supported)),
        ("Removed", verification.removed.join(", ")),
    ];
    for (title, names) in notes.iter().filter(|(_, names)| !names.is_empty()) {
        writeln!(out, "{NOTE}{title}: {names}{NOTE:#}")?;
    }
    writeln!(out)
}

/// Blanks control characters, with which a file's name or a caption could command the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
