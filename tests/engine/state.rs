//! Windows and recurrent states: what they cost, and what is shared of them.

use rayon::prelude::*;
use samebits::engine::Request;
use samebits::model::Step;
use samebits::ops::{PAGE, Pick, Readout, Sequence};

use crate::support::{engine, families, fixture, model, seeded, tokens};

#[test]
fn the_least_cache_gives_the_bits_of_one_step_that_frees_nothing() {
    const PROMPT: usize = 350;
    const ROWS: usize = 400;
    families().par_iter().for_each(|family| {
        let model = model(&fixture(family));
        let memory = model.cache_bytes(ROWS);
        let mut engine = engine(model, Some(memory));
        let request = Request { score_prompt: true, ..seeded(tokens("least", PROMPT), ROWS + 1 - PROMPT) };
        let completion = engine.complete(request.clone()).unwrap();
        let text = [request.prompt, completion.token_ids()].concat();

        let readout = |&next| Readout { pick: Pick::Given(next), top_logprobs: 0, digest: true };
        let step = Step {
            tokens: &text[..ROWS],
            sequences: vec![Sequence { start: 0, rows: ROWS, pages: (0..(ROWS / PAGE) as u32).collect() }],
            outputs: &(0..ROWS as u32).collect::<Vec<_>>(),
            readouts: &text[1..].iter().map(readout).collect::<Vec<_>>(),
        };
        let mut cache = engine.model_mut().cache(ROWS / PAGE, 1).unwrap();
        let outcomes = engine.model_mut().step_in(step, &mut cache).unwrap();
        let digests = completion.prompt.iter().chain(&completion.steps).map(|outcome| outcome.digest);
        assert!(digests.eq(outcomes.into_iter().map(|outcome| outcome.unwrap().digest)), "{family}");
    });
}
