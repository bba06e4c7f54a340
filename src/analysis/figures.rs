//! The arithmetic that the analyses share: sums, means and percentiles of times, and the units of tables.

use crate::model::Nanos;

pub fn micros(nanos: Nanos) -> f64 {
    nanos as f64 / 1e3
}

/// Rounds to seven digits. None for the result of a division by zero.
pub fn rounded(value: f64) -> Option<f64> {
    if value.is_finite() { format!("{value:.6e}").parse().ok() } else { None }
}

pub fn percent(part: f64, whole: f64) -> Option<f64> {
    rounded(100.0 * part / whole)
}

/// The sum saturates, since a damaged input may hold times whose sum overflows.
pub fn total(values: impl IntoIterator<Item = Nanos>) -> Nanos {
    values.into_iter().fold(0, Nanos::saturating_add)
}

pub fn median(values: impl IntoIterator<Item = i64>) -> Option<i64> {
    Sample::from_iter(values).median()
}

/// That of a sample. None for fewer than two values.
pub fn standard_deviation(values: &[f64]) -> Option<f64> {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (values.len() > 1).then(|| (squares / (count - 1.0)).sqrt())
}

/// Times, in ascending order.
#[derive(Default)]
pub struct Sample(Vec<Nanos>);

impl FromIterator<Nanos> for Sample {
    fn from_iter<I: IntoIterator<Item = Nanos>>(values: I) -> Sample {
        let mut values = Vec::from_iter(values);
        values.sort_unstable();
        Sample(values)
    }
}

impl Sample {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn sum(&self) -> Nanos {
        total(self.0.iter().copied())
    }

    pub fn mean(&self) -> Option<Nanos> {
        (!self.0.is_empty()).then(|| (self.sum() as f64 / self.0.len() as f64).round() as Nanos)
    }

    /// By nearest rank, so it is always one of the values.
    pub fn percentile(&self, percent: usize) -> Option<Nanos> {
        self.0.get((self.0.len() * percent).div_ceil(100).saturating_sub(1)).copied()
    }

    pub fn min(&self) -> Option<Nanos> {
        self.0.first().copied()
    }

    pub fn median(&self) -> Option<Nanos> {
        self.percentile(50)
    }

    pub fn max(&self) -> Option<Nanos> {
        self.0.last().copied()
    }
}

/// The mean of more times than are worth keeping.
#[derive(Default)]
pub struct Mean {
    count: f64,
    sum: f64,
}

impl Mean {
    /// A time that is unknown doesn't count.
    pub fn add(&mut self, nanos: Option<Nanos>) {
        if let Some(nanos) = nanos {
            self.count += 1.0;
            self.sum += nanos as f64;
        }
    }

    pub fn micros(&self) -> Option<f64> {
        (self.count > 0.0).then(|| micros((self.sum / self.count).round() as Nanos))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_one_of_the_values() {
        let sample = Sample::from_iter([40, 10, 30, 20]);
        assert_eq!([0, 50, 51, 99].map(|percent| sample.percentile(percent).unwrap()), [10, 20, 30, 40]);
        assert_eq!(Sample::default().median(), None);
    }
}
