//! A row's logits whatever the step around it, and the audit's instruments.

use std::sync::mpsc;

use samebits::Device;
use samebits::checkpoint::{Checkpoint, RANDOM_MODELS};
use samebits::model::{Control, Model, Op, Step};
use samebits::numerics::digest::Digest;
use samebits::ops::{Outcome, Pick, Readout, Sequence};

use crate::support::{TINY, digest, load, score, tiny, token_ids};

fn ids(name: &str) -> Vec<u32> {
    token_ids(&tiny(name).join("expected.json"))
}

/// One step over sequences that start at position 0 and have 16 pages each.
fn step(model: &mut Model, prompts: &[&[u32]], outputs: &[u32]) -> samebits::Result<Vec<Outcome>> {
    let mut cache = model.cache(16 * prompts.len(), prompts.len())?;
    let sequence = |(prompt, first): (&&[u32], u32)| Sequence {
        start: 0,
        rows: prompt.len(),
        pages: (first..first + 16).collect(),
    };
    let step = Step {
        tokens: &prompts.concat(),
        sequences: prompts.iter().zip((0..).step_by(16)).map(sequence).collect(),
        outputs,
        readouts: &vec![Readout { pick: Pick::Given(0), top_logprobs: 0, digest: true }; outputs.len()],
    };
    model.step_in(step, &mut cache)?.into_iter().collect()
}

#[test]
fn prefill_in_any_chunks_equals_decode() {
    for name in TINY {
        let (mut model, ids) = (load(&tiny(name)).unwrap(), ids(name));
        let decoded = score(&mut model, &ids, 1);
        for chunk in [7, 129, 599] {
            assert_eq!(digest(&ids, &score(&mut model, &ids, chunk)), digest(&ids, &decoded), "{name} in {chunk}s");
        }
    }
}

#[test]
fn a_row_is_unchanged_by_its_neighbours_and_by_which_rows_are_output() {
    for name in TINY {
        let (mut model, ids) = (load(&tiny(name)).unwrap(), ids(name));
        let alone = score(&mut model, &ids[..201], 200);
        let prompts = [&ids[300..333], &ids[..200], &ids[400..401]];
        for outputs in [vec![232], vec![33, 40, 100], (34..233).collect()] {
            for (row, outcome) in outputs.iter().zip(step(&mut model, &prompts, &outputs).unwrap()) {
                assert_eq!(outcome.digest, alone[*row as usize - 33].digest, "{name}, row {row}");
            }
        }
        assert_eq!(step(&mut model, &prompts, &[]).unwrap(), []);
    }
}

/// The digest of each op's output for the last row of a step.
fn trace(model: &mut Model, prompts: &[&[u32]], outputs: &[u32]) -> Vec<(Option<usize>, Op, Digest)> {
    let (sender, receiver) = mpsc::channel();
    let last = *outputs.last().unwrap();
    model.set_probe(Some(Box::new(move |probed| {
        probed
            .row(last)
            .into_iter()
            .for_each(|row| sender.send((probed.layer, probed.op, Digest::of_logits(row))).unwrap());
    })));
    step(model, prompts, outputs).unwrap();
    model.set_probe(None);
    receiver.into_iter().collect()
}

#[test]
fn the_probe_sees_every_op_and_changes_no_bit() {
    let (mut model, ids) = (load(&tiny("qwen3_moe")).unwrap(), ids("qwen3_moe"));
    let seen = trace(&mut model, &[&ids[..200]], &(50..200).collect::<Vec<_>>());
    let layer = [Op::AttentionNorm, Op::Qkv, Op::Attention, Op::Projection, Op::MlpNorm, Op::Router, Op::Experts];
    let mut expected = vec![(None, Op::Embed)];
    expected.extend((0..2).flat_map(|index| layer.map(|op| (Some(index), op))));
    expected.extend([(None, Op::FinalNorm), (None, Op::Logits)]);
    assert_eq!(seen.iter().map(|&(layer, op, _)| (layer, op)).collect::<Vec<_>>(), expected);
    assert_eq!(Some(seen.last().unwrap().2), step(&mut model, &[&ids[..200]], &[199]).unwrap()[0].digest);
}

#[test]
fn a_control_on_one_op_makes_that_op_the_first_to_depend_on_the_batch() {
    // f32 operands, so that no rounding to bf16 hides a difference in the last place.
    let (mut model, ids) = (load(&tiny("qwen2")).unwrap(), ids("qwen2"));
    let first_difference = |model: &mut Model| {
        let alone = trace(model, &[&ids[..3]], &[2]);
        let batched = trace(model, &[&ids[100..140], &ids[..3]], &(0..43).collect::<Vec<_>>());
        alone.into_iter().zip(batched).find(|(alone, batched)| alone != batched).map(|((_, op, _), _)| op)
    };
    for op in [Op::Qkv, Op::Projection, Op::GateUp, Op::Down, Op::Logits] {
        model.set_control(Control::Only(op));
        assert_eq!(first_difference(&mut model), Some(op));
    }
    model.set_control(Control::All);
    assert_eq!(first_difference(&mut model), Some(Op::Qkv));
    model.set_control(Control::Off);
    assert_eq!(first_difference(&mut model), None);
}

#[test]
fn a_malformed_step_is_an_error() {
    let mut model = load(&tiny("gpt2")).unwrap();
    for (tokens, outputs, cause) in
        [([1, 259], [0, 1], "259"), ([1, 2], [1, 0], "ascending"), ([1, 2], [0, 2], "below 2")]
    {
        let error = step(&mut model, &[&tokens], &outputs).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(step(&mut model, &[&[0; 641]], &[]).unwrap_err().to_string().contains("context of 640"));
}

#[test]
fn random_models_have_the_real_sizes() {
    let millions = RANDOM_MODELS.map(|name| Checkpoint::open(name).unwrap().parameters() / 1_000_000);
    assert_eq!(millions, [0, 596, 8190, 1235, 3114, 752, 8953, 4628, 4451]);
}

#[test]
fn a_random_model_has_its_released_weights() {
    let checkpoint = Checkpoint::open("random:tiny").unwrap();
    assert_eq!(format!("{:.16}", checkpoint.weights_digest().unwrap()), "e7d2927e3b5c2a7b");
}

#[test]
fn a_random_model_is_the_same_every_time() {
    let ids = ids("llama");
    let run = || {
        let checkpoint = Checkpoint::open("random:tiny").unwrap();
        let outcomes = score(&mut Model::load(&checkpoint, Device::cpu().unwrap()).unwrap(), &ids[..50], 50);
        assert!(outcomes.iter().all(|outcome| (-20.0..0.0).contains(&outcome.logprob)));
        (checkpoint.weights_digest().unwrap(), digest(&ids, &outcomes))
    };
    assert_eq!(run(), run());
}
