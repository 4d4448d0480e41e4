//! From messages to a prompt.

use std::sync::Arc;

use image::RgbImage;

use super::dialogue::{Abilities, Dialogue};
use super::layouts::{Arrangement, Cut, ImageLayout, arrange_in_parts, scale_for_page};
use super::template::Piece;
use super::{
    CallStyle, ChatTemplate, Content, Detail, Message, Notation, Picture, PictureError, Prompt,
    PromptError, RawPrompt, Tile, Vocabulary,
};

pub struct Prompter {
    pub vocabulary: Arc<Vocabulary>,
    pub context_length: usize,
    /// For a model with dynamic NTK scaling, the length that it was trained at.
    pub stretch_after: Option<usize>,
    pub call_style: CallStyle,
    template: ChatTemplate,
    abilities: Abilities,
    layout: Box<dyn ImageLayout>,
}

impl Prompter {
    pub fn new(
        template: ChatTemplate,
        vocabulary: Vocabulary,
        layout: impl ImageLayout,
        context_length: usize,
    ) -> Self {
        let abilities = template.abilities();
        Self {
            call_style: CallStyle::of(&vocabulary, abilities.tools.unwrap_or(Notation::Json)),
            abilities,
            vocabulary: Arc::new(vocabulary),
            context_length,
            stretch_after: None,
            template,
            layout: Box::new(layout),
        }
    }

    pub fn prepare(&self, messages: &[Message]) -> Result<Prompt, PromptError> {
        self.with_answer(messages, "")
    }

    /// The same conversation, with its pictures left out.
    pub fn without_pictures(&self, messages: &[Message]) -> Result<Prompt, PromptError> {
        let text = |part: &Content| match part {
            Content::Text(text) => Some(Content::Text(text.clone())),
            Content::Image(..) => None,
            Content::Call(call) => Some(Content::Call(call.clone())),
            Content::Tools(tools) => Some(Content::Tools(tools.clone())),
            Content::Schema(schema) => Some(Content::Schema(schema.clone())),
            Content::Thought(thought) => Some(Content::Thought(thought.clone())),
            Content::Variables(variables) => Some(Content::Variables(variables.clone())),
        };
        let blind = |message: &Message| Message {
            role: message.role,
            content: message.content.iter().filter_map(text).collect(),
        };
        self.prepare(&Vec::from_iter(messages.iter().map(blind)))
    }

    /// A prompt that goes on with the start of its answer.
    pub fn with_answer(&self, messages: &[Message], answer: &str) -> Result<Prompt, PromptError> {
        self.with_pictures(messages, answer).map(|(prompt, _)| prompt)
    }

    /// As `with_answer`, and also returns each picture's tiles, so that another prompt about a
    /// picture need not unpack, resize or hash it.
    pub fn with_pictures(
        &self,
        messages: &[Message],
        answer: &str,
    ) -> Result<(Prompt, Vec<Arc<Arrangement>>), PromptError> {
        // Checked before each costly step, so that a hopeless prompt is refused quickly.
        self.check_length(messages.len())?;
        let dialogue = Dialogue::new(messages, self.abilities, self.call_style);
        let mut fewest_tokens =
            dialogue.turns.len() + self.vocabulary.fewest_tokens(dialogue.least_bytes());
        self.check_length(fewest_tokens)?;

        let mut pieces = self.template.render(&dialogue)?;
        // Only now is it known which earlier thoughts and variables the template shows.
        let bytes = pieces.iter().map(|(Piece::Markup(text) | Piece::Text(text))| text.len()).sum();
        self.check_length(self.vocabulary.fewest_tokens(bytes))?;
        let mut arrangements = Vec::new();
        let placeholder = self.vocabulary.text(self.vocabulary.placeholder);
        for part in messages.iter().flat_map(|message| &message.content) {
            let Content::Image(picture, detail) = part else { continue };
            let arrangement = self.arrange(picture, *detail);
            let number = arrangements.len() + 1;
            let arrangement =
                arrangement.map_err(|cause| PromptError::Picture { number, cause })?;
            fewest_tokens += arrangement.tokens();
            self.check_length(fewest_tokens)?;
            arrangements.push(arrangement);
        }
        expand_placeholders(&mut pieces, &placeholder, &arrangements)?;
        pieces.push(Piece::Text(answer.into()));

        let tokens = self.vocabulary.encode(&pieces).map_err(PromptError::Tokenizer)?;
        self.check_length(tokens.len())?;
        if tokens.last().is_none_or(|&last| last == self.vocabulary.placeholder) {
            return Err(PromptError::Template("the prompt does not end in text".into()));
        }
        let tiles = self.place_tiles(&tokens, &arrangements);
        Ok((self.prompt(tokens, tiles), arrangements))
    }

