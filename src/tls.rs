//! The cryptography behind HTTPS.

/// Must come before a reqwest client is built. A provider that the program has installed already stays.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider adds a minute to a build")]
pub(crate) fn install_provider() {
    _ = rustls::crypto::ring::default_provider().install_default();
}
