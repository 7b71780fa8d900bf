//! The sweep of a server.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::ready;
use std::ops::ControlFlow;

use futures_util::{StreamExt, stream};

use super::{Body, MOST_FAILURES, Remote, Watch, block_on, changed, interrupted_early, limit_name, top_name};
use crate::Result;
use crate::audit::{Failure, Progress, Sweep, SweepReport};
use crate::ops::MAX_VOCABULARY;
use crate::receipt::Job;

/// The most that the protocol lists of a token's distribution.
const FIRST_TOKENS: usize = 20;

/// One request, to be sampled by a server several times at each of several temperatures.
pub struct RemoteSweep {
    /// The server and the request. Run number i has the request's seed plus i.
    pub remote: Remote,
    /// See [`Sweep::temperatures`].
    pub temperatures: Vec<f64>,
    /// See [`Sweep::runs`].
    pub runs: usize,
}

impl RemoteSweep {
    /// The completions that it will ask for, if none has to be tried again.
    pub fn requests(&self) -> Result<usize> {
        self.outline().map(|_| self.temperatures.len() * self.runs + 1)
    }

    /// The same sweep as an engine would be given it.
    fn outline(&self) -> Result<Sweep> {
        let (prompt, mut parameters) = (self.remote.prompt.clone(), self.remote.parameters()?);
        // A server names tokens by their text, so a bias can't be applied to the distribution that it reports.
        parameters.logit_bias.clear();
        let job = Job { prompt, prompt_token_ids: Vec::new(), parameters };
        let sweep = Sweep { temperatures: self.temperatures.clone(), runs: self.runs, ..Sweep::new(job) };
        sweep.validate(MAX_VOCABULARY).map(|()| sweep)
    }

    /// Runs the sweep, and blocks, like [`RemoteAudit::run`](super::RemoteAudit::run).
    pub fn run(&self, mut progress: impl FnMut(Progress) -> ControlFlow<()>) -> Result<SweepReport> {
        self.conduct(&mut progress)
    }

    /// Not generic, so that the HTTP client is compiled once and not for each caller.
    fn conduct(&self, progress: &mut dyn FnMut(Progress) -> ControlFlow<()>) -> Result<SweepReport> {
        let (sweep, total) = (self.outline()?, self.temperatures.len() * self.runs);
        let mut watch = Watch::new(progress, total);
        block_on(async {
            let (form, mut report) = watch.wait(self.begin(&sweep)).await.ok_or_else(interrupted_early)??;
            let sample = async |index: usize| {
                let mut form = changed(&form, [("temperature", self.temperatures[index / self.runs].into())]);
                let seed = sweep.job.parameters.seed.wrapping_add((index % self.runs) as u64);
                form.entry("seed").and_modify(|first| *first = seed.into());
                (index, self.remote.complete(&form, &self.remote.prompt).await)
            };
            let failures = Cell::new(0);
            let results = stream::iter(0..total).take_while(|_| ready(failures.get() < MOST_FAILURES)).map(sample);
            let results = results.buffer_unordered(self.remote.max_in_flight).map(|(index, result)| {
                failures.set(if result.is_ok() { 0 } else { failures.get() + 1 });
                let answer =
                    result.map(|reply| (reply.text, reply.steps.iter().map(|step| step.logprob).reduce(|a, b| a + b)));
                (index, answer)
            });
            let results: BTreeMap<_, _> = watch.gather(results, |_| true).await.into_iter().collect();

            let mut errors = BTreeMap::<String, usize>::new();
            for fault in results.values().filter_map(|result| result.as_ref().err()) {
                *errors.entry(fault.message.clone()).or_default() += 1;
            }
            report.failures = errors.into_iter().map(|(error, count)| Failure { error, count }).collect();
            for (index, temperature) in report.temperatures.iter_mut().enumerate() {
                let own = results.range(index * self.runs..(index + 1) * self.runs);
                temperature.set_answers(own.filter_map(|(_, result)| result.clone().ok()));
            }
            Ok(report)
        })
    }

    /// Asks for the first token's distribution. Returns the runs' request, and a report with no answers yet.
    async fn begin(&self, sweep: &Sweep) -> Result<(Body, SweepReport)> {
        let parameters = &sweep.job.parameters;
        let form = self.remote.form(&self.remote.parameters()?, FIRST_TOKENS).await?;
        let mut form = changed(&form, [("temperature", 1.into()), ("max_tokens", 1.into())]);
        // Many servers truncate by default, so each filter that wasn't asked for is turned off, where they allow it.
        let mut optional = vec!["seed"];
        for (name, off) in [("top_k", 0), ("top_p", 1), ("min_p", 0)] {
            optional.extend((!form.contains_key(name)).then_some(name));
            form.entry(name).or_insert(off.into());
        }
        let first = self.remote.negotiate(&mut form, &optional).await?;

        let limit = limit_name(&form);
        form[limit] = parameters.max_tokens.into();
        if let Some(top) = form.get_mut(top_name(&form)).filter(|top| top.is_number()) {
            *top = 1.into();
        }
        form.shift_remove("temperature");
        let top = first.steps.first().map_or(&[][..], |step| &step.top);
        let logits: Vec<f32> = top.iter().map(|&(_, logprob)| logprob as f32).collect();
        let mut report = sweep.start(self.remote.setup(&form), &logits, |token| top[token as usize].0.clone())?;
        report.parameters = form.clone();
        report.setup.fingerprints.extend(first.fingerprint);
        Ok((form, report))
    }
}
