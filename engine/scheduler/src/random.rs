//! The random number of each sample.

/// A number in `[0, 1)` that depends on nothing else, so a sequence samples the same tokens however it is scheduled.
pub(crate) fn uniform(seed: u64, position: usize) -> f64 {
    // The finaliser of SplitMix64. The seed is mixed first, or nearby seeds would share a stream at an offset.
    let mix = |mut bits: u64| {
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    };
    let bits = mix(mix(seed).wrapping_add((position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::uniform;

    #[test]
    fn samples_are_even_across_seeds_and_across_positions() {
        for sample_token in [|index| uniform(index as u64, 5), |index| uniform(0, index)] {
            let mut tenths = [0; 10];
            (0..10_000).for_each(|index| tenths[(sample_token(index) * 10.0) as usize] += 1);
            assert!(tenths.iter().all(|count| (900..1100).contains(count)), "{tenths:?}");
        }
    }
}
