//! The extension module of the `samebits` Python package.
