//! Lists of numbers, as settings and options have them.

use std::ops::RangeInclusive;

/// Numbers and ranges, such as `0,4-7`.
#[derive(Clone)]
pub struct Numbers(Vec<RangeInclusive<u32>>);

impl Numbers {
    pub fn parse(text: &str) -> Option<Numbers> {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|range: &RangeInclusive<u32>| !range.is_empty())
        };
        let ranges = if text == "all" { Some(vec![0..=u32::MAX]) } else { text.split(',').map(range).collect() };
        ranges.map(Numbers)
    }

    pub fn has(&self, number: u32) -> bool {
        self.0.iter().any(|range| range.contains(&number))
    }
}
