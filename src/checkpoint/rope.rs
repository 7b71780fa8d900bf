//! RoPE's settings, in both spellings of config.json.

use std::sync::Arc;

use super::fields::Fields;
use crate::Result;
use crate::numerics::tables::ln;

/// Each type of RoPE reads its own among these, and the rest change nothing.
const KNOWN_KEYS: [&str; 18] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "extrapolation_factor",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    "llama_4_scaling_beta",
];
/// Keys that some checkpoints carry, and that transformers doesn't read or that change nothing for text.
const UNREAD_KEYS: [&str; 5] =
    ["finetuned", "attn_factor", "max_position_embeddings", "mrope_section", "mrope_interleaved"];
const FRACTION: &str = "partial_rotary_factor";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
    /// The share of a head, from its start, that is rotated as if it were the whole head.
    pub fraction: f64,
}

/// `original` is the context that the model was first trained with.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        original: f64,
        low: f64,
        high: f64,
    },
    Yarn {
        factor: f64,
        original: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
        magnitude: f64,
    },
    /// A divisor for each pair. A longer sequence would need others from its start, so the context ends at `original`.
    Long {
        factors: Arc<[f64]>,
        original: usize,
        magnitude: f64,
    },
    /// Only this share of the pairs turn, each as it would in a whole RoPE.
    Proportional {
        factor: f64,
        turning: f64,
    },
    /// Nothing turns, and the magnitude grows with the position, so each cosine is the factor on that position's queries.
    Queries {
        beta: f64,
        original: usize,
    },
}

impl Rope {
    /// Over the whole head, with no scaling.
    pub fn new(theta: f64) -> Self {
        Self { theta, scaling: Scaling::None, fraction: 1.0 }
    }

    /// The object that holds RoPE's settings, if there is one.
    pub(super) fn fields(config: &Fields) -> Result<Option<Fields>> {
        Ok(config.object("rope_scaling")?.or(config.object("rope_parameters")?))
    }

    pub(super) fn read(config: &Fields, context: usize) -> Result<Self> {
        Self::from_fields(config, Self::fields(config)?, context, config.positive("rope_theta", Some(10_000.0))?)
    }

    fn from_fields(config: &Fields, fields: Option<Fields>, context: usize, theta: f64) -> Result<Self> {
        config.only("rope_interleaved", false)?;
        let mut rope = Self { fraction: config.positive(FRACTION, Some(1.0))?, ..Self::new(theta) };
        if let Some(fields) = fields {
            rope.theta = fields.positive("rope_theta", Some(theta))?;
            rope.fraction = fields.positive(FRACTION, Some(rope.fraction))?;
            rope.scaling = scaling(config, &fields, context)?;
        }
        if rope.theta <= 1.0 {
            return Err(config.error(format_args!("rope_theta must be more than 1, not {}", rope.theta)));
        }
        if rope.fraction > 1.0 {
            return Err(config.error(format_args!("{FRACTION} must be at most 1, not {}", rope.fraction)));
        }
        if let Scaling::Proportional { turning, .. } = &mut rope.scaling {
            std::mem::swap(turning, &mut rope.fraction);
        }
        Ok(rope)
    }

    /// The elements of a head that it rotates.
    pub fn width(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.fraction) as usize
    }

    /// Why it can't rotate such a head, if it can't.
    pub(super) fn unsupported(&self, head_dim: usize) -> Option<String> {
        let width = self.width(head_dim);
        match &self.scaling {
            _ if width == 0 || !width.is_multiple_of(2) => {
                Some(format!("RoPE needs an even count of elements, not {width} of a head size of {head_dim}"))
            }
            Scaling::Long { factors, .. } if 2 * factors.len() != width => {
                Some(format!("short_factor has {} entries for {} pairs", factors.len(), width / 2))
            }
            _ => None,
        }
    }

    /// The context in force. Qwen's instructions for YaRN leave `max_position_embeddings` at its unscaled value.
    pub(super) fn context(&self, stated: usize) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, original, .. } => stated.max(((factor * original) as usize).min(1 << 24)),
            Scaling::Long { original, .. } => stated.min(original),
            _ => stated,
        }
    }
}

/// One RoPE for a model's full layers, and another for those with a window.
pub(super) struct RopeByKind {
    full: Rope,
    sliding: Rope,
}

impl RopeByKind {
    /// The fields that hold them, which [`Rope::read`] doesn't understand.
    pub const FIELDS: [&str; 2] = ["rope_scaling", "rope_parameters"];

