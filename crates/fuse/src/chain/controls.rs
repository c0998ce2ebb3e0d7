//! Counters and switches: their maps, and the code around each member that uses them.

use ebpf_ir::btf::Kind;
use ebpf_ir::helpers::MAP_LOOKUP_ELEM;
use ebpf_ir::{
    Address, AluOp, BlockId, Builder, Callee, Object, Op, Reg, Relation, Size, SymbolId,
    Terminator, Wide,
};

use crate::Result;
use crate::describe::{integer, unused_name};
use crate::error::usage;
use crate::panel::{self, COUNTS_MAP, COUNTS_PER_MEMBER, Panel, READ_ONLY_SECTION, SECTION};

/// Points to this CPU's counts throughout a run.
pub(super) const COUNTS: Reg = Reg::R8;
/// A per-CPU value has at most 32 KiB.
const MAX_COUNTED_MEMBERS: usize = (32 << 10) / (8 * COUNTS_PER_MEMBER);

/// The maps of the controls that were asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Controls {
    counts: Option<SymbolId>,
    panel: Option<SymbolId>,
    has_switches: bool,
}

impl Controls {
    pub fn add(
        object: &mut Object,
        panel: &Panel,
        has_counters: bool,
        has_switches: bool,
    ) -> Result<Controls> {
        if !has_counters && !has_switches {
            return Ok(Controls::default());
        }
        let members = panel.members.len();
        if has_counters && members > MAX_COUNTED_MEMBERS {
            return Err(usage!(
                "{members} members are too many to count; the limit is {MAX_COUNTED_MEMBERS}"
            ));
        }
        let is_taken = |name: &&str| {
            object.section_named(name).is_some() || object.symbol_named(name).is_some()
        };
        if let Some(name) = [SECTION, READ_ONLY_SECTION, COUNTS_MAP].into_iter().find(is_taken) {
            return Err(usage!(
                "counters and switches need the name {name}, which is taken; \
                 if a member is a fused chain, give its members instead"
            ));
        }
        let home = if has_switches { SECTION } else { READ_ONLY_SECTION };
        let (bytes, name) = (panel.to_bytes(), unused_name(object, "chain_panel"));
        let btf = object.btf.get_or_insert_default();
        let (element, int) = (integer(btf, "char", 1), integer(btf, "int", 4));
        let ty = btf.add_type("", Kind::Array { element, index: int, length: bytes.len() as u32 });
        let size = (8 * COUNTS_PER_MEMBER * members) as u32;
        let counts = has_counters.then(|| {
            (object.add_per_cpu_value(COUNTS_MAP, int, size))
                .ok_or_else(|| usage!("the counters have no place, since .maps holds no data"))
        });
        let counts = counts.transpose()?;
        Ok(Controls { counts, panel: object.add_variable(home, &name, ty, &bytes), has_switches })
    }

    pub fn are_any(&self) -> bool {
        self.panel.is_some()
    }

    pub fn has_counters(&self) -> bool {
        self.counts.is_some()
    }

    /// Sets [`COUNTS`]. The lookup cannot fail, but the verifier wants a way out: `otherwise`.
    pub fn begin_run(&self, code: &mut Builder, otherwise: BlockId) {
        let Some((counts, panel)) = self.counts.zip(self.panel) else { return };
        // The key is the padding of the panel's first row. So the program holds on to the panel even
        // without switches, and needs no stack.
        code.ops([
            address(Reg::R1, counts, 0),
            address(Reg::R2, panel, Panel::switch(0) - 4),
            Op::call(Callee::Helper(MAP_LOOKUP_ELEM)),
        ]);
        code.branch(Reg::R0, Relation::Eq, 0, otherwise);
        code.ops([Op::mov(COUNTS, Reg::R0)]);
    }

    /// Goes to `next` if `member` is off. Returns whether that overwrote `r1`.
    pub fn skip_if_off(&self, code: &mut Builder, member: usize, next: BlockId) -> bool {
        let Some(panel) = self.panel.filter(|_| self.has_switches) else { return false };
        code.ops([
            address(Reg::R1, panel, Panel::switch(member)),
            Op::load(Size::B1, Reg::R1, Address::new(Reg::R1, 0)),
        ]);
        code.branch(Reg::R1, Relation::Ne, 0, next);
        true
    }

    /// Counts the verdict in `r1`. Tests spare the verifier a variable offset, and fold into the
    /// member's exits where those are constant.
    pub fn count(&self, code: &mut Builder, member: usize, verdicts: &[i32], has_others: bool) {
        let done = code.label();
        let add_one = |code: &mut Builder, verdict| {
            let count = Address::new(COUNTS, panel::count(member, verdict) as i16);
            code.ops([
                Op::load(Size::B8, Reg::R1, count),
                Op::alu64(AluOp::Add, Reg::R1, 1),
                Op::store(Size::B8, count, Reg::R1),
            ]);
        };
        let (tested, last) = match verdicts.split_last() {
            Some((&last, tested)) if !has_others => (tested, Some(last)),
            _ => (verdicts, None),
        };
        for &verdict in tested {
            let otherwise = code.label();
            code.branch32(Reg::R1, Relation::Ne, verdict, otherwise);
            add_one(code, Some(verdict));
            code.end(Terminator::Jump(done));
            code.begin(otherwise);
        }
        add_one(code, last);
        code.fall_into(done);
    }
}

fn address(dst: Reg, symbol: SymbolId, offset: usize) -> Op {
    Op::Wide { dst, value: Wide::Symbol { symbol, addend: offset as u64 } }
}
