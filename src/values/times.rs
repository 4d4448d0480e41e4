//! Times of day as they are printed.

pub const PATTERN: &str = concat!(
    r"([01]?[0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9])?( ?[AaPp]\.?[Mm]\.?)?",
    r"|(0?[1-9]|1[0-2]) ?[AaPp]\.?[Mm]\.?",
);

/// `printed` matches the pattern. RFC 3339 has no time without a zone, so it gets that of UTC.
pub fn restate(printed: &str) -> String {
    let mut numbers = printed.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u32>);
    let [hour, minute, second] = [(); 3].map(|()| numbers.next().unwrap_or(0));
    let hour = match hour {
        12 if printed.contains(['A', 'a']) => 0,
        ..12 if printed.contains(['P', 'p']) => hour + 12,
        _ => hour,
    };
    format!("{hour:02}:{minute:02}:{second:02}Z")
}
