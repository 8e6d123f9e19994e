//! How much of the batch each caller has, so that one who asks for many sequences cannot keep others out.

use std::collections::HashMap;

use super::request::GroupId;

/// Counts sequences by group. A sequence with no group is a caller of its own.
#[derive(Default)]
pub struct Shares(HashMap<GroupId, usize>);

impl Shares {
    /// Counts one more, and returns how many of its group were counted before it.
    pub fn add(&mut self, group: Option<GroupId>) -> usize {
        let Some(group) = group else { return 0 };
        let share = self.0.entry(group).or_default();
        *share += 1;
        *share - 1
    }

    pub fn of(&self, group: Option<GroupId>) -> usize {
        group.and_then(|group| self.0.get(&group)).copied().unwrap_or(0)
    }

    /// Whether `group` could take a place from the largest, and still have no more than that one.
    pub fn is_owed_a_place(&self, group: Option<GroupId>) -> bool {
        let largest = self.0.values().copied().max().unwrap_or(0);
        self.of(group) + 2 <= largest
    }
}

impl FromIterator<Option<GroupId>> for Shares {
    fn from_iter<I: IntoIterator<Item = Option<GroupId>>>(groups: I) -> Self {
        let mut shares = Self::default();
        for group in groups {
            shares.add(group);
        }
        shares
    }
}
