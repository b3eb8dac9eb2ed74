//! E4M3, which has no infinity. Its NaN has every bit set.

const NAN: u8 = 0x7f;

pub fn widen(code: u8) -> f32 {
    // In these places an f32 is the same number over 2^120, subnormal or not.
    let moved = f32::from_bits(u32::from(code & 0x80) << 24 | u32::from(code & 0x7f) << 20);
    if code & NAN == NAN { f32::NAN } else { (f64::from(moved) * 2f64.powi(120)) as f32 }
}

/// `.rn.satfinite`
pub fn narrow(value: f32) -> u8 {
    if value.is_nan() {
        return NAN;
    }
    let magnitude = value.abs().min(widen(NAN - 1));
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let eighths = (magnitude * 2f32.powi(3 - exponent)).round_ties_even() as i32;
    (8 * (exponent + 6) + eighths) as u8 | u8::from(value.is_sign_negative()) << 7
}
