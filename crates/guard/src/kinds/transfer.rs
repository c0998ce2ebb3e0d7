//! How each instruction other than a call changes the kinds.

use ebpf_ir::btf::{Btf, Kind};
use ebpf_ir::context::Field;
use ebpf_ir::{
    Address, AluOp, CoreId, Insn, MapDefinition, Object, Offset, Op, Operand, ProgramType, Reg,
    RegSet, Size, SymbolId, TypeId, Wide, Width, map_type,
};

use super::analysis::{Confined, Fact};
use super::analyzer::Analyzer;
use super::ids::InstanceId;
use super::origin::Origins;
use super::value::{Kinds, State, Value};
use crate::Error;
use crate::edit::FRAME_END;
use crate::variables::{VariableId, is_kptr, type_holds};

const MIXED: &str = "this pointer is into the heap on one path, and on another into the packet, \
    a map, or stack that cannot move; copy the data, or handle each case in a function of its own. If the compiler merged \
    two accesses, put asm volatile(\"\" ::: \"memory\") after one";
const STORED: &str = "a kernel pointer is stored in the heap or kept across a recursive call, and the verifier \
    would lose track of it; store a copy of the data, or a key to look it up by";
const FOREIGN: &str = "this pointer comes from the kernel or a process, so following it would read \
    the heap instead; use bpf_probe_read_kernel, BPF_CORE_READ or bpf_get_current_task_btf. If it \
    does lead into the heap, say so with heap_pointer()";

fn map_value(object: &Object, map: &MapDefinition) -> Value {
    use map_type::*;
    let holds_sockets = map.is(BPF_MAP_TYPE_SOCKMAP) || map.is(BPF_MAP_TYPE_SOCKHASH);
    let holds_objects = holds_sockets || type_holds(object, map.value_type, is_kptr);
    let kinds = if holds_objects { Kinds::OBJECT_MAP } else { Kinds::MAP };
    Value { key_bytes: map.key_size, value_bytes: map.value_size, ..Value::of(kinds) }
}

