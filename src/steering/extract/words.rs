//! Finds the words of a caption that name an object.

use crate::labels::Objects;

/// The two questions of the text direction: the captions' object words, and the captions without
/// them. There are none if no caption names an object.
pub fn contrast(captions: &[String], names: &Objects) -> Option<[String; 2]> {
    let mut objects = Vec::new();
    let mut rest = Vec::<String>::new();
    for caption in captions {
        let mut words = &caption.split_whitespace().collect::<Vec<_>>()[..];
        while !words.is_empty() {
            // The longest first, so that a hot dog is not a dog.
            let found = (1..=words.len().min(names.longest))
                .rev()
                .find_map(|len| Some((len, object(&words[..len], names)?)));
            let Some((len, (name, punctuation))) = found else {
                rest.push(words[0].into());
                words = &words[1..];
                continue;
            };
            if !objects.contains(&name) {
                objects.push(name);
            }
            if let Some(previous) = rest.last_mut() {
                *previous += &punctuation;
            }
            words = &words[len..];
        }
    }
    (!objects.is_empty()).then(|| [objects.join(", ") + ".", rest.join(" ")])
}

/// The name that `words` spell, and the punctuation after it.
fn object(words: &[&str], names: &Objects) -> Option<(String, String)> {
    let text = words.join(" ").to_lowercase();
    let bare = text.trim_end_matches(|letter: char| !letter.is_alphanumeric());
    let name = bare.trim_start_matches(|letter: char| !letter.is_alphanumeric());
    let name = name.strip_suffix("'s").unwrap_or(name);
    names.find(name).map(|_| (name.to_owned(), text[bare.len()..].to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_split_from_the_rest() {
        let captions =
            ["Two Women eat a hot dog.", " A dog's bowl, by women on benches"].map(String::from);
        let expected = ["women, hot dog, dog, bowl, benches.", "Two eat a. A, by on"];
        assert_eq!(contrast(&captions, &Objects::common()).unwrap(), expected);
    }

    #[test]
    fn captions_with_no_object_give_no_contrast() {
        assert_eq!(contrast(&["A scarlet carpet.".into()], &Objects::common()), None);
    }
}
