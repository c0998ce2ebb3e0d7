//! Finds which range a value is in, with few comparisons and a short longest path.
//!
//! The ranges are cut into *segments*. A segment has one usual target and a few single values that
//! go elsewhere, each picked out by an equality test; a binary search finds the segment. A lone
//! value then costs one instruction, where its two bounds would cost two.
//!
//! Think of a tree of height H as a ruler of length 2^H. A segment whose longest path is h needs an
//! aligned stretch of 2^h on it, in order. For each prefix of the ranges and each number of
//! comparisons, dynamic programming finds the shortest ruler, so targets with long code of their
//! own end up near the root.
//!
//! Where that code is too long for the kernel, segments take more single values each. The path
//! grows by that many tests, and the size nears one instruction a value.

use std::cmp::Reverse;

use super::graph::{Graph, Label};
use crate::insn::{Operand, Test};

/// The most equality tests in a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Chain(usize);

impl Chain {
    pub const SHORT: Chain = Chain(6);
    pub const LONGER: [Chain; 5] = [Chain(12), Chain(24), Chain(48), Chain(96), Chain(192)];
}

/// How many instructions it is worth adding to take one off the longest path.
pub const PATH_WEIGHT: usize = 3;

/// The most partitions kept for one prefix. Real filters stay below it.
const KEPT: usize = 64;

/// Heights this far below the greatest count as equal, so that a ruler fits in 64 bits.
const HEIGHT_SPREAD: u32 = 24;

/// Values that go to one place. No value between two ranges can occur.
#[derive(Clone, Copy)]
pub struct Range<T = Label> {
    pub first: u32,
    pub last: u32,
    pub target: T,
}

#[derive(Clone, Copy)]
struct Segment {
    start: usize,
    usual: Label,
    tests: usize,
    /// Its stretch of the ruler.
    width: u64,
}

/// A way of cutting a prefix of the ranges.
#[derive(Clone, Copy)]
struct Partition {
    /// One for each equality test, and one for each segment.
    cost: usize,
    length: u64,
    /// The last segment, and which partition of the ranges before it this one extends.
    last: Option<(Segment, usize)>,
}

/// The code that sends A to the target of its range, and how many instructions it has.
pub fn search(graph: &mut Graph, ranges: &[Range], chain: Chain) -> (Label, usize) {
    if chain == Chain::SHORT { fastest(graph, ranges) } else { compact(graph, ranges, chain) }
}

/// Makes each segment as long as it may be, and the tree above them even.
fn compact(graph: &mut Graph, mut ranges: &[Range], Chain(most): Chain) -> (Label, usize) {
    let (mut leaves, mut size) = (Vec::new(), 0);
    while !ranges.is_empty() {
        let reach = |usual: Label| {
            let exceptions = ranges.iter().enumerate().filter(|(_, range)| range.target != usual);
            let mut counted = exceptions.enumerate();
            let stop =
                counted.find(|&(tests, (_, range))| tests == most || range.first != range.last);
            (stop.map_or(ranges.len(), |(_, (end, _))| end), usual)
        };
        let reaches = ranges.iter().take(3).map(|range| reach(range.target));
        let (end, usual) = reaches.max_by_key(|&(end, _)| end).expect("a range is a segment");
        let (segment, rest) = ranges.split_at(end);
        size += 1 + segment.iter().filter(|range| range.target != usual).count();
        let code = chain(graph, segment, usual);
        leaves.push(Leaf { position: leaves.len() as u64, first: segment[0].first, code });
        ranges = rest;
    }
    (bisect(graph, &leaves), size - 1)
}

