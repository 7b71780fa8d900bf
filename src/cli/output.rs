//! Where results and progress go.
