//! Reads neighbouring fields of a process at once. Where that read fails, each is read as before.
//!
//! ```text
//! bpf_probe_read_user(a, 8, p)        =>    failed = bpf_probe_read_user(copy, 16, p)
//! ...                                       if !failed: *a = copy[0]
//! bpf_probe_read_user(b, 8, p + 8)          ...
//!                                           if !failed: *b = copy[1]
//! ```

use ebpf_ir::helpers::{Helper, PROBE_READ_USER, PROBE_WRITE_USER, Parameter};
use ebpf_ir::{Address, AluOp, Callee, Insn, Op, Reg::*, Relation, Size};

use crate::fast::buffers::Buffer;
use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Edit, Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};
use crate::fast::writer::Writer;

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[PROBE_READ_USER], plan };

/// The most that is read at once.
const MAX_SPAN: usize = 64;

/// What one call reads.
#[derive(Clone, Copy)]
struct Field {
    to: Buffer,
    /// From the first call's address.
    start: usize,
    length: usize,
}

impl Field {
    fn new(scene: &Scene, first: &Call, call: &Call) -> Result<Field, Obstacle> {
        let length = call.size(R2, MAX_SPAN)?;
        let start = call.terms.of(R3).beyond(first.terms.of(R3));
        let start = start.and_then(|start| start.try_into().ok()).ok_or(Obstacle::Alone)?;
        Ok(Field { to: scene.destination(call, R1, length)?, start, length })
    }

    fn end(self) -> usize {
        self.start + self.length
    }

    /// Takes it from `copy`, unless `failed` says otherwise.
    fn take(self, out: &mut Writer, copy: i16, failed: Address) {
        out.ops([Op::load(Size::B4, R0, failed)]);
        out.only_if(R0, Relation::Eq, 0);
        out.ops(self.to.fill_from(Buffer::in_frame(copy + self.start as i16), self.length, R4));
        out.ops([Op::mov(R0, 0)]);
        out.match_stores(self.to, self.length);
    }
}

/// Whether a read may be made before this instruction instead of after it.
fn may_pass(insn: &Insn) -> bool {
    let is_harmless = |helper: &Helper| helper.register_of(Parameter::Callback).is_none();
    match insn.op {
        Op::Call { callee: Callee::Helper(PROBE_READ_USER | PROBE_WRITE_USER), .. } => false,
        Op::Call { callee, .. } => callee.helper().is_some_and(is_harmless),
        // The process may have mapped the memory that this goes to, and be waiting for it.
        op => !matches!(op, Op::Atomic { .. }),
    }
}

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let first = Field::new(scene, call, call)?;
    let mut fields = vec![(call, first)];
    while let &(last, field) = &fields[fields.len() - 1]
        && let Some((_, next)) = scene.next_call(last.at, may_pass)
        && next.helper == PROBE_READ_USER
        && let Ok(following) = Field::new(scene, call, next)
        && following.start >= field.end()
        && following.end() <= MAX_SPAN
    {
        fields.push((next, following));
    }
    let [_, .., (_, last)] = fields[..] else { return Err(Obstacle::Alone) };
    let copy = (*scene.user_copy.get_or_init(|| scene.reserve(MAX_SPAN + 8)))?;
    // In the upper half of a word the verifier tracks no value, and so keeps no paths apart for it.
    let failed = Address::new(R10, copy + MAX_SPAN as i16 + 4);
    // A shorter copy leaves the lowest words unused, and so the frame smaller.
    let copy = copy + (MAX_SPAN - last.end().next_multiple_of(8)) as i16;
    let destination = call.formed_again(R1)?;
    let address = scene.keep(call, R3)?;
    let mut plan = Plan::new(call, Price::Paths, move |out| {
        out.ops(address.save);
        out.ops([
            Op::mov(R1, R10),
            Op::alu64(AluOp::Add, R1, i32::from(copy)),
            Op::mov(R2, last.end() as i32),
            Op::call(Callee::Helper(PROBE_READ_USER)),
            Op::store(Size::B4, failed, R0),
        ]);
        out.ops(destination.load(R1));
        first.take(out, copy, failed);
        out.before_helper([Op::mov(R2, first.length as i32)].into_iter().chain(address.load(R3)));
    });
    let edit =
        |&(call, field): &(&Call, Field)| Edit::new(call, move |out| field.take(out, copy, failed));
    plan.edits.extend(fields[1..].iter().map(edit));
    Ok(plan)
}
