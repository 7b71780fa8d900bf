//! The floating-point environment. A host process may have set flush-to-zero, which would change our bits.

use std::arch::asm;

/// While this lives, its thread rounds to nearest and keeps subnormals.
pub(crate) struct DefaultFloats {
    saved: Option<usize>,
}

impl DefaultFloats {
    pub fn enter() -> Self {
        let current = control::read();
        let saved = (current & !control::STATUS != control::DEFAULT).then_some(current);
        if saved.is_some() {
            control::write(control::DEFAULT);
        }
        Self { saved }
    }
}

impl Drop for DefaultFloats {
    fn drop(&mut self) {
        if let Some(saved) = self.saved {
            control::write(saved);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use super::asm;

    /// MXCSR with every exception masked.
    pub const DEFAULT: usize = 0x1f80;
    /// The sticky exception flags, which affect no result.
    pub const STATUS: usize = 0x3f;

    pub fn read() -> usize {
        let mut value = 0u32;
        // SAFETY: this only stores the register in `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut value, options(nostack)) };
        value as usize
    }

    pub fn write(value: usize) {
        // SAFETY: the value is the default that Rust assumes, or what the host had set before calling us.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(value as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use super::asm;

    pub const DEFAULT: usize = 0;
    /// FPCR holds no status flags.
    pub const STATUS: usize = 0;

    pub fn read() -> usize {
        let value;
        // SAFETY: this only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack)) };
        value
    }

    pub fn write(value: usize) {
        // SAFETY: the value is the default that Rust assumes, or what the host had set before calling us.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}
