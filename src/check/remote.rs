//! Checking prompts on a server. An answer that differs is asked for again, to tell a server that varies from one
//! that has changed.

use std::ops::ControlFlow;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Serialize;
use serde_json::json;

use super::answer::{Answer, SERVER_VERSION, ServerAnswer, members};
use super::{Case, Cause, Check, Pending, Prompts, Repeats, Report, interrupted};
use crate::audit::{Body, MOST_FAILURES, Progress, ProgressMonitor, Remote, block_on, fields_of};
use crate::batch::{Asked, Origin, Stated};
use crate::openai::Reply;
use crate::receipt::Settings;
use crate::text::{Framing, Prompt};
use crate::{Error, Result};

/// How often a request that differs is sent in all.
const RUNS: usize = 4;

#[derive(Serialize)]
struct Record {
    #[serde(flatten)]
    origin: Origin,
    #[serde(flatten)]
    answer: ServerAnswer,
}

/// One request to send.
struct Question {
    origin: Origin,
    prompt: Prompt,
    settings: Settings,
    sample: u64,
}

impl Check {
    /// Asks a server for every answer, and blocks: call it outside any async runtime. The prompt of `remote` is sent
    /// first, to learn what the server takes. `progress` is as for [`run`](Self::run).
    pub fn run_remote(
        mut self,
        remote: &Remote,
        framing: &Framing,
        prompts: &Prompts,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report> {
        block_on(self.ask_all(remote, framing, prompts, &mut ProgressMonitor::new(progress, prompts.count())))?;
        self.report.finish()
    }

    async fn ask_all(
        &mut self,
        remote: &Remote,
        framing: &Framing,
        prompts: &Prompts,
        monitor: &mut ProgressMonitor<'_>,
    ) -> Result<()> {
        let body = monitor.wait_for_first(remote.unstreamed_body()).await?;
        let (mut in_flight, mut failures) = (FuturesUnordered::new(), 0);
        for (index, entry) in prompts.entries().enumerate() {
            let (line, entry) = entry?;
            monitor.progress.done = index;
            let Asked { origin, request } = Asked::read(index, &entry, framing, None);
            let Stated { prompt, settings, samples, .. } = match request {
                Ok(request) => request,
                Err(error) => {
                    self.fail(line, &origin, &error)?;
                    continue;
                }
            };
            for sample in 0..samples.unwrap_or(1) {
                if in_flight.len() == remote.max_in_flight {
                    let ended = monitor.wait(in_flight.next()).await.flatten().ok_or_else(interrupted)?;
                    self.take_reply(remote, ended, &mut failures)?;
                }
                let pending = self.begin(line, &origin, &prompt, sample)?;
                let seed = pending.old.as_ref().and_then(|(_, old)| old.seed());
                let defaults = Settings { temperature: Some(0.0), seed: seed.or(Some(0)), ..Settings::default() };
                let settings = settings.clone().or(remote.settings.clone()).or(defaults);
                let question = Question { origin: origin.clone(), prompt: prompt.clone(), settings, sample };
                in_flight.push(question.settle(remote, &body, pending));
            }
        }
        while let Some(ended) = monitor.wait(in_flight.next()).await.ok_or_else(interrupted)? {
            self.take_reply(remote, ended, &mut failures)?;
        }
        Ok(())
    }

    /// `failures` counts the latest requests that got no answer, for other reasons than a refusal.
    fn take_reply(&mut self, remote: &Remote, (pending, result): Settled, failures: &mut usize) -> Result<()> {
        match result {
            Ok((case, record)) => {
                *failures = 0;
                pending.end(&case, &record, &mut self.report)
            }
            Err(Failed { error, is_refusal }) => {
                *failures = if is_refusal { 0 } else { *failures + 1 };
                if *failures == MOST_FAILURES {
                    return Err(remote.error(&error));
                }
                self.report.set(pending.number, &pending.case.failing(error), None)
            }
        }
    }
}

struct Failed {
    error: String,
    is_refusal: bool,
}

type Settled = (Pending, Result<(Case, Record), Failed>);

impl Question {
    async fn settle(self, remote: &Remote, body: &Body, pending: Pending) -> Settled {
        let result = self.compare(remote, body, &pending).await;
        (pending, result.map(|(case, answer)| (case, Record { origin: self.origin, answer })))
    }

    async fn compare(&self, remote: &Remote, body: &Body, pending: &Pending) -> Result<(Case, ServerAnswer), Failed> {
        let (reply, stored) = self.ask(remote, body).await?;
        let mut answers = vec![Answer::from(&stored)];
        let mut case = pending.compared(&answers[0]);
        if let Some(first) = &mut case.first_token
            && let Some((step, old)) = reply.steps.get(first.step).zip(first.old.as_ref())
        {
            let rival = step.top.iter().find(|(token, _)| Some(token) == old.text.as_ref());
            first.margin = rival.map(|(_, logprob)| step.logprob - logprob);
        }
        if let (Some(Cause::Model | Cause::Output), Some((_, old))) = (case.cause, &pending.old) {
            while answers.len() < RUNS {
                answers.push(Answer::from(&self.ask(remote, body).await?.1));
            }
            case.repeats = Some(repeats(&old.answer(), &answers));
        }
        Ok((case, stored))
    }

    /// Sample i has the seed plus i.
    async fn ask(&self, remote: &Remote, body: &Body) -> Result<(Reply, ServerAnswer), Failed> {
        let seed = self.settings.seed.map(|seed| seed.wrapping_add(self.sample));
        let invalid = |error: Error| Failed { error: error.to_string(), is_refusal: true };
        let body = Remote::adapt(body, &self.prompt, &Settings { seed, ..self.settings.clone() }).map_err(invalid)?;
        let reply = remote.complete(&body, &self.prompt).await;
        let reply = reply.map_err(|error| Failed { is_refusal: error.is_refusal(), error: error.message })?;
        if reply.is_empty() {
            return Err(Failed { error: Reply::EMPTY.into(), is_refusal: true });
        }
        let mut sampling = fields_of(&self.settings);
        sampling.insert("sample".into(), self.sample.into());
        let answer = ServerAnswer {
            version: SERVER_VERSION,
            server: members([
                ("model", body["model"].clone()),
                ("served_model", json!(reply.model)),
                ("fingerprint", json!(reply.fingerprint)),
            ]),
            prompt: self.prompt.clone(),
            sampling,
            text: reply.text.clone(),
            content_bytes: reply.content_bytes,
            finish_reason: reply.finish_reason.clone(),
            tokens: reply.steps.iter().map(|step| step.token.clone()).collect(),
            logprobs: reply.steps.iter().map(|step| step.logprob).collect(),
        };
        Ok((reply, answer))
    }
}

/// Judges by what the first answer differs in. A new text that comes every time is a change, even if its numbers vary.
fn repeats(old: &Answer, answers: &[Answer]) -> Repeats {
    let is_same = |a: &Answer, b: &Answer| match &answers[0] {
        first if first.text != old.text => a.text == b.text,
        first if first.model != old.model => a.model == b.model,
        _ => a == b,
    };
    let is_first_of_its_kind =
        |&index: &usize| !answers[..index].iter().any(|earlier| is_same(earlier, &answers[index]));
    let distinct = (0..answers.len()).filter(is_first_of_its_kind).count();
    let like_snapshot = answers.iter().filter(|answer| is_same(answer, old)).count();
    Repeats { runs: answers.len(), distinct, like_snapshot, varies: distinct > 1 }
}
