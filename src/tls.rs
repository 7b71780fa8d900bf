//! The cryptography behind HTTPS.

/// Must come before a reqwest client is built. A provider that the program has installed already stays.
pub(crate) fn install_provider() {
    _ = rustls::crypto::ring::default_provider().install_default();
}
