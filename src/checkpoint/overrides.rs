//! Fields that make transformers run something other than the model in config.json and its weights.
//!
//! samebits doesn't apply them, so it refuses them. Receipts of version 1 were made without this check.

use super::families::Family;
use super::fields::Fields;
use super::source::Source;
use super::tensors::weights_file;
use crate::Result;

pub(super) fn refuse_fields(config: &Fields, family: &Family, source: &Source) -> Result<()> {
    if config.get::<Vec<String>>("configuration_files")?.is_some_and(|files| !files.is_empty()) {
        return Err(config.error("configuration_files is not supported; copy the file that applies over this one"));
    }
    if let Some(file) = config.get::<String>("transformers_weights")?
        && file != weights_file(source)?
    {
        return Err(config.error(format_args!(
            "transformers_weights = {file:?} is not supported; give that file the usual name, and remove the field"
        )));
    }
    for &(key, alias) in family.aliases {
        if let (Some(value), Some(other)) = (config.value(key), config.value(alias))
            && value != other
        {
            return Err(config.error(format_args!("{key} = {value} and {alias} = {other} are one setting, and differ")));
        }
    }
    Ok(())
}
