//! `cvt`

use half::f16;

use super::{
    fp8,
    rounding::{Real, Rounding, flush, saturate},
};
use crate::{
    kernel::{Action, decoder::Decoder},
    simd::{narrow_bf16, widen_bf16},
};

pub fn cvt(d: &mut Decoder) -> Option<Action> {
    let (from, to) = (d.kind()?, d.kind()?);
    let is_integer = |kind: &str| kind.starts_with(['u', 's']);
    match (is_integer(to), is_integer(from)) {
        (true, true) => between_integers(to, from, d),
        (true, false) => to_integer(to, from, d),
        (false, true) => from_integer(to, from, d),
        (false, false) => between_reals(to, from, d),
    }
}

fn between_integers(to: &str, from: &str, d: &mut Decoder) -> Option<Action> {
    if d.has("sat") {
        let (least, most) = with_type!(to, T in all_integers => Some((i128::from(T::MIN), i128::from(T::MAX))))?;
        return with_type!(from, F in all_integers => d.unary(move |a: F| i128::from(a).clamp(least, most) as u64));
    }
    with_type!(to, T in all_integers => with_type!(from, F in all_integers => d.unary(|a: F| a as T)))
}

/// Always saturates, as `as` does.
fn to_integer(to: &str, from: &str, d: &mut Decoder) -> Option<Action> {
    let rounding = Rounding::take_integral(d)?;
    d.has("sat");
    d.has("ftz");
    with_type!(to, T in all_integers => with_type!(from, F in reals => {
        d.unary(move |a: F| rounding.to_integer(a.widen()) as T)
    }))
}

fn from_integer(to: &str, from: &str, d: &mut Decoder) -> Option<Action> {
    match (to, Rounding::take(d)) {
        ("f32", Rounding::Nearest) => with_type!(from, F in all_integers => d.unary(|a: F| a as f32)),
        (_, rounding) => with_type!(to, T in reals => with_type!(from, F in all_integers => {
            d.unary(move |a: F| rounding.to_real::<T>(a as f64))
        })),
    }
}

fn between_reals(to: &str, from: &str, d: &mut Decoder) -> Option<Action> {
    let (integral, rounding) = (Rounding::take_integral(d), Rounding::take(d));
    let (flushes, saturates) = (d.has("ftz"), d.has("sat"));
    let is_plain = integral.is_none() && rounding == Rounding::Nearest && !saturates;
    match (to, from) {
        ("f32", "f16") if is_plain => d.unary(f16::to_f32),
        ("f32", "bf16") if is_plain => d.unary(widen_bf16),
        ("f16", "f32") if is_plain => d.unary(f16::from_f32),
        ("bf16", "f32") if is_plain => d.unary(narrow_bf16),
        ("f16x2", "f32") if is_plain => d.binary(|high, low| [f16::from_f32(low), f16::from_f32(high)]),
        ("bf16x2", "f32") if is_plain => d.binary(|high, low| [narrow_bf16(low), narrow_bf16(high)]),
        ("e4m3x2", "f32") if is_plain && d.has("satfinite") => {
            d.binary(|high, low| u16::from_le_bytes([low, high].map(fp8::narrow)))
        }
        ("f32", "f32") if is_plain && flushes => d.unary(flush),
        _ => with_type!(to, T in reals => with_type!(from, F in reals => d.unary(move |a: F| {
            let value = integral.map_or(a.widen(), |integral| integral.to_integer(a.widen()));
            rounding.to_real::<T>(if saturates { saturate(value) } else { value })
        }))),
    }
}