    /// `thetas` are the defaults of the two. In transformers 4's spelling, `rope_scaling` is for the full layers.
    pub fn read(config: &Fields, context: usize, thetas: [f64; 2]) -> Result<Self> {
        const KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
        let (by_kind, scaling) = (config.object("rope_parameters")?, config.object("rope_scaling")?);
        let fields = match by_kind {
            None => [scaling, None],
            Some(by_kind) if scaling.is_none() && by_kind.keys().all(|key| KINDS.contains(&key)) => {
                [by_kind.object(KINDS[0])?, by_kind.object(KINDS[1])?]
            }
            Some(_) => {
                let [full, sliding] = KINDS;
                let problem = format!("rope_parameters must hold only {full} and {sliding}, and replace rope_scaling");
                return Err(config.error(problem));
            }
        };
        let [full, sliding] =
            [0, 1].map(|kind| match Rope::from_fields(config, fields[kind].clone(), context, thetas[kind])? {
                rope if rope.fraction == 1.0 => Ok(rope),
                _ => Err(config.error(format_args!("{FRACTION} is supported only with proportional RoPE"))),
            });
        Ok(Self { full: full?, sliding: sliding? })
    }

    /// That of a layer with this window.
    pub fn of(&self, window: Option<usize>) -> Option<Rope> {
        Some(if window.is_some() { self.sliding.clone() } else { self.full.clone() })
    }

    pub fn context(&self, stated: usize) -> usize {
        self.full.context(stated)
    }
}

fn scaling(config: &Fields, fields: &Fields, context: usize) -> Result<Scaling> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    fields.only("extrapolation_factor", 1)?;
    let original = config.size(ORIGINAL, Some(fields.size(ORIGINAL, Some(context))?))? as f64;
    let kind: String = fields.or("rope_type", fields.or("type", "default".into())?)?;
    let scaling = match kind.as_str() {
        "default" => Scaling::None,
        "linear" => Scaling::Linear { factor: fields.positive("factor", None)? },
        "llama3" => {
            let (low, high) = (fields.positive("low_freq_factor", None)?, fields.positive("high_freq_factor", None)?);
            if high <= low {
                return Err(fields.error("high_freq_factor must be more than low_freq_factor"));
            }
            Scaling::Llama3 { factor: fields.positive("factor", None)?, original, low, high }
        }
        "yarn" => yarn(fields, original, context)?,
        "longrope" | "su" => long(fields, original, context)?,
        "proportional" => Scaling::Proportional { factor: fields.positive("factor", Some(1.0))?, turning: 1.0 },
        _ => {
            let why = if kind == "dynamic" { ", as it depends on the length" } else { "" };
            let supported = "these are: default, linear, llama3, yarn, longrope, proportional";
            return Err(fields.error(format_args!("the RoPE type {kind:?} is not supported{why}; {supported}")));
        }
    };
    match fields.keys().find(|key| !KNOWN_KEYS.contains(key) && !UNREAD_KEYS.contains(key)) {
        Some(key) => Err(fields.error(format_args!("the setting {key:?} is not supported with {kind} RoPE"))),
        None => Ok(scaling),
    }
}

fn yarn(fields: &Fields, original: f64, context: usize) -> Result<Scaling> {
    let factor = fields.positive("factor", Some(context as f64 / original))?;
    let magnitude = |mscale: f64| if factor <= 1.0 { 1.0 } else { 0.1 * mscale * ln(factor) + 1.0 };
    let magnitude = match (fields.or("mscale", 0.0)?, fields.or("mscale_all_dim", 0.0)?) {
        (0.0, _) | (_, 0.0) => magnitude(1.0),
        (mscale, all_dim) => magnitude(mscale) / magnitude(all_dim),
    };
    Ok(Scaling::Yarn {
        factor,
        original,
        beta_fast: fields.positive("beta_fast", Some(32.0))?,
        beta_slow: fields.positive("beta_slow", Some(1.0))?,
        truncate: fields.or("truncate", true)?,
        magnitude: fields.positive("attention_factor", Some(magnitude))?,
    })
}

fn long(fields: &Fields, original: f64, context: usize) -> Result<Scaling> {
    let factors: Vec<f64> = fields.or("short_factor", vec![])?;
    if !factors.iter().all(|factor| (1e-30..=1e38).contains(factor)) {
        return Err(fields.error("each short_factor must be from 1e-30 to 1e38"));
    }
    let factor = fields.positive("factor", Some(context as f64 / original))?;
    let magnitude = if factor <= 1.0 { 1.0 } else { (1.0 + ln(factor) / ln(original)).sqrt() };
    let magnitude = fields.positive("attention_factor", Some(magnitude))?;
    Ok(Scaling::Long { factors: factors.into(), original: original as usize, magnitude })
}
