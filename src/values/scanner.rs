//! Follows a JSON text letter by letter. The text may be cut short, but has no other fault.

use std::ops::Range;

use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Key(String),
    Index(usize),
}

impl Step {
    pub fn key(&self) -> Option<&str> {
        if let Self::Key(key) = self { Some(key) } else { None }
    }
}

/// A string, a number, a boolean or null.
pub struct Scalar<'a> {
    pub path: &'a [Step],
    /// In bytes, with any quotes.
    pub span: Range<usize>,
    pub value: Value,
}

#[derive(Default)]
pub struct Scanner {
    path: Vec<Step>,
    expects_key: bool,
    quoting: Quoting,
    /// The scalar or the key that has begun.
    unfinished: String,
    bytes_read: usize,
}

/// Whether a JSON text, read so far, ends within a string.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Quoting {
    #[default]
    Outside,
    Inside,
    AfterBackslash,
}

impl Quoting {
    pub fn after(self, byte: u8) -> Self {
        match (self, byte) {
            // A line end cannot be in a JSON string, so it cancels a stray quote in XML's text.
            (Self::Inside, b'"') | (_, b'\n') => Self::Outside,
            (Self::Inside, b'\\') => Self::AfterBackslash,
            (Self::Outside, b'"') | (Self::AfterBackslash, _) => Self::Inside,
            _ => self,
        }
    }
}

impl Scanner {
    pub fn scan(text: &str, mut found: impl FnMut(Scalar)) {
        let mut scanner = Self::default();
        text.chars().for_each(|letter| scanner.push(letter, &mut found));
        // Within anything else, a number at the very end may have been cut short.
        if scanner.path.is_empty() {
            scanner.complete(found);
        }
    }

    /// Calls `found` if the letter ends a scalar.
    pub fn push(&mut self, letter: char, found: impl FnMut(Scalar)) {
        let was_in_string = self.quoting != Quoting::Outside;
        self.quoting = self.quoting.after(letter.try_into().unwrap_or(u8::MAX));
        if was_in_string || !(letter.is_whitespace() || "{}[]:,".contains(letter)) {
            self.unfinished.push(letter);
            self.bytes_read += letter.len_utf8();
            if was_in_string && self.quoting == Quoting::Outside {
                self.complete(found);
            }
            return;
        }
        self.complete(found);
        self.bytes_read += letter.len_utf8();
        match (letter, self.path.last_mut()) {
            ('{', _) => self.path.push(Step::Key(String::new())),
            ('[', _) => self.path.push(Step::Index(0)),
            ('}' | ']', _) => _ = self.path.pop(),
            (',', Some(Step::Index(index))) => *index += 1,
            _ => {}
        }
        if !letter.is_whitespace() {
            self.expects_key = "{,".contains(letter) && matches!(self.path[..], [.., Step::Key(_)]);
        }
    }

    /// The path of the string that has begun, unless that is a key.
    pub fn open_string(&self) -> Option<&[Step]> {
        (self.quoting != Quoting::Outside && !self.expects_key).then_some(&self.path)
    }

    fn complete(&mut self, mut found: impl FnMut(Scalar)) {
        let text = std::mem::take(&mut self.unfinished);
        match (text.parse(), self.path.last_mut()) {
            (Ok(Value::String(name)), Some(Step::Key(key))) if self.expects_key => *key = name,
            (Ok(value), _) => {
                let span = self.bytes_read - text.len()..self.bytes_read;
                found(Scalar { path: &self.path, span, value });
            }
            (Err(_), _) => {}
        }
    }
}

/// As RFC 6901 writes it.
pub fn pointer(path: &[Step]) -> String {
    let step = |step: &Step| match step {
        Step::Key(key) => format!("/{}", key.replace('~', "~0").replace('/', "~1")),
        Step::Index(index) => format!("/{index}"),
    };
    path.iter().map(step).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        let text = r#"[a~/"\\\n{\[,: é🐕]{0,4}"#;
        let scalar = prop_oneof![
            text.prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            any::<Option<bool>>().prop_map(Value::from),
            Just(json!(-1.5e-7)),
        ];
        scalar.prop_recursive(4, 32, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::btree_map(text, inner, 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    fn count_scalars(value: &Value) -> usize {
        match value {
            Value::Array(items) => items.iter().map(count_scalars).sum(),
            Value::Object(fields) => fields.values().map(count_scalars).sum(),
            _ => 1,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1000))]

        #[test]
        fn every_scalar_is_found_where_serde_has_it(whole in any_json(), is_pretty: bool) {
            let text = if is_pretty { format!(" {whole:#}\n") } else { whole.to_string() };
            let mut count = 0;
            Scanner::scan(&text, |Scalar { path, span, value }| {
                assert_eq!(whole.pointer(&pointer(path)), Some(&value));
                assert_eq!(text[span], value.to_string());
                count += 1;
            });
            prop_assert_eq!(count, count_scalars(&whole));
        }
    }
}
