//! Finds the functions whose tests must be taken at less than face value.
//!
//! Without `CAP_PERFMON` the verifier also walks the edge of a branch that it knows is not taken, and
//! knows nothing there of the registers that were compared. That matters where such a register can go
//! on to be an index, a size or a checked result, here or in another function.

use super::{Environment, Flow, Kind, Value};
use crate::helpers::Parameter;
use crate::{AluOp, Callee, Cfg, Op, Operand, Order, Reg, Width};

/// Whether the function can be rejected because the verifier comes to know more.
pub fn speculates(cfg: &Cfg, order: &Order, env: &Environment) -> bool {
    if !env.may_speculate() {
        return false;
    }
    let (mut needs_bounds, mut needs_perfmon) = (env.has_checked_result, false);
    let varies = |value: &Value| !value.is_pointer() && value.as_constant().is_none();
    // A constant that only a test has shown varies too.
    let mut distrustful = *env;
    distrustful.speculates = true;
    Flow::walk(cfg, order, &distrustful, |_, op, state| match op {
        Some(&Op::Alu {
            op: op @ (AluOp::Add | AluOp::Sub),
            width: Width::W64,
            dst,
            src: Operand::Reg(src),
        }) => {
            for (base, index) in [(&state[dst], &state[src]), (&state[src], &state[dst])] {
                needs_bounds |= matches!(base.kind, Kind::Memory | Kind::Data(_)) && varies(index);
                // Only `CAP_PERFMON` allows a difference of pointers.
                needs_perfmon |= env.is_entry
                    && base.kind == Kind::Packet
                    && op == AluOp::Sub
                    && index.kind == Kind::Packet;
            }
        }
        Some(Op::Call { callee: Callee::Function(_), args }) => {
            needs_bounds |=
                args.iter().any(|reg| state[reg].may_be_number() || state[reg].may_be_frame());
        }
        Some(Op::Call { callee, .. }) => {
            let buffers = callee.helper().into_iter().flat_map(|helper| helper.signature());
            needs_bounds |= buffers
                .filter(|(_, parameter)| {
                    matches!(parameter, Parameter::Reads | Parameter::Updates | Parameter::Writes)
                })
                .any(|(buffer, _)| varies(&state[Reg::ALL[buffer.index() + 1]]));
        }
        _ => {}
    });
    needs_bounds && !needs_perfmon
}
