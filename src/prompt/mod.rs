//! Turns a conversation into tokens and tiles. It runs off the engine's thread.

mod dialogue;
pub mod layouts;
mod picture;
mod prompter;
mod spaced_json;
mod template;
mod thought;
mod tools;
mod vocabulary;

use std::ops::Range;
use std::sync::Arc;

use image::RgbImage;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use layouts::Arrangement;
pub use picture::{ImageFile, PictureError, is_pdf, serve_parent, unpack_picture};
pub use prompter::Prompter;
pub use template::ChatTemplate;
pub use thought::{ENABLE_THINKING, ThoughtEnd};
pub use tools::{Call, CallStyle, Notation, Tool};
pub use vocabulary::{SpecialTokens, Vocabulary};

pub struct Message {
    pub role: Role,
    pub content: Vec<Content>,
}

impl Message {
    /// The paper's question for captions.
    pub const DESCRIBE: &str = "Please help me describe the image in detail.";

    /// A question for an answer that is to fit a schema, which the model does not see.
    pub fn extract(schema: &Map<String, Value>) -> String {
        let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        match Vec::from_iter(properties.map(|(name, _)| name.replace('_', " "))).join(", ") {
            names if names.is_empty() => "Describe the image in JSON.".into(),
            names => format!("Extract the {names} from this image as JSON."),
        }
    }

    /// A user's picture, then a question.
    pub fn about(picture: Picture, detail: Detail, question: &str) -> Self {
        Self {
            role: Role::User,
            content: vec![Content::Image(picture, detail), Content::Text(question.into())],
        }
    }

    /// A user's question about an image file, each page of which is a picture at `detail` auto.
    pub fn about_file(file: Vec<u8>, question: &str) -> Result<Self, PictureError> {
        let pages = ImageFile::pages(file, ImageFile::MOST_PIXELS)?;
        Ok(Self::about_pages(pages.collect::<Result<_, _>>()?, question))
    }

    pub fn about_pages(pages: Vec<ImageFile>, question: &str) -> Self {
        let pictures =
            pages.into_iter().map(|page| Content::Image(Picture::Encoded(page), Detail::Auto));
        Self {
            role: Role::User,
            content: pictures.chain([Content::Text(question.into())]).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    /// The result of a call.
    Tool,
}

pub enum Content {
    Text(String),
    Image(Picture, Detail),
    /// Only the assistant makes these.
    Call(Call),
    /// The tools that the answer may call. It does not matter which message has them.
    Tools(Vec<Tool>),
    /// The schema that the answer must fit, for the model to read. Any message may have it.
    Schema(Map<String, Value>),
    /// What the assistant thought before the rest of its message.
    Thought(String),
    /// Variables for the chat template. Any message may have them. If none has, `enable_thinking`
    /// is false.
    Variables(Map<String, Value>),
}

pub enum Picture {
    Encoded(ImageFile),
    Pixels(RgbImage),
    /// Already cut into tiles for an earlier prompt, so it keeps the detail that it had there.
    Arranged(Arc<Arrangement>),
}

/// How finely a picture is read, by a model that has a choice.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    Low,
    #[serde(alias = "original")]
    High,
    #[default]
    Auto,
    /// As `Auto`, within the bounds that Qwen's users give. A `fewest` of zero leaves the model's own.
    #[serde(skip)]
    Pixels {
        fewest: u32,
        most: u32,
    },
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// In order of position.
    pub tiles: Vec<Tile>,
    /// By how much RoPE is stretched for a prompt this long, and its answer. Most models have 1.
    pub stretch: u32,
}

/// A prompt as it is given, with no template around it.
pub enum RawPrompt {
    /// No special token is recognised in the text. `with_start` allows the start token, for a model
    /// that has one.
    Text { text: String, with_start: bool },
    /// The caller has checked that every id is in the vocabulary.
    Tokens(Vec<u32>),
}

/// A token's position, as RoPE sees it.
#[derive(Clone, Copy)]
pub struct Position {
    /// Time, row and column. They differ only within a tile that has `columns`.
    pub axes: [u32; 3],
    pub stretch: u32,
}

/// A picture, or a part of one, that the vision tower reads as a whole.
pub struct Tile {
    /// The tokens whose embeddings it replaces.
    pub positions: Range<usize>,
    /// If its tokens have positions in two dimensions, how many make a row.
    pub columns: Option<usize>,
    pub pixels: Arc<RgbImage>,
    /// A hash of the tile's size and final pixels, which thus covers every setting that made them.
    pub hash: blake3::Hash,
}

impl Prompt {
    /// The length of the stem: every token but the last. The stem is what is prefilled, cached
    /// and shifted.
    pub fn stem_len(&self) -> usize {
        self.tokens.len() - 1
    }

    /// The tiles with a position among `tokens`.
    pub fn tiles_in(&self, tokens: &Range<usize>) -> impl Iterator<Item = &Tile> {
        let overlaps =
            |tile: &&Tile| tile.positions.start < tokens.end && tokens.start < tile.positions.end;
        self.tiles.iter().filter(overlaps)
    }

    /// The position of the token at `index`, which may be past the prompt's end.
    pub fn position(&self, index: usize) -> Position {
        let mut time = index;
        let mut offsets = [0; 3];
        for Tile { positions, columns, .. } in
            self.tiles.iter().filter(|tile| tile.positions.start <= index)
        {
            let Some(columns) = *columns else { continue };
            let within = index - positions.start;
            if within < positions.len() {
                time -= within;
                offsets = [0, within / columns, within % columns];
            } else {
                // What follows a tile goes on from its farthest row or column.
                time -= positions.len() - columns.max(positions.len() / columns);
            }
        }
        Position { axes: offsets.map(|offset| (time + offset) as u32), stretch: self.stretch }
    }

    pub fn image_positions(&self) -> impl Iterator<Item = usize> {
        self.tiles.iter().flat_map(|tile| tile.positions.clone())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("image {number}: {cause}")]
    Picture { number: usize, cause: PictureError },
    #[error("the model's chat template cannot render these messages: {0}")]
    Template(String),
    #[error("the messages cannot be tokenised: {0}")]
    Tokenizer(anyhow::Error),
    #[error("the prompt has no tokens")]
    Empty,
    #[error("the prompt takes at least {tokens} tokens, which leaves no room for an answer")]
    TooLong { tokens: usize },
}