    pub fn arrange(
        &self,
        picture: &Picture,
        detail: Detail,
    ) -> Result<Arc<Arrangement>, PictureError> {
        let placeholder = self.vocabulary.text(self.vocabulary.placeholder);
        let layout = &*self.layout;
        let arrange = |pixels: &_| {
            arrange_in_parts(layout, pixels, detail, &placeholder, self.context_length)
                .map(Arc::new)
        };
        match picture {
            Picture::Pixels(pixels) => arrange(pixels),
            Picture::Encoded(file) => {
                let scale =
                    file.nominal_size().map_or(1.0, |size| scale_for_page(layout, size, detail));
                arrange(&file.unpack_at(scale)?)
            }
            Picture::Arranged(known) => Ok(known.clone()),
        }
    }

    /// A lower bound that takes no rendering.
    pub fn fewest_text_tokens(&self, messages: &[Message]) -> usize {
        let length = |part: &Content| if let Content::Text(text) = part { text.len() } else { 0 };
        self.vocabulary
            .fewest_tokens(messages.iter().flat_map(|message| &message.content).map(length).sum())
    }

    /// A prompt with no chat template. The result may have no tokens.
    pub fn raw(&self, raw: RawPrompt) -> Result<Prompt, PromptError> {
        let tokens = match raw {
            RawPrompt::Tokens(tokens) => tokens,
            RawPrompt::Text { text, with_start } => {
                self.check_length(self.vocabulary.fewest_tokens(text.len()))?;
                self.vocabulary.encode_alone(text, with_start).map_err(PromptError::Tokenizer)?
            }
        };
        self.check_length(tokens.len())?;
        Ok(self.prompt(tokens, Vec::new()))
    }

    fn prompt(&self, tokens: Vec<u32>, tiles: Vec<Tile>) -> Prompt {
        // Qwen's rule: one less than twice the power of two that the length needs.
        let needed = self.stretch_after.map_or(1, |length| tokens.len().div_ceil(length.max(1)));
        Prompt { tokens, tiles, stretch: 2 * needed.next_power_of_two() as u32 - 1 }
    }

    /// The tokens of text that an answer to `prompt` is to begin with.
    pub fn answer_start(&self, prompt: &Prompt, text: &str) -> Result<Vec<u32>, PromptError> {
        self.check_length(prompt.tokens.len() + self.vocabulary.fewest_tokens(text.len()))?;
        // After a prompt that ends like "Assistant:", the model's own answers begin with a space.
        let ending = self.vocabulary.text(prompt.tokens[prompt.stem_len()]);
        let needs_space = !ending.ends_with(char::is_whitespace)
            && text.starts_with(|c: char| !c.is_whitespace());
        let spaced = if needs_space { &format!(" {text}") } else { text };
        let tokens = self.vocabulary.encode_text(spaced).map_err(PromptError::Tokenizer)?;
        self.check_length(prompt.tokens.len() + tokens.len())?;
        Ok(tokens)
    }

    /// A tile of the largest size, cut from a huge picture, for measuring the memory a step needs.
    pub fn largest_tile(&self) -> Result<Cut, PictureError> {
        let mut arrangement = self.layout.arrange(&RgbImage::new(4096, 4096), Detail::High, "")?;
        Ok(arrangement.cuts.swap_remove(0))
    }

    /// Fails unless a prompt of this length leaves room for an answer.
    pub fn check_length(&self, tokens: usize) -> Result<(), PromptError> {
        if tokens < self.context_length { Ok(()) } else { Err(PromptError::TooLong { tokens }) }
    }

    fn place_tiles(&self, tokens: &[u32], arrangements: &[Arc<Arrangement>]) -> Vec<Tile> {
        let mut end = 0;
        let place = |Cut { pixels, tokens: count, columns, hash }| {
            let gap = tokens[end..]
                .iter()
                .take_while(|&&token| token != self.vocabulary.placeholder)
                .count();
            end += gap + count;
            Tile { positions: end - count..end, hash, columns, pixels }
        };
        arrangements.iter().flat_map(|arrangement| arrangement.cuts.clone()).map(place).collect()
    }
}

fn expand_placeholders(
    pieces: &mut [Piece],
    placeholder: &str,
    arrangements: &[Arc<Arrangement>],
) -> Result<(), PromptError> {
    let mut found = 0;
    for piece in pieces {
        let Piece::Markup(markup) = piece else { continue };
        let mut between = markup.split(placeholder);
        let mut expanded = between.next().unwrap_or_default().to_owned();
        for text in between {
            expanded += arrangements.get(found).map_or("", |arrangement| &arrangement.text);
            expanded += text;
            found += 1;
        }
        *markup = expanded;
    }
    if found != arrangements.len() {
        let images = arrangements.len();
        return Err(PromptError::Template(format!("it placed {found} of {images} images")));
    }
    Ok(())
}
