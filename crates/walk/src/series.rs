//! What each series of Linux can see.

use ebpf_ir::KernelVersion;

macro_rules! abilities {
    ($($(#[$doc:meta])* $name:ident $major:literal $minor:literal,)*) => {
        /// Something that verifiers do from some version on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Ability { $($(#[$doc])* $name,)* }

        const FIRST_VERSIONS: &[KernelVersion] = &[$(KernelVersion::new($major, $minor),)*];
    };
}

abilities! {
    /// `check_stack_write_fixed_off`: a stored immediate is a spill.
    StoredImmediates 6 1,
    /// `visit_insn`: the instruction after a `goto` is no place for a checkpoint of itself.
    FewerPrunePoints 6 1,
    /// `check_stack_read_fixed_off`: with `CAP_PERFMON`, stack that was never written may be read.
    UnsetStack 6 1,
    /// `regsafe`: pointers are compared by what their ids mean, and not by the ids themselves.
    MappedIds 6 3,
    /// `process_iter_next_call`: there are iterators.
    Iterators 6 4,
    /// `check_alu_op`: a 32-bit move of a number that fits links the two registers.
    NarrowLinks 6 5,
    /// `regsafe`: states differ if their precise numbers are linked differently.
    ComparedLinks 6 5,
    /// `backtrack_insn`: precision is followed through calls, where before all became precise.
    PrecisionAcrossCalls 6 5,
    /// `push_callback_call`: a callback is walked until its states converge, and not just once.
    IteratedCallbacks 6 7,
    /// `backtrack_insn`: precision is followed through spills by any pointer, and not only by `r10`.
    PrecisionThroughPointers 6 8,
    /// `is_scalar_branch_taken`, `regs_refine_cond_op`: two ranges are compared, also for equality.
    ComparedRanges 6 8,
    /// `__reg_deduce_bounds`: the bounds of 32 and 64 bits narrow each other.
    BoundsAcrossWidths 6 8,
    /// `do_check_subprogs`: a global function is verified only if a call of it is reached.
    LazyGlobalFunctions 6 8,
    /// `check_return_code`: a checked result is precise.
    PreciseResults 6 8,
    /// `check_stack_write_fixed_off`: any number is spilled and linked, and may be filled in part.
    AllSpills 6 9,
    /// `check_cond_jmp_op`: there is `may_goto`.
    MayGoto 6 9,
    /// `round_up_stack_depth`: frames are rounded up to 16 bytes, and not to 32.
    TightFrames 6 9,
    /// `is_safe_to_compute_dst_reg_range`: `|`, `^` and `*` keep bounds with a source that is no constant.
    VariableOperands 6 10,
    /// `sync_linked_regs`: a copy plus a constant stays linked, and a test reaches six registers at most.
    LinkedSums 6 11,
    /// `is_state_visited`: a long history of jumps and spills forces a checkpoint.
    ShortHistories 6 12,
    /// `check_helper_call`: a lookup in an array with a known key cannot fail.
    CertainLookups 6 14,
    /// `compute_live_registers`: a register counts as live wherever some path could read it.
    StaticLiveness 6 15,
    /// `do_check`: a path that only speculation takes gets a barrier where it was rejected before.
    SpeculationBarriers 6 17,
    /// `adjust_scalar_min_max_vals`: a negation keeps bounds.
    Negation 6 17,
}

/// The verifier of one series.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Series(u32);

impl Series {
    pub fn new(kernel: KernelVersion) -> Series {
        Series(
            FIRST_VERSIONS
                .iter()
                .rev()
                .fold(0, |set, &first| set << 1 | u32::from(kernel >= first)),
        )
    }

    pub fn has(self, ability: Ability) -> bool {
        self.0 >> ability as u32 & 1 == 1
    }
}
