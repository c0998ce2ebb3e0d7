//! Symbolic values. Two that are equal are the same number or address at run time.

use ebpf_ir::analysis::Bounds;
use ebpf_ir::{AluOp, Op, Reg, Width};
use rustc_hash::FxHashMap as HashMap;

/// An expression, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Term(u32);

/// A term plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Value {
    pub term: Term,
    pub addend: u64,
}

/// What a value is sure to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Number,
    Context,
    Frame,
    /// Null, a map, or memory that is neither the packet, the context nor the stack.
    Shared,
    /// The start of the packet.
    Data,
    /// Some other place in it.
    Packet,
    End,
    Unknown,
}

/// An operation with its registers left out, and its operands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Expression(Op, Value, Value);

#[derive(Clone, Copy)]
pub(super) struct Info {
    pub class: Class,
    pub bounds: Bounds,
    /// Whether it is computed from nothing but the packet and the context.
    pub is_repeatable: bool,
    /// The term that the verifier may take it for a copy of. None if that could be any.
    pub root: Option<Term>,
}

pub(super) struct Values {
    terms: Vec<Info>,
    interned: HashMap<Expression, Term>,
}

impl Value {
    pub const CONTEXT: Value = Value { term: Term(1), addend: 0 };
    pub const FRAME: Value = Value { term: Term(2), addend: 0 };

    pub fn constant(addend: u64) -> Value {
        Value { term: Term(0), addend }
    }

    pub fn as_constant(self) -> Option<u64> {
        (self.term == Term(0)).then_some(self.addend)
    }

    pub fn plus(self, addend: u64) -> Value {
        Value { addend: self.addend.wrapping_add(addend), ..self }
    }

    pub fn base(self) -> Value {
        Value { addend: 0, ..self }
    }
}

impl Class {
    pub fn is_in_packet(self) -> bool {
        matches!(self, Class::Data | Class::Packet)
    }
}

impl Values {
    pub fn new() -> Values {
        let mut values = Values { terms: Vec::new(), interned: HashMap::default() };
        values.add(Class::Number, Bounds::constant(0), true);
        values.fresh(Class::Context);
        values.fresh(Class::Frame);
        values
    }

    fn add(&mut self, class: Class, bounds: Bounds, is_repeatable: bool) -> Value {
        let term = Term(self.terms.len() as u32);
        self.terms.push(Info { class, bounds, is_repeatable, root: Some(term) });
        Value { term, addend: 0 }
    }

    /// A value that equals no other.
    pub fn fresh(&mut self, class: Class) -> Value {
        self.add(class, Bounds::ANY, false)
    }

    /// A value that may be a copy of any other.
    pub fn untraced(&mut self, class: Class) -> Value {
        let value = self.fresh(class);
        self.terms[value.term.0 as usize].root = None;
        value
    }

    pub fn info(&self, value: Value) -> Info {
        self.terms[value.term.0 as usize]
    }

    pub fn class(&self, value: Value) -> Class {
        self.info(value).class
    }

    pub fn bounds(&self, value: Value) -> Bounds {
        match (self.info(value).bounds, value.addend) {
            (bounds, 0) => bounds,
            (_, addend) if value.as_constant().is_some() => Bounds::constant(addend),
            (bounds, addend) => bounds.apply(AluOp::Add, Width::W64, Bounds::constant(addend)),
        }
    }

    /// Whether a test of one can teach the verifier something about the other.
    pub fn are_linked(&self, one: Value, other: Value) -> bool {
        let can_learn = |value: Value| {
            value.as_constant().is_none()
                && matches!(self.class(value), Class::Number | Class::Shared | Class::Unknown)
        };
        let roots = self.info(one).root.zip(self.info(other).root);
        can_learn(one) && can_learn(other) && roots.is_none_or(|(a, b)| a == b)
    }

    /// The result of `op`, which is the same whenever the operands are.
    pub fn result(
        &mut self,
        mut op: Op,
        operands: (Value, Value),
        class: Class,
        bounds: Bounds,
    ) -> Value {
        op.visit_named_regs(|reg, _| *reg = Reg::R0);
        let expression = Expression(op, operands.0, operands.1);
        if let Some(&term) = self.interned.get(&expression) {
            return Value { term, addend: 0 };
        }
        let (left, right) = (self.info(operands.0), self.info(operands.1));
        let value = self.add(
            class,
            bounds,
            matches!(op, Op::Load { .. }) || left.is_repeatable && right.is_repeatable,
        );
        if matches!(op, Op::Alu { op: AluOp::Mov, .. } | Op::SignExtend { .. }) {
            self.terms[value.term.0 as usize].root = right.root;
        } else if matches!(op, Op::Alu { op: AluOp::Add | AluOp::Sub, .. })
            && right.bounds.as_constant().is_some()
        {
            self.terms[value.term.0 as usize].root = left.root;
        }
        self.interned.insert(expression, value.term);
        value
    }

    pub fn alu(&mut self, op: AluOp, width: Width, left: Value, right: Value) -> Value {
        use AluOp::*;
        let left = if op == Mov { Value::constant(0) } else { left };
        let classes = (self.class(left), self.class(right));
        let is_small = |values: &Values, value| values.bounds(value).max() <= Width::W32.mask();
        let shape = Op::Alu { op, width, dst: Reg::R0, src: Reg::R0.into() };
        match (op, width, left.as_constant(), right.as_constant()) {
            // The verifier works out no quotient.
            (_, _, Some(a), Some(b)) if !op.is_division() => Value::constant(op.apply(width, a, b)),
            (Mov, Width::W64, ..) => right,
            (Mov, ..) if classes.1 == Class::Number && is_small(self, right) => right,
            (Add, Width::W64, _, Some(addend)) => left.plus(addend),
            (Or, Width::W64, _, Some(0)) | (And, Width::W64, _, Some(u64::MAX)) => left,
            _ if classes == (Class::Number, Class::Number) || width == Width::W32 => {
                let bounds = self.bounds(left).apply(op, width, self.bounds(right));
                self.result(
                    shape,
                    (left, right),
                    Class::Number,
                    if classes == (Class::Number, Class::Number) { bounds } else { Bounds::ANY },
                )
            }
            (Add, ..) if classes.0 == Class::Number => self.alu(Add, width, right, left),
            (Add, ..)
                if classes.0.is_in_packet()
                    && classes.1 == Class::Number
                    && is_small(self, right) =>
            {
                self.result(shape, (left.base(), right), Class::Packet, Bounds::ANY)
                    .plus(left.addend)
            }
            (Add, ..)
                if matches!(classes.0, Class::Shared | Class::Frame)
                    && !classes.1.is_in_packet() =>
            {
                self.untraced(classes.0)
            }
            _ => self.untraced(Class::Unknown),
        }
    }
}