fn fastest(graph: &mut Graph, ranges: &[Range]) -> (Label, usize) {
    let greatest = ranges.iter().map(|range| graph.height(range.target)).max().unwrap_or(0);
    let floor = greatest.saturating_sub(HEIGHT_SPREAD);
    let mut partitions = vec![vec![Partition { cost: 0, length: 0, last: None }]];
    for end in 1..=ranges.len() {
        let segments = segments_ending(graph, &ranges[..end], floor);
        partitions.push(extend(&partitions, &segments));
    }
    let height = |partition: &Partition| partition.length.next_power_of_two().ilog2() as usize;
    let score = |partition: &&Partition| {
        (partition.cost + PATH_WEIGHT * height(partition), partition.length)
    };
    let best = partitions[ranges.len()].iter().min_by_key(score).expect("a partition");

    let (mut leaves, mut partition, mut end) = (Vec::new(), best, ranges.len());
    while let Some((Segment { start, usual, width, .. }, previous)) = partition.last {
        let code = chain(graph, &ranges[start..end], usual);
        leaves.push(Leaf { position: partition.length - width, first: ranges[start].first, code });
        (partition, end) = (&partitions[start][previous], start);
    }
    leaves.reverse();
    (bisect(graph, &leaves), best.cost - 1)
}

/// The segments that end where `ranges` does.
fn segments_ending(graph: &Graph, ranges: &[Range], floor: u32) -> Vec<Segment> {
    let (mut segments, mut tried, mut heights) = (Vec::new(), Vec::new(), Vec::new());
    for usual in ranges.iter().rev().take(3).map(|range| range.target) {
        if tried.contains(&usual) {
            continue;
        }
        tried.push(usual);
        heights.clear();
        for (start, range) in ranges.iter().enumerate().rev() {
            if range.target != usual {
                if range.first != range.last || heights.len() == Chain::SHORT.0 {
                    break;
                }
                heights.push(graph.height(range.target));
                heights.sort_unstable_by_key(|&height| Reverse(height));
            }
            let after = |next: u32, &height: &u32| 1 + next.max(height);
            let height = heights.iter().rfold(graph.height(usual), after);
            let width = 1 << height.saturating_sub(floor);
            segments.push(Segment { start, usual, tests: heights.len(), width });
        }
    }
    segments
}

/// The partitions that end in one of `segments`, and that no other beats in both cost and length.
fn extend(partitions: &[Vec<Partition>], segments: &[Segment]) -> Vec<Partition> {
    let cheapest = |segment: &Segment| partitions[segment.start][0].cost + segment.tests + 1;
    let lowest = segments.iter().map(cheapest).min().expect("a range is a segment");
    let mut by_cost = vec![Partition { cost: 0, length: u64::MAX, last: None }; KEPT];
    for &segment in segments {
        for (index, before) in partitions[segment.start].iter().enumerate() {
            let cost = before.cost + segment.tests + 1;
            let length =
                ((before.length + segment.width - 1) & !(segment.width - 1)) + segment.width;
            let slot = &mut by_cost[(cost - lowest).min(KEPT - 1)];
            if length < slot.length {
                *slot = Partition { cost, length, last: Some((segment, index)) };
            }
        }
    }
    let mut shortest = u64::MAX;
    by_cost.retain(|partition| {
        let is_shorter = partition.length < shortest;
        shortest = shortest.min(partition.length);
        is_shorter
    });
    by_cost.shrink_to_fit();
    by_cost
}

/// Tests first for the values with the longest code.
fn chain(graph: &mut Graph, ranges: &[Range], usual: Label) -> Label {
    let mut exceptions: Vec<_> = ranges.iter().filter(|range| range.target != usual).collect();
    exceptions.sort_by_key(|range| Reverse(graph.height(range.target)));
    exceptions.into_iter().rfold(usual, |next, range| {
        graph.branch(Test::Equal, Operand::Constant(range.first), range.target, next)
    })
}

struct Leaf {
    position: u64,
    first: u32,
    code: Label,
}

/// Splits where the ruler's coarsest mark between the leaves is.
fn bisect(graph: &mut Graph, leaves: &[Leaf]) -> Label {
    let [first, .., last] = leaves else { return leaves[0].code };
    let mark = 1 << (first.position ^ last.position).ilog2();
    let (lower, upper) = leaves.split_at(leaves.partition_point(|leaf| leaf.position & mark == 0));
    let (below, above) = (bisect(graph, lower), bisect(graph, upper));
    graph.branch(Test::AtLeast, Operand::Constant(upper[0].first), above, below)
}
