//! What a report says of the thing that was run.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Result;
use crate::engine::Engine;
use crate::model::Control;
use crate::receipt::{Identity, ModelIdentity, NumericsIdentity, Settings};

/// The software, the model and the hardware. What a server doesn't tell is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The release of samebits that made the report.
    pub samebits: String,
    /// The model's name. For a server, it is the name that was asked for.
    pub model: String,
    /// Each name of a model that the server's answers had.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub served_models: BTreeSet<String>,
    /// The server, if one was asked.
    pub url: Option<String>,
    /// Each `system_fingerprint` that the server's answers had.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub fingerprints: BTreeSet<String>,
    /// The model's revision and hashes, as a receipt has them.
    pub checkpoint: Option<ModelIdentity>,
    /// The arithmetic, as a receipt has it.
    pub numerics: Option<NumericsIdentity>,
    /// Whether the runs used the control's kernels.
    pub control: bool,
    /// The hardware and its instruction set.
    pub device: Option<String>,
    /// The usual number of CPU threads.
    pub threads: Option<usize>,
    /// The operating system and the architecture.
    pub platform: Option<String>,
    /// The settings that the runs went without.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_applied: Vec<NotApplied>,
}

/// A setting that the model recommends and the sampler lacks, or one that a server refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotApplied {
    /// Its name.
    pub setting: String,
    /// Why it wasn't applied.
    pub reason: String,
}

impl Setup {
    /// A model of which only the name is known.
    pub(super) fn named(model: &str) -> Self {
        Self { samebits: env!("CARGO_PKG_VERSION").into(), model: model.into(), ..Self::default() }
    }

    pub(super) fn of(engine: &Engine, control: Control) -> Result<Self> {
        let Identity { numerics, model } = Identity::of(engine)?;
        let (named, device) = (Self::named(&model.name), engine.model().device());
        let not_applied = Settings::unsupported(engine.model().checkpoint()).into_iter().map(|setting| NotApplied {
            setting: setting.into(),
            reason: "generation_config.json sets it, but the sampler has no such setting".into(),
        });
        Ok(Self {
            checkpoint: Some(model),
            // A receipt marks the control in the profile's name, but a report has a field for it.
            numerics: Some(NumericsIdentity { profile: device.numerics().name().into(), ..numerics }),
            control: control != Control::Off,
            device: Some(engine.model().placement()),
            threads: engine.model().threads(),
            platform: Some(format!("{} {}", std::env::consts::OS, std::env::consts::ARCH)),
            not_applied: not_applied.collect(),
            ..named
        })
    }

    /// The model that gave the answers, as far as is known.
    pub(super) fn answering_model(&self) -> String {
        let names: Vec<&str> = self.served_models.iter().map(String::as_str).collect();
        match names[..] {
            [] => self.model.clone(),
            [first, second, _, ..] => format!("{first}, {second} and {} more", names.len() - 2),
            _ => names.join(" and "),
        }
    }

    /// A sentence, if a server answered under another name than it was asked for. That may be only an alias.
    pub(super) fn other_model(&self) -> Option<String> {
        let differs = self.served_models.iter().any(|served| *served != self.model);
        differs.then(|| format!("The server was asked for {}, but answered as {}.", self.model, self.answering_model()))
    }

    /// A clause, if the answers didn't all come from one model and one build of a server.
    pub(super) fn change_of_server(&self) -> Option<String> {
        match (self.served_models.len(), self.fingerprints.len()) {
            (models @ 2.., _) => Some(format!("the answers came from {models} different models")),
            (_, fingerprints @ 2..) => Some(format!("the answers had {fingerprints} different system fingerprints")),
            _ => None,
        }
    }
}

/// The fields of a request's parameters or settings, as JSON.
pub(crate) fn fields_of(parameters: &impl Serialize) -> Map<String, Value> {
    // By way of text, which keeps an f32 of 1.1 from turning into 1.100000023841858.
    serde_json::to_string(parameters).and_then(|text| serde_json::from_str(&text)).expect("parameters are plain data")
}
