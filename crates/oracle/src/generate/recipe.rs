//! The seeds that a program is made from, and the whole program that they make.

use fastrand::Rng;
use proptest::prelude::*;

use super::builder::{Builder, Function, Idiom, Label};
use super::declarations::{PROGRAM, maps};
use super::statements::{IDIOMS, lookup};
use super::{calls, costly_calls, pointers};
use crate::image::{Context, Image, Program};
use crate::isa::{Op, Order};

/// What a program is made from.
#[derive(Clone, Debug)]
pub struct Recipe {
    /// Picks the program's type, its instruction set, the idioms that it favours and its inputs.
    pub style: u64,
    /// One seed for each idiom.
    pub steps: Vec<u64>,
}

const MAX_STEPS: usize = 40;

impl Recipe {
    /// The recipe that a campaign knows by this number.
    pub fn numbered(number: u64) -> Self {
        let mut rng = Rng::with_seed(number);
        let count = rng.usize(1..MAX_STEPS);
        Self { style: rng.u64(..), steps: (0..count).map(|_| rng.u64(..)).collect() }
    }

    /// Recipes for proptest.
    pub fn strategy() -> impl Strategy<Value = Self> {
        let seed = || any::<u64>().no_shrink();
        (seed(), prop::collection::vec(seed(), 1..MAX_STEPS))
            .prop_map(|(style, steps)| Self { style, steps })
    }

    fn program_around(&self, middle: Idiom) -> Program {
        let context = if self.style.is_multiple_of(3) { Context::Skb } else { Context::Xdp };
        Program {
            name: PROGRAM.into(),
            context,
            code: Builder::new(self, context, &[]).program(middle),
        }
    }

    /// The program. It is an XDP program unless `style` is a multiple of three.
    pub fn program(&self) -> Program {
        self.program_around(|_| {})
    }

    /// The same, with a tail call half way through if it is an XDP program.
    pub fn program_with_tail_call(&self) -> Program {
        self.program_around(calls::tail_call)
    }

    /// A tc, XDP or tracing program that is rich in the calls that can be replaced. It needs `maps_with_page`.
    pub fn program_of_costly_calls(&self) -> Program {
        let context = [Context::Skb, Context::Xdp, Context::Memory][self.style as usize % 3];
        let code =
            Builder::new(self, context, costly_calls::IDIOMS).program(costly_calls::direct_store);
        Program { name: PROGRAM.into(), context, code }
    }

    /// The program and its maps, for a machine of the given byte order.
    pub fn image(&self, order: Order) -> Image {
        Image { order, maps: maps(), programs: vec![self.program()], ..Image::default() }
    }
}

impl Builder {
    fn new(recipe: &Recipe, context: Context, more: &[(u32, Idiom)]) -> Self {
        let mut rng = Rng::with_seed(recipe.style);
        // Leaving idioms out and favouring others makes the rest meet more often.
        let rows = IDIOMS.iter().chain(more);
        let idioms = rows.map(|row| (row.0 * [0, 1, 1, 6][rng.usize(..4)], row.1)).collect();
        Self {
            context,
            newest_isa: rng.u8(..8) == 0,
            narrow_percent: [0, 30, 30, 70][rng.usize(..4)],
            modest: rng.u8(..5) < 2,
            function: Function::new(0, Label(0)),
            finished: Vec::new(),
            results: 0,
            decisions: 0,
            steps: recipe.steps.clone().into_iter(),
            idioms,
            labels: vec![None],
            rng,
        }
    }

    fn program(mut self, middle: Idiom) -> Vec<Op> {
        if self.context != Context::Memory {
            self.keep_context(1);
        }
        if self.chance(50) {
            self.idiom(lookup);
        }
        if self.chance(70) {
            self.idiom(pointers::packet);
        }
        self.statements(self.steps.len() / 2);
        self.idiom(middle);
        self.statements(usize::MAX);
        self.finish_function();
        let mut places = vec![0; self.labels.len()];
        let mut code = Vec::new();
        for op in self.function.code.into_iter().chain(self.finished.into_iter().flatten()) {
            match op {
                Op::Kfunc(label) => places[label as usize] = code.len(),
                _ => code.push(op),
            }
        }
        code.iter_mut().filter_map(Op::target_mut).for_each(|target| *target = places[*target]);
        code
    }
}
