//! The numbers in a schema that llguidance would get wrong, or take too long over.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::refuse;
use crate::Result;

/// The work of compiling a `multipleOf` grows with its digits, read as one whole number.
const MAX_DIVISOR: u64 = 100_000;
/// It reads every number as an f64.
const LARGEST_EXACT: f64 = ((1_u64 << 53) - 1) as f64;
/// How far an exclusive bound is moved in, where it must be made inclusive.
const STEP: f64 = 1e-9;

/// The values of `multipleOf` in a schema.
#[derive(Default)]
struct Divisors {
    digits: BTreeSet<u64>,
    /// Whether several of them could apply to one number.
    may_combine: bool,
}

/// Rewrites what can be enforced in another form, and refuses the rest.
pub(super) fn mend(schema: &mut Value) -> Result<()> {
    let mut divisors = Divisors::default();
    visit(schema, &mut divisors)?;
    let combine = if divisors.may_combine { u64::saturating_mul } else { u64::max };
    if divisors.digits.into_iter().fold(1, combine) > MAX_DIVISOR {
        return Err(refuse(format_args!("is too large: the digits of its multipleOf exceed {MAX_DIVISOR}")));
    }
    Ok(())
}

fn visit(schema: &mut Value, divisors: &mut Divisors) -> Result<()> {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(|schema| visit(schema, divisors)),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    if let Some(divisor) = keywords.get("multipleOf").and_then(Value::as_f64) {
        divisors.digits.insert(divisor.abs().to_string().replace('.', "").parse().unwrap_or(u64::MAX).max(1));
        divisors.may_combine |= ["$ref", "anyOf", "oneOf"].iter().any(|&keyword| keywords.contains_key(keyword));
    }
    divisors.may_combine |= keywords.contains_key("allOf");
    close_narrow_range(keywords);
    keywords.iter_mut().try_for_each(|(keyword, value)| match keyword.as_str() {
        "const" | "enum" if is_inexact(value) => {
            Err(refuse(format_args!("can't be enforced: {keyword} has a number of 2^53 or more")))
        }
        "const" | "enum" | "default" | "examples" => Ok(()),
        "properties" | "patternProperties" | "$defs" | "definitions" => {
            value.as_object_mut().into_iter().flat_map(Map::values_mut).try_for_each(|schema| visit(schema, divisors))
        }
        _ => visit(value, divisors),
    })
}

/// llguidance admits an exclusive bound that is whole, if the other bound is less than 1 away.
fn close_narrow_range(keywords: &mut Map<String, Value>) {
    let number = |keyword: &str| keywords.get(keyword).and_then(Value::as_f64);
    let low = number("minimum").into_iter().chain(number("exclusiveMinimum")).reduce(f64::max);
    let high = number("maximum").into_iter().chain(number("exclusiveMaximum")).reduce(f64::min);
    let is_open = |keyword, bound: f64| number(keyword) == Some(bound) && bound.fract() == 0.0;
    let closed = match low.zip(high).filter(|(low, high)| high - low < 1.0) {
        Some((low, _)) if is_open("exclusiveMinimum", low) => Some(("minimum", (low + STEP).max(low.next_up()))),
        Some((_, high)) if is_open("exclusiveMaximum", high) => Some(("maximum", (high - STEP).min(high.next_down()))),
        _ => None,
    };
    keywords.extend(closed.map(|(keyword, bound)| (keyword.into(), bound.into())));
}

fn is_inexact(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(is_inexact),
        Value::Object(members) => members.values().any(is_inexact),
        _ => value.as_f64().is_some_and(|number| number.abs() > LARGEST_EXACT),
    }
}
