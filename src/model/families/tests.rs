//! What a family does before its decoder runs. `tests/binary` checks the rest.

use std::path::Path;

use candle_core::{DType, Device};

use crate::kernels;
use crate::model::{self, Options};
use crate::prompt::{Content, Detail, Message, Picture, Prompt, Prompter, Role};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn prompter(folder: &Path, chat_template: Option<&str>) -> Prompter {
    let chat_template = chat_template.map(|file| Path::new(ROOT).join(file));
    let options =
        Options { name: folder.display().to_string(), chat_template, ..Options::default() };
    model::load(&options, kernels::portable(Device::Cpu, DType::F32)).unwrap().1
}

fn ask(prompter: &Prompter, picture: &str, text: &str) -> Prompt {
    let bytes = std::fs::read(format!("{ROOT}/tests/fixtures/pictures/{picture}.png")).unwrap();
    let content = vec![
        Content::Image(
            Picture::Pixels(crate::prompt::unpack_picture(&bytes).unwrap()),
            Detail::Auto,
        ),
        Content::Text(text.into()),
    ];
    prompter.prepare(&[Message { role: Role::User, content }]).unwrap()
}

fn folders() -> Vec<std::path::PathBuf> {
    let entries = Path::new(ROOT).join("tests/fixtures/families").read_dir().unwrap();
    let folders: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    folders
}

#[test]
fn wide_tall_and_tiny_pictures_match_the_reference_processors() {
    for folder in folders() {
        let prompter = prompter(&folder, None);
        let path = folder.join("pictures.safetensors");
        for (name, expected) in candle_core::safetensors::load(path, &Device::Cpu).unwrap() {
            let pixels = &ask(&prompter, &name, "").tiles[0].pixels;
            let size = [pixels.height() as usize, pixels.width() as usize, 3];
            assert_eq!(size, expected.dims(), "{name} in {folder:?}");
            let expected = expected.flatten_all().unwrap().to_vec1::<u8>().unwrap();
            let worst = pixels
                .iter()
                .zip(expected)
                .map(|(actual, expected)| actual.abs_diff(expected))
                .max();
            // Each of the two passes may round the other way.
            assert!(worst <= Some(2), "{name} in {folder:?} is off by {worst:?}");
        }
    }
}

#[test]
fn tiles_encoded_together_are_as_they_are_alone() -> anyhow::Result<()> {
    for folder in folders() {
        let options = Options { name: folder.display().to_string(), ..Options::default() };
        let (model, prompter) = model::load(&options, kernels::portable(Device::Cpu, DType::F32))?;
        let prompts = ["wide", "tall", "speck"].map(|picture| ask(&prompter, picture, ""));
        let tiles = prompts.each_ref().map(|prompt| &*prompt.tiles[0].pixels);
        let together = model.encode(&tiles, &())?;
        assert_eq!(together.len(), tiles.len());
        for (tile, batched) in tiles.into_iter().zip(together) {
            let alone = model.encode(&[tile], &())?.remove(0);
            let worst = (alone - batched)?.abs()?.max_all()?.to_scalar::<f32>()?;
            assert!(worst < 1e-4, "{folder:?} is off by {worst}");
        }
    }
    Ok(())
}

#[test]
fn no_special_token_can_be_typed() {
    for folder in folders() {
        let prompter = prompter(&folder, None);
        let vocabulary = &prompter.vocabulary;
        let specials = |prompt: Prompt| {
            Vec::from_iter(prompt.tokens.into_iter().filter(|&id| vocabulary.is_special(id)))
        };
        let plain = specials(ask(&prompter, "one", "a"));
        let typed: String = plain
            .iter()
            .chain(&vocabulary.turn_ends)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .map(|&id| vocabulary.text(id))
            .collect();
        assert_eq!(specials(ask(&prompter, "one", &typed)), plain, "{folder:?}");
    }
}

#[test]
fn the_papers_template_gives_the_papers_prompt() {
    let folder = Path::new(ROOT).join("tests/fixtures/families/llava-hub");
    let prompter = prompter(&folder, Some("config/llava-paper.jinja"));
    let tokens = ask(&prompter, "one", "Describe it.").tokens;
    let text: String = tokens.iter().map(|&id| prompter.vocabulary.text(id)).collect();
    // SentencePiece puts a space before each of the two stretches of text.
    let expected = format!(
        "<s> A chat between a curious user and an artificial intelligence assistant. The assistant \
         gives helpful, detailed, and polite answers to the user's questions.USER: {}  Describe it. ASSISTANT:",
        "<image>".repeat(16)
    );
    assert_eq!(text, expected);
}

#[test]
fn qwen_vl_reads_its_grounding_tags_as_single_tokens() {
    let prompter = prompter(&Path::new(ROOT).join("tests/fixtures/families/qwen-vl"), None);
    let tokens = ask(&prompter, "one", "<ref>a</ref><box>").tokens;
    let spelt = Vec::from_iter(tokens.iter().map(|&id| prompter.vocabulary.text(id)));
    assert!(spelt.windows(4).any(|run| run == ["<ref>", "a", "</ref>", "<box>"]), "{spelt:?}");
}
