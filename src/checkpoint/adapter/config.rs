//! PEFT's adapter_config.json. A field that changes the model is obeyed or refused, never ignored.

use regex_automata::meta::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::ADAPTER_CONFIG;
use crate::Result;
use crate::checkpoint::fields::Fields;

const OBEYED: [&str; 15] = [
    "alpha_pattern",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_to_transform",
    "lora_alpha",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "task_type",
    "use_rslora",
];

/// Fields that matter only in training, only beside one that is refused, or only to which tensors are saved. PEFT
/// overrides `fan_in_fan_out` by each module's kind.
const WITHOUT_EFFECT: [&str; 14] = [
    "astra_config",
    "auto_mapping",
    "bias",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
];

/// The named ways to start A and B that leave the base's weights alone. PiSSA, OLoRA, LoftQ and the like don't.
const HARMLESS_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

const ADVICE: &str = "merge the adapter with PEFT's merge_and_unload(), and save the result in a new folder";

pub(super) struct LoraConfig {
    pub fields: Fields,
    /// Whether a tied embedding and head change together.
    pub keeps_tie: bool,
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilised: bool,
    saved_modules: Vec<String>,
    targets: Option<Selection>,
    excluded: Option<Selection>,
    /// The layers that have targets; empty for all.
    layers: Vec<usize>,
}

/// A number for each module: that of the first pattern that matches the end of its name, or else the default.
struct ByModule {
    patterns: Regex,
    values: Vec<f64>,
    default: f64,
}

enum Selection {
    /// The ends of the modules' names.
    Names(Vec<String>),
    /// It matches a whole name.
    Pattern(Regex),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be one layer's number or a list of them")]
enum Layers {
    One(usize),
    Many(Vec<usize>),
}

impl LoraConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let fields = Fields::parse(ADAPTER_CONFIG, text)?;
        refuse_unsupported(&fields)?;
        Ok(Self {
            keeps_tie: fields.or("ensure_weight_tying", false)?,
            ranks: ByModule::read(&fields, "rank_pattern", fields.size("r", Some(8))? as f64)?,
            alphas: ByModule::read(&fields, "alpha_pattern", fields.or("lora_alpha", 8.0)?)?,
            is_rank_stabilised: fields.or("use_rslora", false)?,
            saved_modules: fields.or("modules_to_save", Vec::new())?,
            targets: Selection::read(&fields, "target_modules")?,
            excluded: Selection::read(&fields, "exclude_modules")?,
            layers: match fields.or("layers_to_transform", Layers::Many(Vec::new()))? {
                Layers::One(layer) => vec![layer],
                Layers::Many(layers) => layers,
            },
            fields,
        })
    }

    /// The factor on a module's `B A`, whose tensors have this rank.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let stated = self.ranks.of(module);
        if stated != rank as f64 {
            let problem = format!("r and rank_pattern give {module:?} the rank {stated}, but its tensors have {rank}");
            return Err(self.fields.error(problem));
        }
        Ok((self.alphas.of(module) / if self.is_rank_stabilised { stated.sqrt() } else { stated }) as f32)
    }

    /// Whether PEFT gives this module a copy of its own to train.
    pub fn saves(&self, module: &str) -> bool {
        self.saved_modules.iter().any(|end| module.ends_with(end))
    }

    /// Refuses a module that has LoRA's tensors though it is no target, since PEFT would pass them over.
    pub fn check_target(&self, module: &str) -> Result<()> {
        let is_named =
            matches!(&self.targets, Some(Selection::Names(names)) if names.iter().any(|name| name == module));
        let layer = module.split('.').find_map(|part| part.parse().ok());
        let field = if self.targets.as_ref().is_some_and(|targets| !targets.has(module)) {
            "target_modules"
        } else if self.excluded.as_ref().is_some_and(|excluded| excluded.has(module)) {
            "exclude_modules"
        } else if !(is_named || self.layers.is_empty() || layer.is_some_and(|layer| self.layers.contains(&layer))) {
            "layers_to_transform"
        } else {
            return Ok(());
        };
        Err(self.fields.error(format_args!("{field} leaves out {module:?}, for which the adapter has tensors")))
    }
}

fn refuse_unsupported(fields: &Fields) -> Result<()> {
    let is_on = |value: &Value| match value {
        Value::Bool(on) => *on,
        Value::Array(list) => !list.is_empty(),
        Value::Object(map) => !map.is_empty(),
        _ => true,
    };
    let is_unsupported = |&(key, value): &(&str, &Value)| match (key, value.as_str()) {
        ("peft_type", kind) => kind != Some("LORA"),
        ("task_type", task) => task != Some("CAUSAL_LM"),
        ("init_lora_weights", Some(init)) => !HARMLESS_INITS.iter().any(|known| init.eq_ignore_ascii_case(known)),
        _ => !OBEYED.contains(&key) && !WITHOUT_EFFECT.contains(&key) && is_on(value),
    };
    // Another kind of adapter has many unknown fields, and its kind is the cause.
    let keys = ["peft_type"].into_iter().chain(fields.keys());
    match keys.filter_map(|key| Some((key, fields.value(key)?))).find(is_unsupported) {
        Some((key, value)) => Err(fields.error(format_args!("{key} = {value} is not supported; {ADVICE}"))),
        None => fields.value("peft_type").map(drop).ok_or_else(|| fields.error("peft_type is missing")),
    }
}

impl ByModule {
    fn read(fields: &Fields, key: &str, default: f64) -> Result<Self> {
        let map: Map<String, Value> = fields.or(key, Map::new())?;
        let patterns: Vec<_> = map.keys().map(|pattern| format!(r"^(?:.*\.)?(?:{pattern})$")).collect();
        let patterns = Regex::new_many(&patterns).map_err(|error| {
            let pattern = error.pattern().and_then(|id| map.keys().nth(id.as_usize()));
            let which = pattern.map_or("so many patterns".into(), |pattern| format!("the pattern {pattern:?}"));
            fields.error(format_args!("{key} with {which} is not supported; {ADVICE}"))
        })?;
        let values = map.values().map(Value::as_f64).collect::<Option<_>>();
        let values = values.ok_or_else(|| fields.error(format_args!("{key} must have a number for each pattern")))?;
        Ok(Self { patterns, values, default })
    }

    fn of(&self, module: &str) -> f64 {
        self.patterns.find(module).map_or(self.default, |found| self.values[found.pattern().as_usize()])
    }
}

impl Selection {
    /// `None` if the field says nothing that can be checked, as with look-around, which only Python's patterns have.
    /// PEFT saves tensors for its targets alone, so those then tell.
    fn read(fields: &Fields, key: &str) -> Result<Option<Self>> {
        Ok(match fields.value(key).and_then(Value::as_str) {
            Some("all-linear") => None,
            Some(pattern) => Regex::new(&format!("^(?:{pattern})$")).ok().map(Self::Pattern),
            None => fields.get(key)?.map(Self::Names),
        })
    }

    fn has(&self, module: &str) -> bool {
        let is_end =
            |name: &String| module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        match self {
            Self::Names(names) => names.iter().any(is_end),
            Self::Pattern(pattern) => pattern.is_match(module),
        }
    }
}