impl Analyzer<'_> {
    pub(super) fn step(
        &mut self,
        id: InstanceId,
        insn: &Insn,
        state: &mut State,
        fact: &mut Fact,
    ) -> Result<(), Error> {
        let function = self.found.instances[id].function;
        if let Some((at, size)) = insn.op.access() {
            self.follow(state, at.base, fact);
            self.touch(&target(state, at), Some(size.bytes() as i64));
            self.confine(&target(state, at), &insn.op, fact);
            fact.moves_top = self.bodies[function].has_heap_frame
                && matches!(insn.op, Op::Store { to: FRAME_END, .. });
            // Any number may be stored at that offset, but this one is also used as a kernel's type.
            let is_foreign = matches!(at.offset, Offset::Core(_))
                && state[at.base].origins.overlaps(Origins::STORED);
            fact.fault = fact.fault.or((is_foreign && !fact.heap.is_empty()).then_some(FOREIGN));
        }
        let has_local = insn.op.uses().iter().any(|reg| !state[reg].locals.is_empty());
        match insn.op {
            Op::Alu { op: AluOp::Mov, width: Width::W64, dst, src } => {
                state[dst] = operand(state, src)
            }
            Op::Alu { op: op @ (AluOp::Add | AluOp::Sub), width: Width::W64, dst, src } => {
                state[dst] = self.sum(state, op, dst, src, fact);
            }
            Op::Alu { op, width, dst, src } => {
                let left =
                    if op == AluOp::Mov { operand(state, 0.into()) } else { state[dst].clone() };
                state[dst] = self.computed(&left, &operand(state, src), op, width);
            }
            Op::Neg { dst, .. } | Op::Swap { dst, .. } | Op::SignExtend { dst, .. } => {
                insn.op.uses().iter().for_each(|reg| self.mix(&state[reg]));
                state[dst] = Value::of(Kinds::NUMBER);
            }
            Op::Cast { dst, .. } => state[dst] = Value::of(Kinds::UNKNOWN),
            Op::Wide { dst, value } => state[dst] = self.wide(id, value),
            Op::Load { size, dst, from, .. } => state[dst] = self.loaded(state, from, size),
            Op::Store { size, to, src } => {
                let value = operand(state, src);
                self.found.locals.store(function, &target(state, to), size, &value);
                self.store(state, to, size, value, fact)
            }
            Op::Atomic { size, at, src, .. } => {
                let mut value = state[src].clone();
                value.join(&Value::of(Kinds::NUMBER));
                self.store(state, at, size, value, fact);
                for reg in insn.op.defs().iter() {
                    self.mix(&state[reg]);
                    state[reg] = Value::number(Origins::MEMORY);
                }
            }
            Op::PacketLoad { .. } => returned(state, Value::of(Kinds::NUMBER)),
            Op::Call { callee, args } => self.call(id, insn.line, callee, args, state, fact)?,
        }
        if has_local
            || !fact.heap.is_empty()
            || !fact.callees.is_empty()
            || !fact.addresses.is_empty()
        {
            self.found.locals.may_use.insert((function, self.point));
        }
        if let Op::Alu { dst, src, .. } = insn.op {
            if src == Reg::R10.into() && state[dst].may_be(Kinds::STACK) {
                state[dst].locals.insert((function, self.point));
            }
            self.found.locals.form(&state[dst]);
        }
        Ok(())
    }

    /// Notes an access to a confined variable, or that a variable cannot be one.
    fn confine(&mut self, pointer: &Value, op: &Op, fact: &mut Fact) {
        let is_plain = !matches!(op, Op::Atomic { .. })
            && op.access().is_some_and(|(at, _)| at.const_offset().is_some())
            && pointer.variables.len() == 1
            && !pointer.may_be(Kinds::KERNEL | Kinds::UNKNOWN);
        if !is_plain {
            self.found.exposed.extend(&pointer.variables);
        }
        let variable = pointer.variables.first().filter(|_| pointer.is_confined);
        fact.confined = variable.map(|&variable| Confined { variable, offset: pointer.exact });
    }

    /// Notes how far from a pointer memory is reached.
    pub(super) fn touch(&mut self, pointer: &Value, bytes: Option<i64>) {
        self.found.locals.touch(pointer, bytes);
        if pointer.may_be(Kinds::FIXED) {
            self.found.locals.must_stay(pointer);
        }
        if pointer.exact.is_none() {
            self.found.indexed.extend(&pointer.variables);
        }
    }

    /// Notes that memory is reached through `reg`.
    pub(super) fn follow(&mut self, state: &State, reg: Reg, fact: &mut Fact) {
        let pointer = &state[reg];
        if !self.has_heap {
            return;
        }
        if pointer.is_scalar() {
            fact.heap.insert(reg);
            fact.fault =
                fact.fault.or(pointer.origins.overlaps(Origins::FOREIGN).then_some(FOREIGN));
        } else if pointer.may_be(Kinds::NUMBER) {
            self.mix(pointer);
            self.found.locals.must_move(pointer);
            fact.fault = fact.fault.or(pointer.may_be(Kinds::KERNEL).then_some(MIXED));
        }
    }

    fn sum(&mut self, state: &State, op: AluOp, dst: Reg, src: Operand, fact: &mut Fact) -> Value {
        let (left, right) = (&state[dst], &operand(state, src));
        let may_point = |value: &Value| value.may_be(Kinds::POINTER | Kinds::UNKNOWN);
        if left.literal().or(right.literal()).is_none() {
            fact.indexes = &left.variables | &right.variables;
            fact.indexes_stack = left.may_be(Kinds::STACK) || right.may_be(Kinds::STACK);
        }
        // What is added to a heap pointer is a number, whatever else it might have been.
        let is_heap = |value: &Value| value.is_scalar() && value.origins.overlaps(Origins::HEAP);
        let is_indexed = is_heap(left) || is_heap(right) && op == AluOp::Add;
        match (left.may_be(Kinds::POINTER), right.may_be(Kinds::POINTER), op) {
            (true, true, AluOp::Sub) => {
                self.found.exposed.extend(&left.variables ^ &right.variables);
                let locals = &left.locals | &right.locals;
                self.found.locals.form(&Value { locals, ..Value::default() });
                Value::of(Kinds::NUMBER)
            }
            (true, ..) => {
                fact.bounded = src.reg().filter(|_| !left.is_confined).into();
                left.moved(right.literal().map(|by| op.apply(Width::W64, 0, by as u64) as i64))
            }
            (false, true, AluOp::Add) => {
                fact.bounded = Some(dst).filter(|_| !right.is_confined).into();
                right.moved(left.literal())
            }
            (false, false, _)
                if !is_indexed && (may_point(left) || may_point(right) && op == AluOp::Add) =>
            {
                fact.bounded = RegSet::from(dst) | src.reg();
                Value::of(Kinds::UNKNOWN)
            }
            _ => self.computed(left, right, op, Width::W64),
        }
    }

    /// The result of arithmetic that no pointer survives.
    fn computed(&mut self, left: &Value, right: &Value, op: AluOp, width: Width) -> Value {
        for value in [left, right] {
            self.mix(value);
            if op != AluOp::Mov && op != AluOp::Sub {
                self.found.locals.must_move(value);
            }
        }
        let is_literal = |value: &Value| value.is_scalar() && !value.may_be(Kinds::NUMBER);
        match left.literal().zip(right.literal()) {
            Some((a, b)) => Value::at(Kinds::LITERAL, op.apply(width, a as u64, b as u64) as i64),
            None if is_literal(left) && is_literal(right) => Value::of(Kinds::LITERAL),
            None => {
                let literal = right.literal().or(left.literal());
                Value::number(left.origins.after(op, width, right.origins, literal))
            }
        }
    }

    fn wide(&mut self, id: InstanceId, wide: Wide) -> Value {
        match wide {
            Wide::Int(value) => Value::at(Kinds::LITERAL, value as i64),
            Wide::Core(_) => Value::of(Kinds::LITERAL),
            Wide::Function(function) => {
                Value { functions: [(id, function)].into(), ..Value::of(Kinds::FUNCTION) }
            }
            Wide::Pseudo { .. } => Value::of(Kinds::UNKNOWN),
            Wide::Symbol { symbol, addend } => self.address(symbol, addend),
        }
    }

    fn address(&mut self, symbol: SymbolId, addend: u64) -> Value {
        if let Some((id, within)) = self.variables.at(self.object, symbol, addend) {
            self.found.used.insert(id);
            return match self.variables.moved.contains(&id) {
                true if self.variables[id].btf.is_some_and(|ty| self.is_pointer_variable(ty)) => {
                    Value::number(Origins::HEAP | Origins::POINTER_VARIABLE)
                }
                true => Value::number(Origins::HEAP),
                false => {
                    let (variables, is_confined) =
                        ([id].into(), self.variables.confined.contains(&id));
                    Value { variables, is_confined, ..Value::at(Kinds::VARIABLE, within as i64) }
                }
            };
        }
        let map = self.maps.addressed(symbol, addend).and_then(|(id, _)| self.maps.definition(id));
        map.map_or(Value::of(Kinds::UNKNOWN), |map| map_value(self.object, map))
    }

    fn is_pointer_variable(&self, variable: TypeId) -> bool {
        self.object.btf.as_ref().is_some_and(
            |btf| matches!(btf[variable].kind, Kind::Variable { ty, .. } if btf.pointee(ty).is_some()),
        )
    }

    fn loaded(&self, state: &State, from: Address, size: Size) -> Value {
        let pointer = target(state, from);
        let mut value = Value::default();
        let mut add = |when: Kinds, kinds: Kinds| {
            if pointer.may_be(when) {
                value.join(&Value::of(kinds));
            }
        };
        let if_wide = |kinds| if size == Size::B8 { kinds } else { Kinds::NUMBER };
        // Null leads nowhere, so it must not make a number of what another path loads.
        add(Kinds::LITERAL, Kinds::LITERAL);
        add(Kinds::NUMBER | Kinds::MEMORY | Kinds::MAP, Kinds::NUMBER);
        add(Kinds::CONTEXT, self.context_field(&pointer, from, size));
        add(Kinds::OBJECT | Kinds::UNKNOWN | Kinds::OBJECT_MAP, if_wide(self.field(from)));
        let is_plain = pointer.variables.is_disjoint(&self.variables.with_kernel_pointers);
        add(Kinds::VARIABLE, if is_plain { Kinds::NUMBER } else { if_wide(Kinds::UNKNOWN) });
        let word = state.read_stack(&pointer);
        if size == Size::B8 || word.literal() == Some(0) {
            value.join(&word);
        } else if pointer.may_be(Kinds::STACK) {
            value.join(&Value::of(Kinds::NUMBER));
        }
        if size == Size::B8 && value.may_be(Kinds::NUMBER) {
            value.origins = value.origins | self.origins_of_word(&pointer, from);
        }
        value
    }

    /// Where eight bytes come from that are read anywhere but from the stack.
    fn origins_of_word(&self, pointer: &Value, from: Address) -> Origins {
        let is_probe = self.program_type.is_some_and(ProgramType::has_scalar_context);
        let is_constant = |id: &VariableId| self.object.sections[id.0].is_in_family(".rodata");
        let is_own = pointer.may_be(Kinds::NUMBER | Kinds::MEMORY | Kinds::CONTEXT)
            || !pointer.variables.iter().all(is_constant);
        let when = |holds: bool, origins: Origins| if holds { origins } else { Origins::NONE };
        if pointer.may_be(Kinds::CONTEXT) && is_probe {
            return Origins::OUTSIDE;
        }
        when(is_own, Origins::MEMORY)
            | when(pointer.origins.overlaps(Origins::POINTER_VARIABLE), Origins::HEAP)
            | when(is_own && self.variables.foreign_offsets.contains(&local(from)), Origins::STORED)
    }

    fn context_field(&self, pointer: &Value, from: Address, size: Size) -> Kinds {
        use ProgramType::{SkMsg, SockOps, Syscall, Xdp};
        let is_skb = self.program_type.is_some_and(ProgramType::has_skb_context);
        let field = self.program_type.zip(pointer.exact).map(|(ty, offset)| {
            let pointer = i16::try_from(offset).ok().and_then(|at| ty.context_pointer(at));
            pointer.map_or(Field::Number, |it| it.1)
        });
        match (self.program_type, size) {
            (_, Size::B1 | Size::B2) | (Some(Syscall), _) => Kinds::NUMBER,
            (Some(ty), _) if ty.has_scalar_context() => Kinds::NUMBER,
            (Some(SockOps | SkMsg), _) if field == Some(Field::Number) => Kinds::NUMBER,
            (ty, _) if field.is_some() && (is_skb || ty == Some(Xdp)) => match field {
                Some(Field::Packet | Field::PacketEnd | Field::PacketMeta) => Kinds::MEMORY,
                Some(Field::Pointer | Field::PointerOrNull) => Kinds::OBJECT,
                _ => Kinds::NUMBER,
            },
            (_, Size::B8) => self.field(from),
            (None | Some(Xdp), _) => Kinds::UNKNOWN,
            _ if is_skb => Kinds::UNKNOWN,
            _ => Kinds::NUMBER,
        }
    }

    /// What eight bytes of a kernel's structure are, if a CO-RE relocation names the field.
    fn field(&self, from: Address) -> Kinds {
        let (Offset::Core(core), Some(btf)) = (from.offset, &self.object.btf) else {
            return Kinds::UNKNOWN;
        };
        match field_type(self.object, btf, core.reloc).map(|ty| &btf[btf.resolve(ty)].kind) {
            Some(Kind::Pointer(_)) => Kinds::OBJECT,
            Some(Kind::Int { .. } | Kind::Enum64 { .. }) => Kinds::NUMBER,
            _ => Kinds::UNKNOWN,
        }
    }

    fn store(&mut self, state: &mut State, to: Address, size: Size, value: Value, fact: &mut Fact) {
        let pointer = target(state, to);
        if !pointer.may_be(Kinds::STACK) && size == Size::B8 {
            self.keep(&value, local(to));
        } else if pointer.exact.is_none() || !pointer.may_be(Kinds::STACK) {
            self.mix(&value);
        }
        // The verifier keeps track of a pointer into the stack only in a known word of the present frame.
        let is_own = pointer.stack.is_some_and(|(frame, _)| frame + 1 == state.frames.len());
        let is_followed_again = fact.heap.contains(to.base) || !pointer.variables.is_empty();
        if size == Size::B8
            && (is_followed_again
                || pointer.may_be(Kinds::STACK) && !(is_own && pointer.exact.is_some()))
        {
            self.found.locals.must_move(&value);
        }
        let mut bytes = [0; 8];
        let bytes = &mut bytes[..size.bytes()];
        self.object.endian.write(value.literal().unwrap_or(0) as u64, bytes);
        state.spell(&pointer, bytes.iter().map(|&byte| value.literal().map(|_| byte)));
        if value.may_be(Kinds::KERNEL) && size == Size::B8 {
            self.found.given_kernel_pointers.extend(&pointer.variables);
            fact.fault = fact.fault.or(fact.heap.contains(to.base).then_some(STORED));
        }
        let is_whole =
            size == Size::B8 || value.literal() == Some(0) && state.read_stack(&pointer) == value;
        // A pointer may be copied in pieces.
        state.write_stack(&pointer, if is_whole { value } else { Value::number(Origins::MEMORY) });
    }

    /// Notes that a word goes into lasting memory, at this offset of some structure.
    pub(super) fn keep(&mut self, value: &Value, offset: i64) {
        self.mix(value);
        if value.origins.overlaps(Origins::FOREIGN) {
            self.found.foreign_offsets.insert(offset);
        }
    }
}

