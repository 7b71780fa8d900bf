//! The parameters of an output. The table here is their one declaration: JSON, the command's flags, a sheet's columns
//! and Python all read them through it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::values::{self, Form};
use crate::engine::Request;
use crate::ops::Sampling;
use crate::text::Constraint;
use crate::{Error, Result};

/// What an interface needs to know to offer a parameter.
#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    /// Its name in JSON and in Python. A flag has `-` for `_`.
    pub name: &'static str,
    /// One line for people.
    pub help: &'static str,
    /// How its value is written as text.
    pub form: Form,
}

/// A row is `name: type = neutral value, form, reader`, in the group of those that the sampler or the engine takes.
macro_rules! declare {
    ($($taker:ident { $(
        #[doc = $help:literal]
        $(#[serde($($serde:tt)*)])?
        $name:ident: $type:ty = $neutral:expr, $form:ident, $read:ident;
    )* })*) => {
        /// Every parameter.
        pub const PARAMETERS: &[Declaration] =
            &[$($(Declaration { name: stringify!($name), help: $help.trim_ascii(), form: Form::$form },)*)*];

        /// What a request states of its parameters.
        #[derive(Clone, Debug, Default, PartialEq, Serialize)]
        pub struct Settings {
            $($(#[doc = $help] #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$type>,)*)*
        }

        /// Every parameter of one output, as a receipt's `sampling` holds them.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct Parameters {
            $($(#[doc = $help] $(#[serde($($serde)*)])? pub $name: $type,)*)*
            /// The index among several samples of one prompt and seed.
            pub sample: u64,
        }

        impl Settings {
            /// Sets one of [`PARAMETERS`] from JSON. Ranges are checked later, by [`resolve`](Self::resolve).
            pub fn set(&mut self, name: &str, value: &Value) -> Result<()> {
                match name {
                    $($(stringify!($name) => self.$name = Some(declare!(@read $read, stringify!($name), value)?),)*)*
                    _ => return Err(Error::Request(format!("{name} is not a sampling parameter"))),
                }
                Ok(())
            }

            /// These settings, with `fallback`'s for those that are unset.
            #[must_use]
            pub fn or(self, fallback: Self) -> Self {
                Self { $($($name: self.$name.or(fallback.$name),)*)* }
            }

            /// These settings, with neutral values for those that are unset. Nothing is checked, and no seed is drawn.
            pub fn with_neutral_values(self) -> Parameters {
                Parameters { $($($name: self.$name.unwrap_or($neutral),)*)* sample: 0 }
            }
        }

        impl Parameters {
            /// The name and value of each, and whether it is neutral.
            fn list(&self) -> Vec<(&'static str, &dyn fmt::Debug, bool)> {
                let neutral = Settings::default().with_neutral_values();
                vec![$($((stringify!($name), &self.$name, self.$name == neutral.$name),)*)*]
            }

            $(declare!(@$taker $($name)*);)*
        }
    };
    (@read constraint, $name:expr, $value:expr) => { Constraint::from_json($value).map(Some) };
    (@read $read:ident, $name:expr, $value:expr) => { named($name, $value, values::$read) };
    (@sampler $($name:ident)*) => {
        /// The sampler's share of them.
        pub fn sampling(&self) -> Sampling {
            Sampling { $($name: self.$name.to_owned(),)* }
        }
    };
    (@engine $($name:ident)*) => {
        /// The engine's request for this prompt, without digests.
        pub fn request(&self, prompt: Vec<u32>) -> Request {
            Request { $($name: self.$name.to_owned(),)* sample: self.sample, ..Request::new(prompt, self.sampling(), 0) }
        }
    };
}

// A parameter that was added after version 1 is left out of a receipt while it is neutral.
declare! {
    sampler {
        /// Divides the logits; 0 takes the likeliest token.
        temperature: f64 = 1.0, Number, number;
        /// Keeps this many of the likeliest tokens; 0 or -1 keeps all.
        top_k: u32 = 0, Count, top_k;
        /// Keeps the fewest tokens whose probability reaches this.
        top_p: f64 = 1.0, Number, number;
        /// Keeps tokens at least this likely, relative to the likeliest.
        min_p: f64 = 0.0, Number, number;
        /// Fixes the noise. Unset, it is drawn at random and reported.
        #[serde(with = "values::stored_seed")]
        seed: u64 = 0, Count, seed;
        /// Shrinks the logits of tokens in the prompt or the output; 1 is neutral.
        repetition_penalty: f32 = 1.0, Number, single;
        /// Taken from a logit for each time that its token is in the output, from -2 to 2.
        frequency_penalty: f32 = 0.0, Number, single;
        /// Taken from a logit if its token is in the output, from -2 to 2.
        presence_penalty: f32 = 0.0, Number, single;
        /// Numbers to add to the logits of some tokens, like {"42": -5}.
        logit_bias: BTreeMap<u32, f32> = BTreeMap::new(), Json, biases;
        /// Tokens that are never chosen.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        suppress_tokens: Vec<u32> = Vec::new(), TokenIds, token_ids;
    }
    engine {
        /// The most tokens to generate.
        max_tokens: usize = usize::MAX, Count, count;
        /// Goes on past the model's end tokens.
        ignore_eos: bool = false, Switch, switch;
        /// The text ends before the first of these strings.
        stop: Vec<String> = Vec::new(), Texts, texts;
        /// The output ends at the first of these tokens.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        stop_token_ids: Vec<u32> = Vec::new(), TokenIds, token_ids;
        /// The output has at least this many tokens before an end token or a stop string.
        #[serde(default, skip_serializing_if = "is_zero")]
        min_tokens: usize = 0, Count, count;
        /// The output's form: {"json": SCHEMA}, {"json_object": true}, {"choice": [..]}, {"regex": ..} or {"grammar": ..}.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        structured_outputs: Option<Constraint> = None, Json, constraint;
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

fn named<T>(name: &'static str, value: &Value, read: fn(&Value) -> Result<T, &'static str>) -> Result<T> {
    read(value).map_err(|rule| Error::Parameter { name, problem: values::complaint(rule, value) })
}

/// The settings that have an effect, for people.
impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "temperature {:?}", self.temperature)?;
        let samples = self.temperature != 0.0;
        for (name, value, is_neutral) in self.list() {
            let has_effect = match name {
                "temperature" => false,
                "seed" => samples,
                "top_k" | "top_p" | "min_p" => samples && !is_neutral,
                "structured_outputs" => false,
                _ => !is_neutral,
            };
            if has_effect {
                write!(f, ", {name} {value:?}")?;
            }
        }
        self.structured_outputs.iter().try_for_each(|constraint| write!(f, ", structured_outputs {constraint:?}"))
    }
}
