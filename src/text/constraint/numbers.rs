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

type Keywords = Map<String, Value>;

/// The numbers in all parts of a schema.
#[derive(Default)]
struct Numbers {
    /// The digits of each `multipleOf`.
    divisors: BTreeSet<u64>,
    /// Whether several of those could apply to one number.
    may_combine: bool,
    lower_bounds: Vec<f64>,
    upper_bounds: Vec<f64>,
}

/// Rewrites what can be enforced in another form, and refuses the rest.
pub(super) fn mend(schema: &mut Value) -> Result<()> {
    let mut numbers = Numbers::default();
    visit(schema, &mut |keywords| numbers.add(keywords))?;
    let combine = if numbers.may_combine { u64::saturating_mul } else { u64::max };
    if numbers.divisors.iter().copied().fold(1, combine) > MAX_DIVISOR {
        return Err(refuse(format_args!("is too large: the digits of its multipleOf exceed {MAX_DIVISOR}")));
    }
    numbers.lower_bounds.sort_by(f64::total_cmp);
    numbers.upper_bounds.sort_by(f64::total_cmp);
    visit(schema, &mut |keywords| {
        numbers.close_narrow_range(keywords);
        Ok(())
    })
}

/// Gives `take` each part of a schema.
fn visit(schema: &mut Value, take: &mut dyn FnMut(&mut Keywords) -> Result<()>) -> Result<()> {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(|schema| visit(schema, take)),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    take(keywords)?;
    keywords.iter_mut().try_for_each(|(keyword, value)| match keyword.as_str() {
        "const" | "enum" | "default" | "examples" => Ok(()),
        "properties" | "patternProperties" | "$defs" | "definitions" => {
            value.as_object_mut().into_iter().flat_map(Map::values_mut).try_for_each(|schema| visit(schema, take))
        }
        _ => visit(value, take),
    })
}

impl Numbers {
    fn add(&mut self, keywords: &Keywords) -> Result<()> {
        if let Some(keyword) = ["const", "enum"].into_iter().find(|&name| keywords.get(name).is_some_and(is_inexact)) {
            return Err(refuse(format_args!("can't be enforced: {keyword} has a number of 2^53 or more")));
        }
        let number = |keyword| number(keywords, keyword);
        if let Some(divisor) = number("multipleOf") {
            self.divisors.insert(divisor.abs().to_string().replace('.', "").parse().unwrap_or(u64::MAX).max(1));
            self.may_combine |= ["$ref", "anyOf", "oneOf"].iter().any(|&keyword| keywords.contains_key(keyword));
        }
        self.may_combine |= keywords.contains_key("allOf");
        self.lower_bounds.extend(["minimum", "exclusiveMinimum"].into_iter().filter_map(number));
        self.upper_bounds.extend(["maximum", "exclusiveMaximum"].into_iter().filter_map(number));
        Ok(())
    }

    /// llguidance admits an exclusive bound that is whole, if the other bound is less than 1 away. `allOf`, `$ref` and
    /// `anyOf` can bring that other bound from anywhere in the schema, so every one counts.
    fn close_narrow_range(&self, keywords: &mut Keywords) {
        let whole = |keyword| number(keywords, keyword).filter(|bound| bound.fract() == 0.0);
        let low = whole("exclusiveMinimum").filter(|&low| has_between(&self.upper_bounds, low, low + 1.0));
        let high = whole("exclusiveMaximum").filter(|&high| has_between(&self.lower_bounds, high - 1.0, high));
        let minimum = low.map(|low| (low + STEP).max(low.next_up()).max(number(keywords, "minimum").unwrap_or(low)));
        let maximum =
            high.map(|high| (high - STEP).min(high.next_down()).min(number(keywords, "maximum").unwrap_or(high)));
        keywords.extend(minimum.map(|bound| ("minimum".into(), bound.into())));
        keywords.extend(maximum.map(|bound| ("maximum".into(), bound.into())));
    }
}

fn number(keywords: &Keywords, keyword: &str) -> Option<f64> {
    keywords.get(keyword).and_then(Value::as_f64)
}

/// Whether one of these sorted numbers lies strictly between `low` and `high`.
fn has_between(sorted: &[f64], low: f64, high: f64) -> bool {
    sorted.get(sorted.partition_point(|&number| number <= low)).is_some_and(|&number| number < high)
}

fn is_inexact(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(is_inexact),
        Value::Object(members) => members.values().any(is_inexact),
        _ => value.as_f64().is_some_and(|number| number.abs() > LARGEST_EXACT),
    }
}
