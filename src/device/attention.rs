//! The attention op, and the checks of its options.

use super::Device;
use super::check::Check;
use crate::Result;
use crate::ops::{Attention, Columns, HeadNorms, KvCache, KvShape, KvSource, NormScope, Shape, Tensor};

impl Device {
    /// Adds each row's key and value to `cache`, and attends over its sequence up to its own position.
    ///
    /// [`KvSource`] says what a row of `qkv` holds. `out` gets the query heads' results and may have any format. A key
    /// or value that isn't finite gives NaN in the rows that see it, and touches no other.
    pub fn attend(&mut self, qkv: &Tensor, attention: Attention, cache: &mut KvCache, out: &mut Tensor) -> Result<()> {
        let check = self.check("attend");
        let Attention { batch, layer, heads, norms, rotation, sinks, source, .. } = attention;
        let (layers, pages) = (cache.shape.layers.len(), cache.shape.pages);
        check.owned("the cache", cache.device)?;
        check.owned("the batch", batch.device)?;
        check.plain("the input", qkv)?;
        check.that(layer < layers, || format!("layer {layer} is outside a cache of {layers} layers"))?;
        let KvShape { kv_heads, head_dim, .. } = cache.shape.layers[layer];
        check.that(batch.pages <= pages, || format!("page {} is outside a cache of {pages} pages", batch.pages - 1))?;
        check.that(!batch.read_only || source == KvSource::Cache, || "this batch can't write to the cache".into())?;
        check.that(heads > 0 && heads.is_multiple_of(kv_heads), || {
            format!("{heads} query heads can't share {kv_heads} key heads equally")
        })?;
        let columns = attention.columns(kv_heads, head_dim);
        let expected = Shape::new(batch.rows, columns.values.end);
        check.that(qkv.shape == expected, || format!("this batch's input must be {expected}, not {}", qkv.shape))?;
        check_scores(check, attention)?;
        norms.map_or(Ok(()), |norms| check_norms(check, qkv.shape, norms, &columns, head_dim))?;
        if let Some(rotation) = rotation {
            let rotated = rotation.shape.cols;
            check.beside(qkv.shape, "the rotation", rotation, Shape::new(batch.rows, rotated))?;
            check.that(rotated.is_multiple_of(2) && (2..=head_dim).contains(&rotated), || {
                format!("RoPE turns an even number of a head's {head_dim} elements, not {rotated}")
            })?;
        }
        sinks.map_or(Ok(()), |sinks| check.beside(qkv.shape, "the sinks", sinks, Shape::new(1, heads)))?;
        if !check.output(qkv.shape, out, Shape::new(batch.rows, heads * head_dim))? {
            return Ok(());
        }
        let (pool, layer) = cache.places[layer];
        self.backend().attend(qkv, Attention { layer, ..attention }, &mut cache.pools[pool], out)
    }
}

/// The scale, the soft cap and the window.
fn check_scores(check: Check, attention: Attention) -> Result<()> {
    let Attention { batch, scale, soft_cap, window, .. } = attention;
    check.that(scale > 0.0 && attention.score_scale().is_normal(), || format!("the scale {scale} is out of range"))?;
    check.that(attention.score_cap().is_none_or(|cap| cap > 0.0 && (cap + cap).is_normal()), || {
        format!("the soft cap {} is out of range", soft_cap.unwrap_or(0.0))
    })?;
    check.that(window != Some(0), || "the window must hold at least one position".into())?;
    let kept = batch.window.unwrap_or(usize::MAX);
    check.that(window.unwrap_or(usize::MAX) <= kept, || format!("this batch has pages for a window of only {kept}"))
}

fn check_norms(check: Check, input: Shape, norms: HeadNorms, columns: &Columns, head_dim: usize) -> Result<()> {
    let whole_row = norms.scope == NormScope::Row;
    check.that(!whole_row || columns.query_stride == head_dim, || "gated queries are normalised by head".into())?;
    for (gain, heads) in [(norms.query, &columns.queries), (norms.key, &columns.keys)] {
        if !heads.is_empty() {
            check.beside(
                input,
                "a head's gain",
                gain,
                Shape::new(1, if whole_row { heads.len() } else { head_dim }),
            )?;
        }
    }
    Ok(())
}
