//! Adapters whose files, or whose base's, are on the hub.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::stand_in::{COMMIT, Hub, original};
use crate::{assert_refused, json_lines, run, text};

/// An adapter that has trained the final norm of the hub's model.
fn files(base: &str) -> [(String, Vec<u8>); 2] {
    let config: Value = serde_json::from_slice(&original("config.json").unwrap()).unwrap();
    let gains = vec![0.5_f32; config["hidden_size"].as_u64().unwrap() as usize];
    let tensor = TensorView::new(Dtype::F32, vec![gains.len()], bytemuck::cast_slice(&gains)).unwrap();
    let weights = safetensors::serialize([("base_model.model.model.norm.weight", tensor)], None).unwrap();
    let config = json!({"peft_type": "LORA", "base_model_name_or_path": base, "revision": "v1"});
    [("adapter_config.json".into(), config.to_string().into()), ("adapter_model.safetensors".into(), weights)]
}

fn folder(base: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    files(base).into_iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

fn receipt(hub: &Hub, model: &str) -> Value {
    json_lines(&run(hub.generate("--model").arg(model), 0).stdout).remove(0)
}

#[test]
fn an_adapter_on_the_hub_takes_its_bases_revision_and_then_needs_no_hub() {
    // transformers passes over a config.json that is beside an adapter on the hub.
    for stray in [None, Some(("config.json".into(), b"{}".into()))] {
        let hub = Hub::start();
        hub.publish_ggufs(files("test/open").into_iter().chain(stray));
        let adapted = receipt(&hub, "test/ggufs");
        assert!(hub.take_requests().iter().any(|request| request.contains("/test/open/resolve/v1/")));
        assert_eq!([&adapted["model"]["name"], &adapted["model"]["revision"]], ["test/ggufs", COMMIT]);
        assert_eq!(receipt(&hub, "test/ggufs"), adapted);
        run(hub.command("verify -").write_stdin(adapted.to_string()), 0);
        assert_eq!(hub.take_requests(), [""; 0]);
        assert_ne!(receipt(&hub, "test/open")["digest"], adapted["digest"]);
    }
}

#[test]
fn the_hub_is_not_asked_for_an_adapters_folder_or_for_a_base_that_was_one() {
    let (hub, adapter) = (Hub::start(), folder("test/open"));
    let mut moved = receipt(&hub, adapter.path().to_str().unwrap());
    hub.take_requests();
    moved["model"]["name"] = json!("clients/acme");
    assert!(text(&run(hub.command("verify -").write_stdin(moved.to_string()), 2).stderr).contains("--model"));

    fs::create_dir(adapter.path().join("clients")).unwrap();
    for base in ["clients/acme", "./acme", "/models/clients/acme", "runs/7/final"] {
        assert_refused(hub.generate("--model").arg(folder(base).path()).current_dir(&adapter), base);
    }
    assert_eq!(hub.take_requests(), [""; 0]);
}
