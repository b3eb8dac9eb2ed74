//! Which of the resources that serve one name gets a request.

use super::prefix::hash;

/// What a resource with no weight makes the weights up to.
const WHOLE: u32 = 100;

/// The sides that may have a request, best first. They come by rank, each with a seed of its own and its weight.
///
/// It is rendezvous hashing, so all gateways agree on a `conversation`, and a new weight moves only as many as it must.
pub(crate) fn order<T>(mut sides: Vec<(T, u64, Option<u32>)>, conversation: impl FnOnce() -> u64) -> Vec<T> {
    let given = sides.iter().filter_map(|side| side.2).fold(0, u32::saturating_add);
    if let Some(first) = sides.iter_mut().find(|side| side.2.is_none()) {
        first.2 = Some(WHOLE.saturating_sub(given));
    }
    if sides.iter().any(|side| side.2 > Some(0)) {
        sides.retain(|side| side.2 > Some(0));
    } else {
        sides.truncate(1);
    }
    if sides.len() > 1 {
        let conversation = conversation();
        let delay = |&(_, seed, weight): &(T, u64, Option<u32>)| {
            -(hash((conversation, seed)) as f64 / u64::MAX as f64).ln() / f64::from(weight.unwrap_or(0))
        };
        sides.sort_by(|one, other| delay(one).total_cmp(&delay(other)));
    }
    sides.into_iter().map(|side| side.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ordered(weights: &[Option<u32>], conversation: u64) -> Vec<usize> {
        order(weights.iter().enumerate().map(|(side, &weight)| (side, hash(side), weight)).collect(), || conversation)
    }

    #[test]
    fn each_side_gets_its_share_and_one_with_no_weight_the_rest_of_100() {
        for (weights, percents) in [
            (&[Some(90), Some(10)][..], &[90, 10][..]),
            (&[None, Some(10), None], &[90, 10, 0]),
            (&[Some(1), Some(2), Some(1)], &[25, 50, 25]),
            (&[None, Some(150)], &[0, 100]),
            (&[None, None], &[100, 0]),
            (&[Some(0), Some(0)], &[100, 0]),
        ] {
            for (side, percent) in percents.iter().enumerate() {
                let count = (0..10_000).filter(|&conversation| ordered(weights, conversation)[0] == side).count();
                assert!(count.abs_diff(percent * 100) < 150, "{weights:?}: side {side} has {count}");
            }
        }
    }

    #[test]
    fn a_rising_weight_only_gains_conversations_and_a_weight_of_0_is_not_even_a_fallback() {
        for conversation in 0..1000 {
            assert!([0, 10, 50, 100].map(|weight| ordered(&[None, Some(weight)], conversation)[0]).is_sorted());
            assert_eq!(ordered(&[None, Some(0)], conversation), [0]);
        }
    }
}
