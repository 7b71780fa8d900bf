//! Checking prompts on an engine. The snapshot's output is the engine's draft, so an unchanged case runs as one prefill.

use std::ops::ControlFlow;

use super::{Case, Check, Pending, Prompts, Report, interrupted};
use crate::Result;
use crate::audit::{Progress, token_text};
use crate::batch::{Batch, Output, Record};
use crate::engine::{Completion, Engine, Queue, Request};
use crate::ops::Sampling;
use crate::receipt::{Identity, Receipt};

/// What a request in the queue is for.
enum Purpose {
    Answer(Pending, Box<Output>),
    /// The log-probability that the old token has now, where the answers part.
    Margin(Pending, Box<(Case, Record)>),
}

impl Check {
    /// Answers every prompt on an idle engine. `progress` is told of the prompts that have been started; if it
    /// breaks, the check ends with an error.
    pub fn run(
        mut self,
        engine: &mut Engine,
        batch: Batch,
        prompts: &Prompts,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report> {
        engine.check_idle()?;
        let answered = self.answer_all(engine, batch, prompts, &mut progress);
        engine.cancel_all();
        answered.and_then(|()| self.report.finish())
    }

    fn answer_all(
        &mut self,
        engine: &mut Engine,
        mut batch: Batch,
        prompts: &Prompts,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<()> {
        let (identity, mut queue) = (Identity::of(engine)?, Queue::default());
        let mut step = |check: &mut Self, engine: &mut Engine, queue: &mut Queue<Purpose>, done| {
            queue.step(engine, |_, _| true)?;
            while let Some((purpose, result)) = queue.pop() {
                check.take_result(engine, queue, &identity, purpose, result)?;
            }
            progress(Progress { done, total: prompts.count() }).continue_value().ok_or_else(interrupted)
        };
        for (index, entry) in prompts.entries().enumerate() {
            let (line, entry) = entry?;
            let task = batch.read(index, &entry);
            let needs_seed = task.needs_seed();
            for output in batch.start(task) {
                while !queue.has_room(engine) {
                    step(self, engine, &mut queue, index)?;
                }
                self.submit(engine, &mut queue, line, output, needs_seed)?;
            }
        }
        while !queue.is_empty() {
            step(self, engine, &mut queue, prompts.count())?;
        }
        Ok(())
    }

    fn submit(
        &mut self,
        engine: &mut Engine,
        queue: &mut Queue<Purpose>,
        line: usize,
        mut output: Output,
        needs_seed: bool,
    ) -> Result<()> {
        let job = match &mut output.job {
            Ok(job) => job,
            Err(error) => return self.fail(line, &output.origin, error),
        };
        let pending = self.begin(line, &output.origin, &job.prompt, output.sample)?;
        let mut expected = Vec::new();
        if let Some((_, old)) = &pending.old {
            job.parameters.seed = old.seed().filter(|_| needs_seed).unwrap_or(job.parameters.seed);
            let vocabulary = engine.model().config().vocabulary;
            expected.extend(old.token_ids().iter().copied().take_while(|&id| (id as usize) < vocabulary));
        }
        let request = Request { expected, ..job.request() };
        queue.push(engine, Purpose::Answer(pending, output.into()), Ok(request));
        Ok(())
    }

    fn take_result(
        &mut self,
        engine: &mut Engine,
        queue: &mut Queue<Purpose>,
        identity: &Identity,
        purpose: Purpose,
        result: Result<Completion>,
    ) -> Result<()> {
        match purpose {
            Purpose::Answer(pending, output) => {
                let record = Record::new(*output, identity, result);
                let Some(receipt) = &record.receipt else {
                    return self.report.set(
                        pending.number,
                        &pending.case.failing(record.error.unwrap_or_default()),
                        None,
                    );
                };
                let mut case = pending.compared_with_receipt(receipt);
                for token in case.first_token.iter_mut().flat_map(|first| first.old.iter_mut().chain(&mut first.new)) {
                    token.text = token.id.map(|id| token_text(engine.tokenizer(), id));
                }
                match margin_request(&case, receipt) {
                    Some(request) => {
                        queue.push(engine, Purpose::Margin(pending, Box::new((case, record))), Ok(request))
                    }
                    None => pending.end(&case, &record, &mut self.report)?,
                }
                Ok(())
            }
            Purpose::Margin(pending, changed) => {
                let (mut case, record) = *changed;
                // It fails only if the model lacks the old token, which then has no margin.
                if let (Some(first), Ok(forced)) = (&mut case.first_token, result) {
                    first.margin = first.new.as_ref().map(|new| new.logprob - f64::from(forced.steps[0].logprob));
                }
                pending.end(&case, &record, &mut self.report)
            }
        }
    }
}

/// One step that is made to choose the old token. The prefix cache has all that comes before it.
fn margin_request(case: &Case, receipt: &Receipt) -> Option<Request> {
    let first = case.first_token.as_ref().filter(|first| first.new.is_some())?;
    let sampling = Sampling { logit_bias: [(first.old.as_ref()?.id?, 1e30)].into(), ..Sampling::greedy() };
    Some(Request::new([&receipt.prompt_token_ids, &receipt.token_ids[..first.step]].concat(), sampling, 1))
}
