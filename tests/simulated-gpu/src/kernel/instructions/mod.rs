//! What each instruction means, after NVIDIA's "Parallel Thread Execution ISA".

/// Evaluates `$body` with `$T` as the Rust type that the PTX type `$kind` names.
macro_rules! with_type {
    ($kind:expr, $T:ident in integers => $body:expr) => {
        with_type!($kind, $T => $body; "b16" | "u16": u16, "b32" | "u32": u32, "b64" | "u64": u64,
            "s16": i16, "s32": i32, "s64": i64)
    };
    ($kind:expr, $T:ident in all_integers => $body:expr) => {
        with_type!($kind, $T => $body; "u8": u8, "u16": u16, "u32": u32, "u64": u64,
            "s8": i8, "s16": i16, "s32": i32, "s64": i64)
    };
    ($kind:expr, $T:ident in reals => $body:expr) => {
        with_type!($kind, $T => $body; "f16": half::f16, "bf16": half::bf16, "f32": f32, "f64": f64)
    };
    // For instructions that move bits without looking at them.
    ($kind:expr, $T:ident in bits => $body:expr) => {
        with_type!($kind, $T => $body; "b64" | "u64" | "s64" | "f64": u64,
            "pred" | "b16" | "u16" | "s16" | "b32" | "u32" | "s32" | "f32": u32)
    };
    ($kind:expr, $T:ident => $body:expr; $($($name:literal)|+: $rust:ty),+) => {
        match $kind {
            $($($name)|+ => {
                type $T = $rust;
                $body
            })+
            _ => None,
        }
    };
}

mod atomic;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod fp8;
mod integer;
mod movement;
mod real;
mod rounding;
mod tensor;
mod wgmma;

pub use self::{rounding::Real, wgmma::WgmmaReads};
use super::{Action, decoder::Decoder};

pub fn translate(name: &str, d: &mut Decoder) -> Option<Action> {
    match name {
        "bra" | "ret" | "exit" | "trap" | "bar" | "barrier" | "membar" | "fence" | "prefetch" | "griddepcontrol" => {
            control::translate(name, d)
        }
        "setmaxnreg" => control::setmaxnreg(d),
        "mov" => movement::mov(d),
        "cvta" => movement::cvta(d),
        "ld" | "ldu" => movement::ld(d),
        "st" => movement::st(d),
        "cp" => movement::cp_async(d),
        "atom" | "red" => atomic::translate(name, d),
        "cvt" => convert::cvt(d),
        "setp" => compare::setp(d),
        "selp" => compare::selp(d),
        "shfl" => collective::shfl(d),
        "vote" => collective::vote(d),
        "match" => collective::match_any(d),
        "redux" => collective::redux(d),
        "activemask" => collective::activemask(d),
        "mma" => tensor::mma(d),
        "wgmma" => wgmma::translate(d),
        "ldmatrix" => tensor::ldmatrix(d),
        "movmatrix" => tensor::movmatrix(d),
        "and" | "or" | "xor" | "not" | "shl" | "shr" | "shf" | "lop3" | "prmt" | "bfe" | "bfi" | "bfind" | "brev"
        | "clz" | "popc" => bits::translate(name, d),
        _ => match d.kind()? {
            kind @ ("f16" | "f16x2" | "bf16" | "bf16x2" | "f32" | "f64") => real::translate(name, kind, d),
            kind => integer::translate(name, kind, d),
        },
    }
}
