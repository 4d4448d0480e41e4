//! What a request's format and tools together ask of its answer, on one model.

use super::{Format, Tools};
use crate::api::error::ApiError;
use crate::grammar::{Grammar, Values};
use crate::prompt::{CallStyle, Content, Tool};
use crate::service::Service;
use crate::support::wording::plain_error;

/// There is always a format, or a tool, or both.
pub struct Constraints {
    format: Option<Format>,
    tools: Vec<Tool>,
    must_call: bool,
    most_calls: usize,
}

impl Constraints {
    /// `None` if the answer is free text.
    pub fn new(format: Option<Format>, tools: &Tools, style: CallStyle) -> Option<Self> {
        let must_call = tools.are_required();
        let most_calls = tools.most_calls();
        // A model that was not trained on tools never chooses to call one, so its prompt leaves
        // them out unless a call is required.
        let can_call = must_call || matches!(style, CallStyle::Tagged { .. });
        let tools = if can_call { tools.permitted() } else { Vec::new() };
        let format = format.filter(|_| !must_call);
        (format.is_some() || !tools.is_empty()).then_some(Self {
            format,
            tools,
            must_call,
            most_calls,
        })
    }

    /// What the prompt is to show of the tools and the schema.
    pub fn shown(&self, style: CallStyle, show_schema: bool) -> Vec<Content> {
        let mut tools = self.tools.clone();
        // A model that was not trained on schemas copies their descriptions into its answer. So it
        // reads only what it needs to choose a tool.
        if matches!(style, CallStyle::Bare) && !show_schema {
            tools.iter_mut().for_each(|tool| tool.parameters.clear());
            tools.retain(|_| self.tools.len() > 1);
        }
        let tools = (!tools.is_empty()).then_some(Content::Tools(tools));
        let schema = self.format.as_ref().and_then(Format::schema).filter(|_| show_schema);
        tools.into_iter().chain(schema.cloned().map(Content::Schema)).collect()
    }

    pub fn compile(self, service: &Service, values: Values) -> Result<Grammar, ApiError> {
        let grammars = &service.grammars;
        let style = service.prompter.call_style;
        let text = self.format.map(|format| format.compile(grammars, values)).transpose()?;
        if self.tools.is_empty() {
            return Ok(Grammar::of_text(text.expect("there is one or the other")));
        }
        let calls =
            grammars.calls(&self.tools, style, self.most_calls, values).map_err(|cause| {
                ApiError::invalid("tools", plain_error(&cause))
                    .logged_as("the tools cannot be enforced")
            })?;
        Ok(match style {
            CallStyle::Tagged { opener, .. } if !self.must_call => {
                Grammar::offering(calls, opener, text)
            }
            _ => Grammar::of_calls(calls),
        })
    }
}
