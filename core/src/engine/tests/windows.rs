//! Pools with a sliding window.

use super::toy::{Toy, config, request};
use crate::TokenId;
use crate::graph::CachePool;

fn toy(windows: &[Option<usize>], pages: &[usize]) -> Toy {
    let mut config = config(256, 4, 0);
    config.pools = windows.iter().map(|&window| CachePool { window }).collect();
    config.limits.pages = pages.into();
    config.limits.steps_in_flight = 4;
    Toy::new(config)
}

#[test]
fn a_windowed_pool_holds_no_more_at_ten_windows_than_at_two() {
    for window in [40, 64, 100, 512] {
        let peak = |prompt: usize, answer: usize| {
            let mut toy = toy(&[Some(window)], &[1000]);
            toy.add(0, request(prompt, answer));
            toy.finish();
            assert_eq!(toy.tokens(0).len(), answer);
            toy.submitted.iter().map(|(step, _)| step.spans[0].leases[0].pages.len()).max().unwrap()
        };
        let at_two = peak(2 * window, 1);
        assert!(peak(10 * window, 1) <= at_two && peak(1, 10 * window) <= at_two, "window {window}");
    }
}

#[test]
fn a_hit_is_the_longest_prefix_that_every_pool_can_serve() {
    // The small windowed pool keeps only the end of the first prompt.
    for (window_pages, shared, reused) in [(100, 300, 288), (100, 100, 96), (4, 300, 288), (4, 100, 0)] {
        let mut toy = toy(&[None, Some(40)], &[100, window_pages]);
        toy.add(0, request(300, 1));
        toy.finish();
        let mut second = request(shared, 1);
        second.prompt.extend([TokenId(9); 5]);
        toy.add(1, second);
        toy.finish();
        assert_eq!(toy.reused(1), reused, "{window_pages} pages, {shared} tokens shared");
    }
}
