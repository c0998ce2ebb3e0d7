//! Random programs that verifiers accept, made of the idioms that compilers emit.
//!
//! A [`Recipe`] is a list of seeds, one for each idiom. Every list makes a valid program, so
//! proptest shrinks a failure by dropping seeds, and [`shrink`] then drops single instructions.

mod arithmetic;
mod builder;
mod bytewise;
pub mod c;
mod calls;
mod control;
mod dispatcher;
mod inputs;
mod links;
mod memory;
mod object;
mod place;
mod pointers;
mod shrink;
mod state;
mod windows;

use proptest::prelude::*;

use crate::image::{Context, Image, MapKind, MapSpec, Program};
use crate::isa::Order;
use builder::Builder;
pub use dispatcher::dispatcher;
pub use inputs::{Input, inputs};
pub use object::object;
pub use shrink::shrink;
pub use windows::windows;

/// The name of the one program in a generated image.
pub const PROGRAM: &str = "generated";

// The indices of the maps.
const DATA: u32 = 0;
const RESULTS: u32 = 1;
const ARRAY: u32 = 2;
const HASH: u32 = 3;
const PAIRS: u32 = 4;
const RING: u32 = 5;
/// The index of the program array.
pub const JUMPS: u32 = 6;
const SETTINGS: u32 = 7;

/// The maps of every generated program.
pub fn maps() -> Vec<MapSpec> {
    vec![
        MapSpec::new(".data", MapKind::Array, 64, 1),
        MapSpec::new(".bss", MapKind::Array, 512, 1),
        MapSpec::new("array", MapKind::Array, 48, 4),
        MapSpec::new("hash", MapKind::Hash, 16, 64),
        MapSpec { key_size: 12, ..MapSpec::new("pairs", MapKind::Hash, 8, 64) },
        MapSpec { key_size: 0, ..MapSpec::new("ring", MapKind::Stream, 0, 4096) },
        MapSpec::new("jumps", MapKind::Programs, 4, 2),
        MapSpec::new(".rodata", MapKind::Array, 32, 1),
    ]
}

type Idiom = fn(&mut Builder);

/// Each idiom with its weight.
const IDIOMS: &[(u32, Idiom)] = &[
    (10, arithmetic::operation),
    (4, arithmetic::constant),
    (5, arithmetic::copy),
    (6, arithmetic::shift_pair),
    (6, arithmetic::mask),
    (4, arithmetic::constant_operand),
    (4, arithmetic::through_temporary),
    (2, arithmetic::swap),
    (1, arithmetic::power_of_two),
    (3, arithmetic::relay),
    (2, memory::clear),
    (8, memory::load),
    (8, memory::store),
    (5, memory::spill),
    (5, memory::fill),
    (4, memory::constant_stores),
    (3, memory::read_modify_write),
    (1, memory::atomic),
    (2, memory::context_field),
    (2, memory::settings),
    (6, memory::observe),
    (5, bytewise::load),
    (5, bytewise::store),
    (5, bytewise::copy),
    (3, pointers::packet),
    (4, pointers::derive),
    (2, pointers::select),
    (5, pointers::indexed),
    (6, control::branch),
    (3, control::escape),
    (3, control::flag_then_branch),
    (2, control::repeated_test),
    (3, control::repeated_tail),
    (3, control::error_code),
    (2, control::choice),
    (3, control::chosen_operand),
    (4, control::bounded_loop),
    (4, calls::lookup),
    (3, calls::update),
    (3, calls::buffer_helper),
    (2, calls::early_address),
    (2, links::guarded_size),
    (2, calls::plain_helper),
    (3, calls::subprogram),
    (2, calls::probe_read),
    (2, calls::tail_call),
];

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
        let mut rng = fastrand::Rng::with_seed(number);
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
        Program { name: PROGRAM.into(), context, code: Builder::new(self, context).program(middle) }
    }

    /// The program. It is an XDP program unless `style` is a multiple of three.
    pub fn program(&self) -> Program {
        self.program_around(|_| {})
    }

    /// The same, with a tail call half way through if it is an XDP program.
    pub fn program_with_tail_call(&self) -> Program {
        self.program_around(calls::tail_call)
    }

    /// The program and its maps, for a machine of the given byte order.
    pub fn image(&self, order: Order) -> Image {
        Image { order, maps: maps(), programs: vec![self.program()] }
    }
}
