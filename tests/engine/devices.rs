//! A model's layers over several devices. Here they are all CPUs; `tests/cuda` has simulated GPUs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rayon::prelude::*;
use samebits::engine::{Limits, Request};
use samebits::model::Model;
use samebits::{Device, Numerics, Target, Targets};

use crate::support::{
    assert_same, checkpoint, copy_of, cpu, engine, families, fixture, greedy, open, seeded, solo, together, tokens,
};

/// Checks each division in two, and that into single layers. Returns those that keep shared caches together.
fn check_divisions(folder: &Path) -> Vec<Vec<usize>> {
    let (checkpoint, mut whole) = (checkpoint(folder), open(folder, None));
    let scored = Request { score_prompt: true, ..seeded(tokens("scored", 140), 3) };
    let requests = [scored, greedy(tokens("short", 3), 9), seeded(tokens("long", 70), 5)];
    let expected = requests.each_ref().map(|request| solo(&mut whole, request));

    let layers = whole.model().devices().map(|(_, layers)| layers.len()).sum();
    let mut divisions: Vec<_> = (1..layers).map(|first| vec![first, layers - first]).collect();
    divisions.push(vec![1; layers]);
    let mut loaded = Vec::new();
    for counts in divisions {
        let model = match Model::load_over(&checkpoint, counts.iter().map(|_| cpu()).collect(), Some(&counts)) {
            Err(error) if error.to_string().contains("share a cache") => continue,
            model => model.unwrap(),
        };
        assert_eq!(model.devices().map(|(_, layers)| layers.len()).collect::<Vec<_>>(), counts);
        let mut divided = engine(model, None);
        divided.set_run_ahead(true);
        divided.set_limits(Limits { chunk: [50, 512][loaded.len() % 2], ..divided.limits() }).unwrap();
        for (completion, expected) in together(&mut divided, requests.clone()).into_iter().zip(&expected) {
            assert_same(&completion.unwrap(), expected, &format!("{} as {counts:?}", folder.display()));
        }
        loaded.push(counts);
    }
    loaded
}

#[test]
fn every_division_of_every_family_gives_the_bits_of_one_device() {
    families().par_iter().for_each(|family| {
        // Gemma 4's last two layers borrow from its first two.
        assert_eq!(check_divisions(&fixture(family)).is_empty(), family == "gemma4", "{family}");
    });
}

#[test]
fn per_layer_inputs_cross_to_the_next_device_and_a_borrowed_cache_does_not() {
    // Layer 2 becomes a copy of layer 0, with a cache of its own. Layer 3 still borrows from layer 1.
    let folder = copy_of("gemma4");
    let (config, weights) = (folder.path().join("config.json"), folder.path().join("model.safetensors"));
    let mut json: serde_json::Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    json["text_config"]["num_kv_shared_layers"] = 1.into();
    fs::write(config, json.to_string()).unwrap();
    let bytes = fs::read(&weights).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut changed = BTreeMap::from_iter(tensors.tensors());
    let first = tensors.tensors().into_iter().filter(|(name, _)| name.contains("language_model.layers.0."));
    changed.extend(first.map(|(name, view)| (name.replace("layers.0.", "layers.2."), view)));
    fs::write(weights, safetensors::serialize(changed, None).unwrap()).unwrap();

    assert_eq!(check_divisions(folder.path()), [[1, 3]]);
}

#[test]
fn a_division_that_cannot_be_is_refused_with_its_cause() {
    let checkpoint = checkpoint(&fixture("llama"));
    let refusal = |devices, layers| Model::load_over(&checkpoint, devices, layers).err().unwrap().to_string();
    for (refusal, cause) in [
        (refusal(vec![], None), "from 1 to 2 devices, not 0"),
        (refusal(vec![cpu(), cpu(), cpu()], None), "from 1 to 2 devices, not 3"),
        (refusal(vec![cpu(), cpu()], Some(&[2, 0])), "must divide 2 layers over 2 devices"),
        (refusal(vec![cpu(), cpu()], Some(&[1, usize::MAX])), "must divide 2 layers over 2 devices"),
        (refusal(vec![cpu(), Device::reference(Numerics::Hopper).unwrap()], None), "the same on every device"),
    ] {
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_list_names_each_device_once() {
    let targets: Targets = "cuda:1, cuda,cpu".parse().unwrap();
    assert_eq!(targets.as_slice(), [Target::Cuda(1), Target::Cuda(0), Target::Cpu]);
    assert_eq!(targets.to_string(), "cuda:1,cuda:0,cpu");
    for (list, cause) in [("cuda,cuda:0", "cuda:0 twice"), ("auto,cpu", "auto can't"), ("cpu,", "not \"\"")] {
        let error = list.parse::<Targets>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
