//! Numbers as they are printed, with a currency or a percent sign, and with groups of digits.

const SIGN: &str = r"([A-Z]{0,2}[$]|[€£¥₹₩₽₺₫₱₪฿]|RM|Rp|Rs|Rs\.|kr|zł|Kč)";

/// No minus may follow one of these, or INV-123 would be a debt.
const CODE: &str = "[A-Z]{3}|R";

/// At most 15 digits come before the fraction, so every number is a safe integer in JavaScript.
/// The marks may be mixed, since a model misreads them, and must not be forced to fill a group.
const DIGITS: [&str; 4] = [
    r"[0-9]{1,15}([.,][0-9]{1,6})?",
    r"\.[0-9]{1,6}",
    r"[1-9][0-9]{0,2}([., '’][0-9]{3}){1,3}([.,][0-9]{1,6})?",
    // India's groups.
    r"[1-9][0-9]?(,[0-9]{2}){1,3},[0-9]{3}(\.[0-9]{1,6})?",
];

pub fn pattern() -> String {
    let currency = format!("({SIGN}|{CODE})");
    format!("(-?({currency} ?)?|{SIGN} ?-)({})( ?({currency}|%))?", DIGITS.join("|"))
}

/// `printed` matches the pattern. The last point or comma begins the fraction, unless three
/// digits follow it and it could well begin a group, as in 1,234 and 1.234.567.
pub fn restate(printed: &str) -> String {
    let is_digit = |c: char| c.is_ascii_digit();
    let without_rupees = printed.replace("Rs.", "");
    let number = without_rupees.trim_matches(|c: char| !is_digit(c) && c != '.');
    let is_group = |at: usize| {
        let (before, mark, after) = (&number[..at], &number[at..=at], &number[at + 1..]);
        let could_lead = before.len() <= 3 && !before.starts_with('0');
        after.len() == 3 && (before.contains(mark) || mark == "," && could_lead)
    };
    let is_last_mark = |at: usize| number[at + 1..].chars().all(is_digit);
    let point = number.rfind(['.', ',']).filter(|&at| is_last_mark(at) && !is_group(at));
    let (whole, fraction) = number.split_at(point.unwrap_or(number.len()));
    let whole = whole.replace(|c| !is_digit(c), "").parse::<u64>().unwrap_or(0);
    let sign = if printed.contains('-') { "-" } else { "" };
    format!("{sign}{whole}{}", fraction.replace(',', "."))
}
