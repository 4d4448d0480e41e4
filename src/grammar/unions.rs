//! A `oneOf` cannot be enforced if a value could fit two branches. A *tag* is a property whose
//! value tells the branches apart, so once each branch requires it, the union can be an `anyOf`.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::schema::{Keywords, reference, resolved};

/// Makes each branch of a `oneOf` require its tag. Returns the pointers of the branches that are
/// references, each with the tag, for the caller to do the same there.
pub fn restate_tagged(keywords: &mut Keywords, schema: &Value) -> Vec<(String, String)> {
    let Some(tag) = tag(keywords, schema) else { return Vec::new() };
    let before = keywords["oneOf"].clone();
    let mut elsewhere = Vec::new();
    for branch in keywords["oneOf"].as_array_mut().into_iter().flatten() {
        require(branch, &tag, &mut elsewhere);
    }
    // If nothing changed, llguidance can tell the branches apart itself, and keeping `oneOf` keeps
    // references into them valid.
    if keywords["oneOf"] != before || !elsewhere.is_empty() {
        let branches = keywords.shift_remove("oneOf");
        keywords.insert("anyOf".into(), branches.into());
    }
    elsewhere
}

/// Makes a branch require the tag. A tag with a default is optional, but a reader needs it to
/// choose the branch. A branch may be a union itself. Its references are added to `elsewhere`.
pub fn require(branch: &mut Value, tag: &str, elsewhere: &mut Vec<(String, String)>) {
    elsewhere.extend(reference(branch).map(|pointer| (pointer, tag.into())));
    for keyword in ["oneOf", "anyOf"] {
        let inner = branch.get_mut(keyword).and_then(Value::as_array_mut);
        inner.into_iter().flatten().for_each(|part| require(part, tag, elsewhere));
    }
    if branch["properties"].get(tag).is_none() {
        return;
    }
    match &mut branch["required"] {
        Value::Array(names) if names.contains(&json!(tag)) => {}
        Value::Array(names) => names.push(tag.into()),
        absent => *absent = json!([tag]),
    }
}

fn tag(keywords: &Keywords, schema: &Value) -> Option<String> {
    /// A longer name is no real tag, and each branch would hold a copy of it.
    const LONGEST: usize = 256;
    let branches = keywords.get("oneOf").filter(|_| !keywords.contains_key("anyOf"))?.as_array()?;
    let branches = Vec::from_iter(branches.iter().map(|branch| resolved(branch, schema)));
    let stated = keywords
        .get("discriminator")
        .and_then(|discriminator| discriminator["propertyName"].as_str());
    let found = || {
        let mut names = branches.first()?["properties"].as_object()?.keys();
        names.find(|name| tells_apart(name, &branches)).map(String::as_str)
    };
    stated.or_else(found).filter(|name| name.len() <= LONGEST).map(String::from)
}

fn tells_apart(name: &str, branches: &[&Value]) -> bool {
    let mut seen = HashSet::new();
    branches.iter().all(|branch| {
        let property = &branch["properties"][name];
        let values = match (property.get("const"), &property["enum"]) {
            (Some(value), _) => std::slice::from_ref(value),
            (None, Value::Array(values)) => values,
            _ => return false,
        };
        branch["type"] == "object" && values.iter().all(|value| seen.insert(value))
    })
}
