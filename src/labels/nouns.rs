//! What an English noun says of how many there are, and of what kind.

/// Words that stand for an object and do not say which.
const VAGUE: [&str; 7] =
    ["individual", "vehicle", "animal", "creature", "device", "appliance", "utensil"];

/// Names that are the same for one and for several.
const NUMBERLESS: [&str; 5] = ["sheep", "broccoli", "fish", "deer", "cattle"];

pub fn plural(name: &str) -> String {
    let irregular = [
        ("man", "men"),
        ("child", "children"),
        ("knife", "knives"),
        ("lf", "lves"),
        ("mouse", "mice"),
        ("goose", "geese"),
        ("tomato", "tomatoes"),
        ("potato", "potatoes"),
        ("scarf", "scarves"),
        ("y", "ies"),
    ];
    let is_regular = ["ay", "ey", "oy", "uy", "human", "doberman", "ottoman"]
        .iter()
        .any(|end| name.ends_with(end));
    match irregular.iter().find_map(|(one, many)| Some([name.strip_suffix(one)?, many].concat())) {
        Some(plural) if !is_regular => plural,
        _ if ["s", "x", "ch", "sh"].iter().any(|end| name.ends_with(end)) => format!("{name}es"),
        _ => format!("{name}s"),
    }
}

/// `name` is in lower case, as for the next two.
pub fn is_plural(name: &str) -> bool {
    let ends_with = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
    ends_with(&["s", "men", "people", "children", "mice", "geese"]) && !ends_with(&["ss", "us"])
}

/// Whether a class of this name is spoken of differently when there are several. "Scissors" is not.
pub fn shows_number(name: &str) -> bool {
    !is_plural(name) && !NUMBERLESS.contains(&name)
}

pub fn is_vague(word: &str) -> bool {
    VAGUE.contains(&word.strip_suffix('s').unwrap_or(word))
}
