//! The `openai` module.
