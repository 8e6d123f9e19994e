//! Callers who ask for many sequences share the batch with others.

use super::toy::{Toy, config, request};
use crate::engine::{GroupId, Request};

/// The id of the request that comes after the groups.
const NEWCOMER: u64 = 1000;

/// Adds 20 copies of `request`, with ids from 100 × `group`.
fn add_group(toy: &mut Toy, group: u64, request: &Request) {
    for id in 100 * group..100 * group + 20 {
        toy.add(id, Request { group: Some(GroupId(group)), ..request.clone() });
    }
}

fn step(toy: &mut Toy, steps: usize) {
    for _ in 0..steps {
        toy.step();
    }
}

#[test]
fn a_newcomer_runs_at_once_whether_a_group_holds_all_rows_or_all_pages() {
    for (output_rows, pages) in [(4, 100), (32, 6)] {
        for depth in [1, 4] {
            let mut config = config(64, output_rows, pages);
            config.limits.steps_in_flight = depth;
            let mut toy = Toy::new(config);
            add_group(&mut toy, 0, &request(3, 100));
            step(&mut toy, 3);
            // Its answer needs a second page, which the group must give up too.
            toy.add(NEWCOMER, request(30, 10));
            step(&mut toy, 10 + 2 * depth);
            assert_eq!(toy.tokens(NEWCOMER).len(), 10, "{output_rows} rows at depth {depth}");
        }
    }
}

#[test]
fn two_groups_get_half_of_the_batch_each_and_keep_it() {
    let mut toy = Toy::new(config(64, 8, 100));
    add_group(&mut toy, 0, &request(3, 100));
    step(&mut toy, 1);
    add_group(&mut toy, 1, &request(3, 100));
    step(&mut toy, 50);
    let tokens = [0, 100].map(|first| (first..first + 20).map(|id| toy.tokens(id).len()).sum::<usize>());
    assert_eq!((tokens, toy.scheduler.stats().preemptions), ([8 + 4 * 50, 4 * 50], 4));
}

#[test]
fn a_group_with_one_place_takes_turns() {
    let mut toy = Toy::new(config(64, 1, 100));
    add_group(&mut toy, 0, &request(3, 5));
    step(&mut toy, 1);
    toy.add(NEWCOMER, request(3, 5));
    step(&mut toy, 4 + 5 + 5);
    assert_eq!(toy.tokens(NEWCOMER).len(), 5);
}
