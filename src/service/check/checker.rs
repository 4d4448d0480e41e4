//! The three steps of a check, for one passage of an answer.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::asker::{Asker, Reading};
use crate::grammar::{Grammar, JsonText};
use crate::service::{Catalog, Failure};
use crate::verify::claims::{Claim, Inquiry, Kind, Premise, Reader, premises};
use crate::verify::{
    Calibration, Checked, CheckedDetail, CheckedField, CheckedPremise, Curve, DetailKind, Finder,
    Names, Place, Signals, Verdict, Verification, Verify,
};

/// The most claims that are judged in one request. Its choices have equal shares.
const MOST_CLAIMS: usize = 1024;

const MOST_PREMISES: usize = 16;

/// How many bytes at the end of an answer start are read as context for the first sentence.
const LEAD_IN_BYTES: usize = 256;

/// A request has one checker, which its choices share.
pub struct Checker {
    pub asker: Asker,
    pub grammar: Option<Grammar>,
    catalog: Arc<Catalog>,
    own_names: Names,
    threshold: f64,
    lead_in: String,
    premises: Vec<Premise>,
    claims_for_a_choice: usize,
}

/// What a check needs to know of its request.
pub struct Subject<'a> {
    pub question: &'a str,
    pub answer_start: &'a str,
    pub choices: usize,
    pub grammar: Option<Grammar>,
}

/// A stretch of a choice's text, or one call's arguments.
#[derive(Clone, Default)]
pub struct Passage {
    pub text: String,
    /// How many code points of its choice come before it.
    pub start: usize,
    /// The index of the call, and its tool's name.
    pub call: Option<(usize, String)>,
    /// How many claims its choice has made before it.
    pub earlier_claims: usize,
}

pub struct Judged {
    pub claim: Claim,
    pub judgement: Judgement,
}

#[derive(Default)]
pub struct Judgement {
    pub verdict: Verdict,
    /// Only a value that was read has these.
    pub signals: Option<Signals>,
    pub second_reading: Option<Reading>,
}

impl Checker {
    pub fn new(asker: Asker, catalog: &Arc<Catalog>, verify: &Verify, subject: Subject) -> Self {
        let Subject { question, answer_start, choices, grammar } = subject;
        let cut = answer_start.len().saturating_sub(LEAD_IN_BYTES);
        let mut checker = Self {
            asker,
            grammar,
            catalog: catalog.clone(),
            own_names: verify.names().expect("they were checked"),
            threshold: verify.threshold,
            lead_in: answer_start[answer_start.ceil_char_boundary(cut)..].to_owned(),
            premises: Vec::new(),
            claims_for_a_choice: MOST_CLAIMS / choices,
        };
        checker.premises = premises(&Finder(&checker.names()), question);
        checker
    }

    /// `None` unless the answer's text is JSON.
    pub fn json(&self) -> Option<&JsonText> {
        self.grammar.as_ref()?.json()
    }

    pub fn has_premises(&self) -> bool {
        !self.premises.is_empty()
    }

    pub fn calibration(&self) -> Calibration {
        self.catalog.checks.calibration
    }

    fn names(&self) -> [&Names; 3] {
        [&self.own_names, &self.catalog.checks.names, Names::built_in()]
    }

    pub fn find(&self, passage: &Passage) -> Vec<Claim> {
        let reader = Reader { names: &self.names(), pictures: self.asker.pictures.len() };
        match passage.call.is_some() || self.json().is_some() {
            true => reader.in_json(&passage.text),
            false => {
                reader.in_prose(if passage.start == 0 { &self.lead_in } else { "" }, &passage.text)
            }
        }
    }

    pub async fn judge(
        &self,
        passage: &Passage,
        claims: Vec<Claim>,
    ) -> Result<Vec<Judged>, Failure> {
        let allowed = self.claims_for_a_choice.saturating_sub(passage.earlier_claims);
        let within_limit = &claims[..allowed.min(claims.len())];
        let (verdicts, read) = tokio::try_join!(
            try_join_all(Vec::from_iter(
                within_limit.iter().map(|claim| self.judge_by_question(claim))
            )),
            self.judge_read_values(passage, within_limit),
        )?;
        let of_verdict = |verdict| Judgement { verdict, ..Judgement::default() };
        let mut judgements = Vec::from_iter(verdicts.into_iter().map(of_verdict));
        judgements.resize_with(claims.len(), || of_verdict(Verdict::LEFT_OUT));
        read.into_iter().for_each(|(index, judgement)| judgements[index] = judgement);
        Ok(claims
            .into_iter()
            .zip(judgements)
            .map(|(claim, judgement)| Judged { claim, judgement })
            .collect())
    }

