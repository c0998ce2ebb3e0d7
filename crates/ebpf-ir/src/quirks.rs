//! The ways in which verifiers reject a rewrite that keeps a program's behaviour.
//!
//! Passes do not read this table. They ask [`crate::analysis::Verifier`] and
//! [`crate::analysis::Environment`], whose answers follow from it.

use crate::Target;
use crate::series::{Ability, Series};

/// The kernels that have a quirk. The versions are those of [`crate::series`].
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    /// All that are known.
    All,
    /// Those that have this ability.
    From(Ability),
    /// Those that lack it.
    Until(Ability),
}

impl Kernels {
    /// Whether `series` is one of them.
    pub fn include(self, series: Series) -> bool {
        match self {
            Kernels::All => true,
            Kernels::From(ability) => series.has(ability),
            Kernels::Until(ability) => !series.has(ability),
        }
    }
}

/// The loaders that meet a quirk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaders {
    /// Root too.
    Any,
    /// Only those without `CAP_PERFMON`.
    WithoutPerfmon,
}

/// A forbidden rewrite, as part of a `tc` program in the text format, in which `;` ends a line.
///
/// It starts with an unknown number in `r6`, a map's value of 64 bytes in `r7`, and the context in `r8`.
/// `INDEX r2` stores to the value at that offset, `READ` has a helper read four bytes at `r10 - 16`,
/// `sym1` is an array, and `out` is the end.
#[derive(Clone, Copy, Debug)]
pub struct Witness {
    /// The program, with `@` for the part that is rewritten.
    pub code: &'static str,
    /// That part as verifiers accept it.
    pub before: &'static str,
    /// That part as verifiers with the quirk reject it.
    pub after: &'static str,
}

/// How a quirk is known.
#[derive(Clone, Copy, Debug)]
pub enum Evidence {
    /// A test has Debian's kernels of these series reject the rewrite.
    RejectedBy(&'static [&'static str], Witness),
    /// Why no kernel of Debian's can show it, and the rewrite if it is a short one.
    Untested(&'static str, Option<Witness>),
}

/// All about one quirk.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// The quirk.
    pub quirk: Quirk,
    /// The kernels that have it.
    pub kernels: Kernels,
    /// The loaders that meet it.
    pub loaders: Loaders,
    /// Where it lies in `kernel/bpf/verifier.c`.
    pub function: &'static str,
    /// How it is known.
    pub evidence: Evidence,
}

