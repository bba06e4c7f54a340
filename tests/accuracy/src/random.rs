//! Seeded random numbers.

use std::ops::Range;

pub struct Random(fastrand::Rng);

impl Random {
    /// The same key always gives the same numbers.
    pub fn new(key: &[u64]) -> Random {
        let seed = key.iter().fold(0, |state, word| fastrand::Rng::with_seed(state ^ word).u64(..));
        Random(fastrand::Rng::with_seed(seed))
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    pub fn index(&mut self, range: Range<usize>) -> usize {
        self.0.usize(range)
    }

    pub fn uniform(&mut self, range: Range<f64>) -> f64 {
        range.start + (range.end - range.start) * self.0.f64()
    }

    /// Each order of magnitude is equally likely.
    pub fn log_uniform(&mut self, range: Range<f64>) -> f64 {
        self.uniform(range.start.ln()..range.end.ln()).exp()
    }

    /// A factor around 1 with this standard deviation. As with real durations, its longer tail is above 1.
    pub fn noise(&mut self, deviation: f64) -> f64 {
        let exponential = -(1.0 - self.0.f64()).ln() - 1.0;
        let symmetric = self.uniform(-1.0..1.0) * 3f64.sqrt();
        1.0 + deviation * (0.6 * exponential + 0.8 * symmetric)
    }

    /// None if there are no choices.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> Option<T> {
        self.0.choice(choices).cloned()
    }

    /// Each choice comes with its weight.
    pub fn weighted<T: Copy>(&mut self, choices: &[(T, usize)]) -> T {
        let mut left = self.index(0..choices.iter().map(|(_, weight)| weight).sum());
        for &(choice, weight) in choices {
            if left < weight {
                return choice;
            }
            left -= weight;
        }
        unreachable!("the number is below the sum of the weights")
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.0.shuffle(items);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_has_a_mean_of_one_and_the_deviation_that_was_asked_for() {
        let mut random = Random::new(&[1]);
        let factors: Vec<f64> = (0..20_000).map(|_| random.noise(0.1)).collect();
        let mean = factors.iter().sum::<f64>() / 20_000.0;
        let variance = factors.iter().map(|factor| (factor - mean).powi(2)).sum::<f64>() / 20_000.0;
        assert!((mean - 1.0).abs() < 0.005, "{mean}");
        assert!((variance.sqrt() - 0.1).abs() < 0.005, "{variance}");
    }
}
