//! What a report says of the thing that was run.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Result;
use crate::engine::Engine;
use crate::model::Control;
use crate::receipt::{Identity, ModelIdentity, NumericsIdentity, Parameters};

/// The software, the model and the hardware. What a server doesn't tell is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The release of samebits that made the report.
    pub samebits: String,
    /// The model's name.
    pub model: String,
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
}

impl Setup {
    /// A model of which only the name is known.
    pub(crate) fn named(model: &str) -> Self {
        Self { samebits: env!("CARGO_PKG_VERSION").into(), model: model.into(), ..Self::default() }
    }

    pub(super) fn of(engine: &Engine, control: Control) -> Result<Self> {
        let Identity { numerics, model } = Identity::of(engine)?;
        let (named, device) = (Self::named(&model.name), engine.model().device());
        Ok(Self {
            checkpoint: Some(model),
            numerics: Some(numerics),
            control: control != Control::Off,
            device: Some(device.name()),
            threads: device.is_cpu().then(|| device.threads()),
            platform: Some(format!("{} {}", std::env::consts::OS, std::env::consts::ARCH)),
            ..named
        })
    }
}

/// The fields of a receipt's `sampling`.
pub(super) fn fields_of(parameters: &Parameters) -> Map<String, Value> {
    // By way of text, which keeps an f32 of 1.1 from turning into 1.100000023841858.
    serde_json::to_string(parameters).and_then(|text| serde_json::from_str(&text)).expect("parameters are plain data")
}