macro_rules! quirks {
    ($($(#[$doc:meta])* $name:ident: $kernels:expr, $loaders:ident, $function:literal, $evidence:expr;)*) => {
        /// Something that a verifier does not see, or forgets, or forbids.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Quirk { $($(#[$doc])* $name,)* }

        /// Every quirk.
        pub static QUIRKS: &[Row] = {
            use {Ability::*, Evidence::*, Kernels::*};
            &[$(Row {
                quirk: Quirk::$name,
                kernels: $kernels,
                loaders: Loaders::$loaders,
                function: $function,
                evidence: $evidence,
            },)*]
        };
    };
}

const fn rewrite(code: &'static str, before: &'static str, after: &'static str) -> Witness {
    Witness { code, before, after }
}

const BACKPORTED: &str = "Debian's kernels all have the backport that ends it";

quirks! {
    /// A spill is linked to its register only if a move has given that an id.
    UnlinkedSpills: Until(AllSpills), Any, "check_stack_write_fixed_off", RejectedBy(&["5.10", "6.1"], rewrite(
        "r6 &= 255; @; *(u64 *)(r10 - 16) = r6; if r6 > 63 goto out; r6 = 0; r2 = *(u64 *)(r10 - 16); INDEX r2",
        "r3 = r6", ""));
    /// A 32-bit move links no registers.
    UnlinkedNarrowMoves: Until(NarrowLinks), Any, "check_alu_op", RejectedBy(&["5.10", "6.1"], rewrite(
        "r6 &= 255; @; if r6 > 63 goto out; INDEX r2",
        "r2 = r6", "w2 = w6"));
    /// A test reaches six linked registers and spills at most.
    SixLinks: From(LinkedSums), Any, "collect_linked_regs", RejectedBy(&["6.12"], rewrite(
        "r6 &= 255; r1 = r6; r2 = r6; r3 = r6; r4 = r6; r9 = r6; r5 = r6; @; if r6 > 63 goto out; *(u8 *)(r7 + 1) = r5; INDEX r9",
        "r5 &= 255", ""));
    /// A copy plus a constant stays linked until it is moved or spilled. A test of the sum sets each
    /// copy to the sum less the constant, which has no unsigned bounds.
    SumsWipeBounds: From(LinkedSums), Any, "sync_linked_regs", RejectedBy(&["6.12"], rewrite(
        "r6 &= 31; r6 += 1; r2 = r6; @; r2 += 4; if r2 > 30 goto out; r1 = r8; r2 = 0; r3 = r7; r4 = r6; call 26",
        "r2 &= 63", ""));
    /// Where a test of bits fails, the register and those linked to it keep only their tnum.
    BitTestsWipeRanges: From(ForgetfulBitTests), Any, "reg_set_min_max", RejectedBy(&["6.1", "6.12", "6.18"], rewrite(
        "if r6 > 40 goto out; r2 = r6; @; r6 += 20; INDEX r6",
        "r2 &= 4; if r2 != 0 goto out", "if r2 & 4 goto out"));
    /// More is known of a sum or difference of copies if a move has given them an id.
    CombinationsNeedIds: From(CombinedCopies), Any, "adjust_reg_min_max_vals",
        Untested("it is newer than Debian's kernels", None);
    /// After a 64-bit test, the low half of a range that starts at zero is bounded only by its tnum.
    WideTestsWipeLowBounds: Until(LowBoundsFromZero), Any, "__reg_combine_64_into_32", Untested(BACKPORTED, Some(rewrite(
        "if r6 > 40 goto out; @; r6 += 20; INDEX r6",
        "r6 &= 62", "w6 &= 62")));
    /// Nothing is known after `|` or `^` with a source that is no constant, not even of a 32-bit result's upper half.
    VariableOperandsWipeBounds: Until(VariableOperands), Any, "adjust_scalar_min_max_vals", RejectedBy(&["5.10", "6.1"], rewrite(
        "r2 = *(u8 *)(r7 + 0); @; if w6 > 63 goto out; INDEX r6",
        "r6 |= r2; w6 = w6", "w6 |= w2"));
    /// Nothing is known after a byte swap.
    SwapsWipeBounds: All, Any, "check_alu_op", RejectedBy(&["5.10", "6.1", "6.12"], rewrite(
        "@; r2 >>= 10; INDEX r2",
        "r2 = *(u8 *)(r7 + 0); r2 <<= 8; r3 = *(u8 *)(r7 + 1); r2 += r3", "r2 = *(u16 *)(r7 + 0); r2 = be16 r2"));
    /// A sign-extending move loses the tnum that two shifts keep.
    SignExtensionsWipeTnums: From(IsaV4), Any, "coerce_reg_to_size_sx", RejectedBy(&["6.12"], rewrite(
        "r6 &= -256; @; r6 &= 255; INDEX r6",
        "r6 <<= 32; r6 s>>= 32", "r6 = (s32)r6"));
    /// A spill is filled only from the start of its stack word, and takes the place of known zeros.
    WholeSpills: All, Any, "check_stack_read_fixed_off", RejectedBy(&["5.10", "6.1", "6.12"], rewrite(
        "@; call 7; r2 = *(u32 *)(r10 - 12); INDEX r2; READ",
        "*(u32 *)(r10 - 16) = 1; *(u32 *)(r10 - 12) = 0", "*(u64 *)(r10 - 16) = 1"));
    /// A number that is stored in under eight bytes is forgotten. A register would make it precise, and tell paths apart.
    UntrackedNarrowStores: Until(NarrowSpills), Any, "check_stack_write", Untested(BACKPORTED, None);
    /// A stored immediate is forgotten.
    UntrackedImmediates: Until(StoredImmediates), Any, "check_stack_write_fixed_off", Untested(BACKPORTED, Some(rewrite(
        "@; call 7; r2 = *(u32 *)(r10 - 16); INDEX r2; READ",
        "r1 = 5; *(u32 *)(r10 - 16) = r1", "*(u32 *)(r10 - 16) = 5")));
    /// An immediate zero that is stored at a variable offset makes the zeros there unknown.
    ImmediatesWipeZeros: Until(ZerosAtVariableOffsets), Any, "check_stack_write_var_off", RejectedBy(&["5.10", "6.1"], rewrite(
        "r1 = 0; *(u64 *)(r10 - 16) = r1; r6 &= 7; r2 = r10; r2 += -16; r2 += r6; @; r3 = *(u64 *)(r10 - 16); INDEX r3",
        "*(u8 *)(r2 + 0) = r1", "*(u8 *)(r2 + 0) = 0"));
    /// No immediate may be stored to the context.
    NoImmediatesToContext: Until(ContextImmediates), Any, "do_check", RejectedBy(&["5.10", "6.1"], rewrite(
        "@",
        "r1 = 1; *(u32 *)(r8 + 8) = r1", "*(u32 *)(r8 + 8) = 1"));
    /// A lookup in an array needs no test for null if its key is a spill of exactly four bytes.
    KeysByValue: From(CertainLookups), Any, "get_constant_map_key", RejectedBy(&["6.18"], rewrite(
        "@; r2 = r10; r2 += -16; r1 = sym1 ll; call 1; *(u8 *)(r0 + 0) = 0; r1 = *(u64 *)(r10 - 16); *(u64 *)(r7 + 0) = r1",
        "*(u32 *)(r10 - 12) = 0; *(u32 *)(r10 - 16) = 1", "*(u64 *)(r10 - 16) = 1"));
    /// No store of under eight bytes may hit a spilled number.
    GuardedNumberSpills: Until(OverwrittenSpills), WithoutPerfmon, "check_stack_write_fixed_off", RejectedBy(&["5.10", "6.1"], rewrite(
        "@; call 7; *(u8 *)(r10 - 13) = r0; READ",
        "*(u16 *)(r10 - 16) = 0; *(u16 *)(r10 - 14) = 1", "*(u32 *)(r10 - 16) = 0x10000"));
    /// Nor a spilled pointer.
    GuardedPointerSpills: All, WithoutPerfmon, "check_stack_write_fixed_off", RejectedBy(&["5.10", "6.1", "6.12", "6.18"], rewrite(
        "*(u64 *)(r10 - 16) = r8; call 7; r8 = r0; call 7; r2 = *(u64 *)(r10 - 16); r2 = *(u32 *)(r2 + 0); @; \
         *(u32 *)(r10 - 16) = r2; call 7; r2 = *(u32 *)(r10 - 16); r2 += r8; *(u32 *)(r7 + 0) = r2",
        "*(u64 *)(r10 - 16) = r6", ""));
    /// An addition to a pointer is masked for one range, so paths with different ranges cannot share it.
    MaskedPointerArithmetic: All, WithoutPerfmon, "sanitize_ptr_alu", RejectedBy(&["5.10", "6.1", "6.12"], rewrite(
        "r2 = *(u8 *)(r7 + 0); if r2 > 9 goto other; r6 &= 3; @; other:; r6 &= 7; add:; r7 += r6; join:; *(u8 *)(r7 + 0) = 0",
        "r7 += r6; goto join", "goto add"));
    /// The edge of a branch that is known not to be taken is walked too, with nothing known of what was
    /// compared. So it does harm to know more. From 6.17 on the harm is a slow barrier.
    Speculation: All, WithoutPerfmon, "sanitize_speculative_path", RejectedBy(&["5.10", "6.1", "6.12"], rewrite(
        "r6 &= 255; r2 = r6; @; if r6 < 8 goto out; if r2 > 7 goto out; INDEX r2",
        "r2 &= 255", ""));
}

/// A set of quirks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quirks(u32);

impl Quirks {
    /// Those of the target's kernel and of every later one.
    pub fn of(target: Target) -> Quirks {
        let oldest = Series::first_release(target.kernel);
        let applies = |row: &&Row| {
            (matches!(row.kernels, Kernels::From(_)) || row.kernels.include(oldest))
                && (row.loaders == Loaders::Any || !target.privileged)
        };
        Quirks(QUIRKS.iter().filter(applies).map(|row| 1 << row.quirk as u32).sum())
    }

    #[inline]
    pub fn has(self, quirk: Quirk) -> bool {
        self.0 >> quirk as u32 & 1 == 1
    }
}
