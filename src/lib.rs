//! samebits
