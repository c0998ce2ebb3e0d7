//! What each series of Linux can do. What a rewrite must avoid because of that is in [`crate::quirks`].

use crate::KernelVersion;

/// The series with long-term support, whose later releases get backports.
const LONG_TERM: [(u16, u16); 6] = [(5, 10), (5, 15), (6, 1), (6, 6), (6, 12), (6, 18)];

macro_rules! abilities {
    ($($(#[$doc:meta])* $name:ident $first:tt $(backported $oldest:tt)?,)*) => {
        /// Something that kernels do from some version on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Ability { $($(#[$doc])* $name,)* }

        /// The first series, and then the oldest long-term one that has a backport, if any does.
        const VERSIONS: &[&[(u16, u16)]] = &[$(&[$first $(, $oldest)?],)*];
    };
}

abilities! {
    /// The ISA has `<` and `<=` beside `>` and `>=`.
    LessThan (4, 14),
    /// `find_equal_scalars`: a move links two registers. By then bounded numbers are spilled too, and
    /// have bounds at 32 bits, which completes what [`crate::analysis`] credits a verifier with.
    LinkedRegisters (5, 10),
    /// `check_stack_write_fixed_off`: a store of under eight bytes can be a spill.
    NarrowSpills (5, 16) backported (5, 10),
    /// `__reg64_bound_u32`: a range that starts at zero carries over from 64 bits to 32.
    LowBoundsFromZero (5, 16) backported (5, 10),
    /// `check_stack_write_fixed_off`: a stored immediate is a spill.
    StoredImmediates (6, 3) backported (5, 10),
    /// `visit_insn`: the instruction after a `goto` is no place for a checkpoint of itself.
    FewerPrunePoints (6, 2) backported (6, 1),
    /// `check_stack_range_initialized`: a spilled pointer to the kernel's own structures is forgotten in a helper's buffer, as others are.
    LentPointers (6, 2) backported (6, 1),
    /// `check_stack_read_fixed_off`: with `CAP_PERFMON`, stack that was never written may be read.
    UnsetStack (6, 4) backported (5, 10),
    /// `regsafe`: pointers are compared by what their ids mean, and not by the ids themselves.
    MappedIds (6, 3),
    /// `process_iter_next_call`: there are iterators.
    Iterators (6, 4),
    /// `do_check`: an immediate can be stored to the context.
    ContextImmediates (6, 4),
    /// `check_alu_op`: a 32-bit move of a number that fits links the two registers.
    NarrowLinks (6, 5),
    /// `regsafe`: states differ if their precise numbers are linked differently.
    ComparedLinks (6, 5),
    /// `backtrack_insn`: precision is followed through calls, where before all became precise.
    PrecisionAcrossCalls (6, 5),
    /// ISA v4: sign-extending moves and loads, `bswap` and `gotol`.
    IsaV4 (6, 6),
    /// `check_cond_jmp_op`: pointers into a packet may be compared without `CAP_PERFMON`.
    ComparedPackets (6, 6) backported (6, 1),
    /// `push_callback_call`: a callback is walked until its states converge, and not just once.
    IteratedCallbacks (6, 7),
    /// `do_refine_retval_range`: the number of the CPU has bounds.
    BoundedCpus (6, 7),
    /// `backtrack_insn`: precision is followed through spills by any pointer, and not only by `r10`.
    PrecisionThroughPointers (6, 8),
    /// `is_scalar_branch_taken`, `regs_refine_cond_op`: two ranges are compared, also for equality.
    ComparedRanges (6, 8),
    /// `__reg_deduce_bounds`: the bounds of 32 and 64 bits narrow each other.
    BoundsAcrossWidths (6, 8),
    /// `do_check_subprogs`: a global function is verified only if a call of it is reached.
    LazyGlobalFunctions (6, 8),
    /// `check_return_code`: a checked result is precise.
    PreciseResults (6, 8),
    /// `check_stack_write_fixed_off`: any number is spilled and linked, and may be filled in part.
    AllSpills (6, 9),
    /// `check_cond_jmp_op`: there is `may_goto`.
    MayGoto (6, 9),
    /// `round_up_stack_depth`: frames are rounded up to 16 bytes, and not to 32.
    TightFrames (6, 9),
    /// `is_safe_to_compute_dst_reg_range`: `|`, `^` and `*` keep bounds with a source that is no constant.
    VariableOperands (6, 10),
    /// `sync_linked_regs`: a copy plus a constant stays linked, and a test reaches six registers at most.
    LinkedSums (6, 11),
    /// `is_state_visited`: a long history of jumps and spills forces a checkpoint.
    ShortHistories (6, 12),
    /// `check_stack_write_fixed_off`: a narrow store may hit a spilled number. The first series tried.
    OverwrittenSpills (6, 12),
    /// `check_stack_write_var_off`: an immediate zero leaves zeros known. The first series tried.
    ZerosAtVariableOffsets (6, 12),
    /// `bpf_csum_diff` folds its sum to 16 bits.
    FoldedDifferences (6, 13),
    /// `check_helper_call`: a lookup in an array with a known key cannot fail.
    CertainLookups (6, 14),
    /// `compute_live_registers`: a register counts as live wherever some path could read it.
    StaticLiveness (6, 15),
    /// `do_check`: a path that only speculation takes gets a barrier where it was rejected before.
    SpeculationBarriers (6, 17),
    /// `adjust_scalar_min_max_vals`: a negation keeps bounds.
    Negation (6, 17),
    /// `regs_refine_cond_op`: where a test of bits fails, only the tnum is kept.
    ForgetfulBitTests (6, 17) backported (6, 1),
    /// `adjust_reg_min_max_vals`: the sum or difference of linked registers is known. The first series tried.
    CombinedCopies (7, 3),
}

/// The abilities of one kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Series(u64);

impl Series {
    /// The latest release of a series, with its backports.
    pub fn new(kernel: KernelVersion) -> Series {
        let is_kernel = |&(major, minor): &_| kernel == KernelVersion::new(major, minor);
        Series::of(kernel, usize::from(LONG_TERM.iter().any(is_kernel)))
    }

    /// The first release of a series. Every later kernel has what this one has.
    pub fn first_release(kernel: KernelVersion) -> Series {
        Series::of(kernel, 0)
    }

    fn of(kernel: KernelVersion, column: usize) -> Series {
        let has = |versions: &[(u16, u16)]| {
            let &(major, minor) = versions.get(column).unwrap_or(&versions[0]);
            kernel >= KernelVersion::new(major, minor)
        };
        Series(VERSIONS.iter().rev().fold(0, |set, versions| set << 1 | u64::from(has(versions))))
    }

    /// The bytes that count for a frame of which a function uses this many.
    pub fn counted_frame(self, bytes: usize) -> usize {
        match self.has(Ability::TightFrames) {
            true => bytes.next_multiple_of(16),
            false => bytes.max(1).next_multiple_of(32),
        }
    }

    /// Whether it has this ability.
    #[inline]
    pub fn has(self, ability: Ability) -> bool {
        self.0 >> ability as u32 & 1 == 1
    }
}
