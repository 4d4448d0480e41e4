//! Judges the values that a JSON answer has read from its pictures.

use std::ops::Range;

use futures_util::future::try_join_all;
use serde_json::json;

use super::asker::{Opinion, Reading};
use super::checker::{Checker, Judgement, Passage};
use crate::prompt::CallStyle;
use crate::service::Failure;
use crate::values::{are_same, is_ambiguous_date, may_be_swapped, spelling};
use crate::verify::claims::{Claim, Field, Inquiry, Kind, is_written};
use crate::verify::{Signals, Verdict};

/// A value's confidence is shared between the two ways to read its day and month.
const SHARE_IF_AMBIGUOUS: f64 = 0.5;

/// What the pictures say of one value.
struct Evidence<'a> {
    field: &'a Field,
    written: Opinion,
    second_reading: Option<Reading>,
    agrees: bool,
    /// How a restated value is printed, if the second reading has found it.
    printed: Option<String>,
    is_ambiguous: bool,
}

impl Checker {
    /// Returns a judgement for each claim of such a value, with the claim's index.
    pub async fn judge_read_values(
        &self,
        passage: &Passage,
        claims: &[Claim],
    ) -> Result<Vec<(usize, Judgement)>, Failure> {
        let (mut indexes, mut inquiries) = (Vec::new(), Vec::new());
        for (index, claim) in claims.iter().enumerate() {
            if let Kind::Field(field @ Field { inquiry: Inquiry::Read(_), .. }) = &claim.kind {
                indexes.push(index);
                inquiries.push(self.inquire(passage, claim, field));
            }
        }
        if indexes.is_empty() {
            return Ok(Vec::new());
        }
        let evidence = try_join_all(inquiries).await?;
        let (text, spans) = as_printed(passage, &evidence);
        let scored = self.asker.score(&text).await?;
        let judge = |(evidence, span): (Evidence, Range<usize>)| match &scored {
            Some(scored) => {
                let first = scored.partition_point(|(bytes, _)| bytes.end <= span.start);
                let tokens = scored[first..].iter().take_while(|(bytes, _)| bytes.start < span.end);
                self.weigh(evidence, tokens.map(|&(_, logprob)| logprob).fold(0.0, f32::min))
            }
            None => Judgement { verdict: Verdict::LEFT_OUT, ..Judgement::default() },
        };
        Ok(indexes.into_iter().zip(evidence.into_iter().zip(spans).map(judge)).collect())
    }

    async fn inquire<'a>(
        &self,
        passage: &Passage,
        claim: &Claim,
        field: &'a Field,
    ) -> Result<Evidence<'a>, Failure> {
        let picture = match self.asker.pictures.len() {
            1 => 0,
            _ => self.asker.ask(&claim.question, None).await?.map_or(0, |opinion| opinion.picture),
        };
        let second_reading = match &field.inquiry {
            Inquiry::Read(Some(rereading)) => self.asker.read(rereading, picture).await?,
            _ => None,
        };
        let agreeing = second_reading
            .as_ref()
            .filter(|reading| are_same(&reading.text, &spelling(&field.value)));
        let typed = match &passage.call {
            Some((_, tool)) => {
                self.grammar.as_ref().and_then(|grammar| grammar.typed_arguments(tool))
            }
            None => self.json().map(|json| &json.typed),
        };
        let is_restated = typed.and_then(|typed| typed.kind_at(&field.path)).is_some();
        let printed = agreeing.filter(|_| is_restated).map(|reading| reading.text.clone());
        let is_ambiguous = match &printed {
            Some(printed) => is_ambiguous_date(printed),
            None => is_restated && may_be_swapped(&spelling(&field.value)),
        };
        let question = printed.as_deref().map_or(claim.question.clone(), is_written);
        let written = self.asker.ask(&question, Some(picture)).await?;
        // A model that will not say still leaves the other signals, and the picture.
        let written = written.unwrap_or(Opinion { log_odds: 0.0, picture });
        Ok(Evidence {
            field,
            written,
            agrees: agreeing.is_some(),
            printed,
            second_reading,
            is_ambiguous,
        })
    }

    fn weigh(&self, evidence: Evidence, lowest_logprob: f32) -> Judgement {
        let Evidence { written, second_reading, agrees, is_ambiguous, .. } = evidence;
        let probability = second_reading.as_ref().map_or(0.0, |reading| reading.probability);
        let signals = Signals {
            sureness: Signals::sureness_of(lowest_logprob),
            agreement: if agrees { probability } else { -probability },
            written: written.log_odds,
        };
        let share = if is_ambiguous { SHARE_IF_AMBIGUOUS } else { 1.0 };
        let confidence = share * self.calibration().fields.confidence(signals);
        Judgement {
            verdict: self.verdict(confidence, written.picture),
            signals: Some(signals),
            second_reading: second_reading.filter(|_| !agrees),
        }
    }
}

/// The passage as the model would write it, with the bytes of each value between its quotes.
fn as_printed(passage: &Passage, evidence: &[Evidence]) -> (String, Vec<Range<usize>>) {
    let head = |(_, tool): &(usize, String)| {
        [CallStyle::BEFORE_NAME, tool, CallStyle::BEFORE_ARGUMENTS].concat()
    };
    let mut text = passage.call.as_ref().map(head).unwrap_or_default();
    let mut spans = Vec::new();
    let mut copied = 0;
    for Evidence { field, printed, .. } in evidence {
        text += &passage.text[copied..field.whole.start];
        copied = field.whole.end;
        let given = &passage.text[field.whole.clone()];
        let json = printed.as_ref().map_or(given.into(), |printed| json!(printed).to_string());
        let quote = usize::from(json.starts_with('"'));
        spans.push(text.len() + quote..text.len() + json.len() - quote);
        text += &json;
    }
    (text + &passage.text[copied..], spans)
}
