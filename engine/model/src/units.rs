//! Bytes, tokens and blocks are different types, so that one cannot be read as another.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Mul, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How many tokens one block of the KV cache holds.
pub const BLOCK_TOKENS: usize = 16;

/// An amount of memory or disk. Its arithmetic saturates, so an absurd size stays absurd and never wraps round to fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(pub u64);

/// A number of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Tokens(pub usize);

/// A number of KV blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Blocks(pub usize);

impl Tokens {
    /// The blocks that it takes to hold these tokens.
    pub const fn blocks(self) -> Blocks {
        Blocks(self.0.div_ceil(BLOCK_TOKENS))
    }
}

impl Blocks {
    /// The tokens that these blocks hold when full.
    pub const fn tokens(self) -> Tokens {
        Tokens(self.0 * BLOCK_TOKENS)
    }
}

impl Bytes {
    /// `count` kibibytes.
    pub const fn kib(count: u64) -> Self {
        Self(count << 10)
    }

    /// `count` mebibytes.
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    /// The next multiple of `step`.
    pub fn rounded_up(self, step: Self) -> Self {
        Self(self.0.div_ceil(step.0).saturating_mul(step.0))
    }

    /// As a Kubernetes quantity, rounded up to whole mebibytes: `768Mi`.
    pub fn quantity(self) -> String {
        format!("{}Mi", self.0.div_ceil(1 << 20))
    }

    /// As a length in memory.
    pub fn as_usize(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<usize> for Bytes {
    type Output = Self;
    fn mul(self, count: usize) -> Self {
        Self(self.0.saturating_mul(count as u64))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self(0), Add::add)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scaled = |shift: u32| self.0 as f64 / (1u64 << shift) as f64;
        f.pad(&match self.0.checked_ilog2().unwrap_or(0) {
            0..10 => format!("{} B", self.0),
            10..20 => format!("{:.1} KiB", scaled(10)),
            20..30 => format!("{:.1} MiB", scaled(20)),
            30..40 => format!("{:.2} GiB", scaled(30)),
            _ => format!("{:.2} TiB", scaled(40)),
        })
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&grouped(self.0))
    }
}

/// A count with its thousands set apart: `134,902`.
pub fn grouped(count: usize) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// Why some text is not an amount of memory.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseBytesError {
    /// It is not a Kubernetes quantity.
    #[error("{0:?} is not a size: write a Kubernetes quantity, such as 22Gi, 23.68Gi or 500M")]
    Malformed(String),
    /// It is zero.
    #[error("a size cannot be zero")]
    Zero,
    /// It is so small that its unit must be missing or mistaken.
    #[error("{0:?} is less than 1Mi: give it a unit such as Mi or Gi")]
    NeedsUnit(String),
    /// It passes 64 bits.
    #[error("{0:?} is more than any machine has")]
    TooLarge(String),
}

const UNITS: [(&str, f64); 13] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

impl FromStr for Bytes {
    type Err = ParseBytesError;

    /// Reads a Kubernetes quantity. Anything below 1Mi is refused: `16` and `500m` are slips, not budgets.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let trimmed = text.trim();
        let (number, unit) = UNITS
            .iter()
            .find_map(|(suffix, unit)| Some((trimmed.strip_suffix(suffix)?, *unit)))
            .unwrap_or((trimmed, 1.0));
        let number = number.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
        match number.ok_or_else(|| ParseBytesError::Malformed(text.into()))? * unit {
            0.0 => Err(ParseBytesError::Zero),
            bytes if bytes < Self::mib(1).0 as f64 => Err(ParseBytesError::NeedsUnit(text.into())),
            bytes if bytes >= u64::MAX as f64 => Err(ParseBytesError::TooLarge(text.into())),
            bytes => Ok(Self(bytes.round() as u64)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_mean_what_kubernetes_means() {
        for (text, bytes) in [
            ("22Gi", 23_622_320_128),
            ("23.68Gi", 25_426_206_392),
            ("500M", 500_000_000),
            ("2e9", 2_000_000_000),
            ("805306368", 805_306_368),
            ("25426206392320m", 25_426_206_392),
        ] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
    }

    #[test]
    fn slips_are_refused_by_kind() {
        assert_eq!("0Gi".parse::<Bytes>(), Err(ParseBytesError::Zero));
        for text in ["16", "24576", "500m"] {
            assert_eq!(text.parse::<Bytes>(), Err(ParseBytesError::NeedsUnit(text.into())));
        }
        for text in ["", "Gi", "22GB", "22gi", "-1Gi", "NaNGi", "inf", "1,5Gi"] {
            assert_eq!(text.parse::<Bytes>(), Err(ParseBytesError::Malformed(text.into())));
        }
        assert_eq!("99Ei".parse::<Bytes>(), Err(ParseBytesError::TooLarge("99Ei".into())));
    }

    #[test]
    fn figures_read_well() {
        assert_eq!(Bytes(25_426_206_392).to_string(), "23.68 GiB");
        assert_eq!(Bytes(0).to_string(), "0 B");
        assert_eq!((Bytes::mib(767) + Bytes(1)).quantity(), "768Mi");
        assert_eq!(Tokens(1_034_002).to_string(), "1,034,002");
    }
}
