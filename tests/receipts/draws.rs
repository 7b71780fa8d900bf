//! A receipt gives back the draws that made it.

use samebits::checkpoint::Checkpoint;
use samebits::engine::{Engine, Request};
use samebits::model::Step;
use samebits::ops::{Draw, PAGE, Pick, Readout, Sequence};
use samebits::receipt::{Identity, Job, Receipt};
use samebits::request::Fields;
use samebits::text::Prompt;
use samebits::{Device, Result};

const PENALTIES: &str =
    r#""seed": 3, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3, "presence_penalty": 1"#;

#[test]
fn a_receipts_draws_give_the_engines_tokens_and_distributions() {
    let mut engine = Engine::load(&Checkpoint::open("random:tiny").unwrap(), Device::cpu().unwrap()).unwrap();
    let (tokenizer, vocabulary) = (engine.tokenizer().clone(), engine.model().config().vocabulary);
    // The bias would end the first output at once, but for `min_tokens`.
    for (more, length) in
        [(r#""min_tokens": 7, "logit_bias": {"258": 40}"#, 8), (r#""regex": "[a-f]{3}-[0-9]{5}""#, 10)]
    {
        let settings = Fields::parse(format!("{{{PENALTIES}, {more}}}").as_bytes()).unwrap().settings().unwrap();
        let parameters = settings.resolve(engine.model().checkpoint()).unwrap();
        let job = Job::new(Prompt::Text("ab ab".into()), parameters, &tokenizer).unwrap().sample(2);
        let completion =
            engine.complete(Request { processed_logprobs: true, top_logprobs: 3, ..job.request() }).unwrap();
        let receipt = job.receipt(&Identity::of(&engine).unwrap(), &completion).unwrap();
        assert_eq!(receipt.token_ids.len(), length);

        let needed = receipt.sampling.structured_outputs.as_ref().map(|_| &tokenizer);
        let draws = |receipt: &Receipt, tokenizer| receipt.draws(vocabulary, tokenizer)?.collect::<Result<Vec<Draw>>>();
        let readout = |draw| Readout { pick: Pick::Processed { draw, given: None }, top_logprobs: 3, digest: true };
        let tokens = [&receipt.prompt_token_ids[..], &receipt.token_ids[..length - 1]].concat();
        let (rows, pages) = (tokens.len(), tokens.len().div_ceil(PAGE));
        let step = Step {
            tokens: &tokens,
            sequences: vec![Sequence { start: 0, rows, pages: (0..pages as u32).collect() }],
            outputs: &((rows - length) as u32..rows as u32).collect::<Vec<_>>(),
            readouts: &draws(&receipt, needed).unwrap().into_iter().map(readout).collect::<Vec<_>>(),
        };
        let mut cache = engine.model_mut().cache(pages, 1).unwrap();
        let outcomes = engine.model_mut().step_in(step, &mut cache).unwrap();
        assert_eq!(outcomes.into_iter().collect::<Result<Vec<_>>>().unwrap(), completion.steps);

        assert_eq!(draws(&receipt, None).is_ok(), needed.is_none());
        for impossible in [vec![258, 97], vec![vocabulary as u32]] {
            let error = draws(&Receipt { token_ids: impossible, ..receipt.clone() }, needed).unwrap_err();
            assert!(error.to_string().starts_with("token_ids"), "{error}");
        }
    }
}