fn field_type(object: &Object, btf: &Btf, reloc: CoreId) -> Option<TypeId> {
    let reloc = object.core_relocs.get(reloc)?;
    btf.string(reloc.access).split(':').skip(1).try_fold(reloc.root, |ty, index| {
        match &btf[btf.resolve(ty)].kind {
            Kind::Struct { members, .. } | Kind::Union { members, .. } => {
                Some(members.get(index.parse::<usize>().ok()?)?.ty)
            }
            Kind::Array { element, .. } => Some(*element),
            _ => None,
        }
    })
}

fn operand(state: &State, operand: Operand) -> Value {
    match operand {
        Operand::Reg(reg) => state[reg].clone(),
        Operand::Imm(imm) => Value::at(Kinds::LITERAL, imm.into()),
        Operand::Core(core) => Value::at(Kinds::LITERAL, core.local.into()),
    }
}

/// The pointer to what an access touches.
fn target(state: &State, at: Address) -> Value {
    state[at.base].moved(Some(local(at)))
}

/// An access's offset. A relocated field counts as lying where the object has it.
fn local(at: Address) -> i64 {
    let (Offset::Const(offset) | Offset::Core(ebpf_ir::CoreValue { local: offset, .. })) =
        at.offset;
    offset.into()
}

/// Ends a call.
pub(super) fn returned(state: &mut State, result: Value) {
    RegSet::ARGUMENTS.iter().for_each(|reg| state[reg] = Value::default());
    state[Reg::R0] = result;
}
