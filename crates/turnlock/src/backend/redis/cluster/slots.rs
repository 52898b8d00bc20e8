//! The slots of one shard, as its primary lists them in `CLUSTER NODES`.
//!
//! If the slot that has the shard's epoch moves, the shard starts another. That costs a wait only on a node that is young
//! or was ever flushed.

use std::ops::RangeInclusive;

use crate::backend::redis::keys::SLOTS;

#[derive(Default)]
pub(in crate::backend::redis) struct OwnSlots {
    ranges: Vec<RangeInclusive<u16>>,
    leaving: Vec<u16>,
    pub(in crate::backend::redis) arriving: Vec<u16>,
}

impl OwnSlots {
    /// The slots follow eight other fields, as `7`, `7-9`, `[7->-TARGET]` or `[7-<-SOURCE]`.
    pub(in crate::backend::redis) fn of(nodes: &str) -> Self {
        let own = nodes.lines().find(|line| line.split(' ').nth(2).is_some_and(|it| it.contains("myself")));
        let slot = |text: &str| text.trim_start_matches('[').parse().ok().filter(|slot| *slot < SLOTS);
        let mut slots = Self::default();
        for word in own.unwrap_or_default().split(' ').skip(8).take(2 * usize::from(SLOTS)) {
            let (first, rest) = word.split_once('-').unwrap_or((word, word));
            match (slot(first), slot(rest)) {
                (Some(first), Some(last)) => slots.ranges.push(first..=last),
                (Some(first), None) if rest.starts_with('>') => slots.leaving.push(first),
                (Some(first), None) => slots.arriving.push(first),
                (None, _) => {}
            }
        }
        slots.ranges.sort_by_key(|range| *range.start());
        slots
    }

    pub(in crate::backend::redis) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(in crate::backend::redis) fn has(&self, slot: u16) -> bool {
        let range = self.ranges.get(self.ranges.partition_point(|range| *range.end() < slot));
        range.is_some_and(|range| range.contains(&slot))
    }

    /// The slot whose store has the shard's epoch. Resharding moves slots in rising order, so the lowest would change
    /// with each move. This takes the first in a fixed order that jumps about.
    pub(in crate::backend::redis) fn home(&self) -> Option<u16> {
        // The step is odd, so it reaches every slot.
        let mut order = (1..=SLOTS).map(|turn| turn.wrapping_mul(10_125) % SLOTS);
        order.find(|slot| self.has(*slot) && !self.leaving.contains(slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_home_is_a_slot_that_stays() {
        let slots = |list| {
            OwnSlots::of(&format!(
                "a :1 master - 0 0 1 connected 1\nb :2 myself,master - 0 0 2 connected{list}"
            ))
        };
        let moving = slots(" 7 10000-10200 [10125->-a] [3-<-a]");
        assert_eq!([1, 3, 7, 10_125].map(|slot| moving.has(slot)), [false, false, true, true]);
        assert!(
            moving.home().is_some_and(|home| home != 10_125 && moving.has(home)) && moving.arriving == [3]
        );
        assert_eq!([" 0-16383", " 0", ""].map(|list| slots(list).home()), [Some(10_125), Some(0), None]);
    }
}