    async fn judge_by_question(&self, claim: &Claim) -> Result<Verdict, Failure> {
        let Calibration { objects, details, .. } = self.calibration();
        let ask = |curve| self.ask(&claim.question, claim.picture, curve);
        match &claim.kind {
            Kind::TooLong => Ok(Verdict::LEFT_OUT),
            Kind::Object(_) => ask(objects).await,
            Kind::Colour | Kind::Quote => ask(details).await,
            Kind::Field(field) => match field.inquiry {
                Inquiry::Tag | Inquiry::Boolean(true) => ask(objects).await,
                Inquiry::Boolean(false) => {
                    ask(Curve { slope: -objects.slope, intercept: -objects.intercept }).await
                }
                Inquiry::TooLong => Ok(Verdict::LEFT_OUT),
                Inquiry::Read(_) | Inquiry::Empty => Ok(Verdict::default()),
            },
        }
    }

    async fn ask(
        &self,
        question: &str,
        picture: Option<usize>,
        curve: Curve,
    ) -> Result<Verdict, Failure> {
        let opinion = self.asker.ask(question, picture).await?;
        let verdict = opinion
            .map(|opinion| self.verdict(curve.confidence(opinion.log_odds), opinion.picture));
        Ok(verdict.unwrap_or_default())
    }

    pub fn verdict(&self, confidence: f64, picture: usize) -> Verdict {
        Verdict {
            confidence: Some(confidence),
            supported: Some(confidence >= self.threshold),
            image: (self.asker.pictures.len() > 1).then_some(picture),
            is_left_out: false,
        }
    }

    pub async fn judge_premises(&self) -> Result<Vec<CheckedPremise>, Failure> {
        let judge = |(index, premise): (usize, &Premise)| {
            let (question, text) = (premise.name.question(), premise.text.clone());
            async move {
                let verdict = match index {
                    ..MOST_PREMISES => {
                        self.ask(&question, None, self.calibration().details).await?
                    }
                    _ => Verdict::LEFT_OUT,
                };
                Ok(CheckedPremise { text, verdict })
            }
        };
        try_join_all(Vec::from_iter(self.premises.iter().enumerate().map(judge))).await
    }

    /// What an answer must begin with, to say that the doubted premises are not to be seen.
    pub async fn denials(&self) -> Result<String, Failure> {
        let judged = self.premises.iter().zip(self.judge_premises().await?);
        let doubted = judged.filter(|(_, checked)| checked.verdict.is_doubted());
        Ok(Vec::from_iter(doubted.map(|(premise, _)| premise.denial())).join(" "))
    }
}

pub fn report(passage: &Passage, judged: Vec<Judged>) -> Verification {
    let starts = Vec::from_iter(passage.text.char_indices().map(|(byte, _)| byte));
    let code_point = |byte: usize| passage.start + starts.partition_point(|&start| start < byte);
    let tool_call = passage.call.as_ref().map(|&(index, _)| index);
    let mut report = Verification::default();
    for Judged { claim, judgement: Judgement { verdict, signals, .. } } in judged {
        let place = Place {
            tool_call,
            start: code_point(claim.span.start),
            end: code_point(claim.span.end),
        };
        let checked = || Checked { text: passage.text[claim.span.clone()].into(), place, verdict };
        let detail = |kind| CheckedDetail { kind, checked: checked() };
        match &claim.kind {
            Kind::TooLong => report.has_unlisted = true,
            Kind::Object(_) => report.objects.push(checked()),
            Kind::Colour => report.details.push(detail(DetailKind::Colour)),
            Kind::Quote => report.details.push(detail(DetailKind::Text)),
            Kind::Field(field) => {
                report.fields.push(CheckedField { path: field.pointer(), place, verdict, signals });
            }
        }
    }
    report
}
