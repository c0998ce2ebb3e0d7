//! Why a program cannot become part of another.

use std::collections::HashMap;

use ebpf_ir::analysis::{Environment, Flow, Globals, Kind};
use ebpf_ir::{FuncId, Object, Op, Order, ProgramType, Target};

use super::graph::Callers;
use crate::survey::{Survey, has_may_goto, throws};
use crate::timestamps::{self, Timestamps};

/// How far a program reads into its context.
#[derive(Clone, Copy, Default)]
struct Reach {
    at_least: i32,
    at_most: i32,
}

#[derive(Default)]
pub(super) struct Obstacles {
    /// The programs that no function can take in.
    of_targets: HashMap<FuncId, String>,
    /// The functions that can take in nothing.
    of_entries: HashMap<FuncId, String>,
    /// For the programs of tracepoints. The kernel attaches none that reads past its event's end.
    reaches: HashMap<FuncId, Reach>,
}

impl Obstacles {
    pub fn new(object: &Object, globals: &Globals, callers: &Callers, target: Target) -> Obstacles {
        let mut obstacles = Obstacles::default();
        let may_throw = object.symbols.iter().any(|(id, _)| throws(object, id));
        for (id, function) in object.functions.iter() {
            let name = object.function_name(id);
            let throws = || Survey::new(object, &globals.maps, id).throws;
            let obstacle = if has_may_goto(&function.code) {
                Some(format!("{name} uses may_goto, whose budget belongs to a frame"))
            } else if object.is_program(id) && may_throw && throws() {
                Some(format!("{name} may call bpf_throw"))
            } else if callers.contains_key(&id) {
                None
            } else {
                function.lift().err().map(|why| format!("{name} cannot be moved: {why}"))
            };
            obstacles.of_targets.extend(obstacle.map(|obstacle| (id, obstacle)));
            if let Some(ProgramType::Tracepoint | ProgramType::RawTracepoint) =
                object.program_type(id)
            {
                obstacles.reaches.insert(id, reach(object, globals, callers, id, target));
            }
        }
        obstacles.add_timestamps(object, globals, target);
        obstacles
    }

    /// A read of `tstamp_type` must neither reach other code, nor go with the code after a call.
    fn add_timestamps(&mut self, object: &Object, globals: &Globals, target: Target) {
        let of = |id| Timestamps::of(object, globals, id, target);
        let readers = object.programs().filter(|&id| timestamps::may_read_type(object, id));
        let readers: Vec<FuncId> = readers.filter(|&id| of(id).may_read_type).collect();
        if readers.is_empty() || !object.programs().any(|id| of(id).may_use_time) {
            return;
        }
        for id in readers {
            let obstacle = format!(
                "{} reads skb->tstamp_type, which changes what tstamp means in a whole program",
                object.function_name(id)
            );
            let functions = object.reachable_functions(id).into_iter();
            self.of_entries.extend(functions.map(|function| (function, obstacle.clone())));
            self.of_targets.insert(id, obstacle);
        }
    }

    pub fn of_entry(&self, entry: FuncId) -> Option<&String> {
        self.of_entries.get(&entry)
    }

    /// Why `entry` cannot take in `target`.
    pub fn between(&self, object: &Object, entry: FuncId, target: FuncId) -> Option<String> {
        let section = |id| &object.sections[object.functions[id].section].name;
        let differs = match (object.program_type(entry), object.program_type(target)) {
            (Some(here), Some(there)) => {
                here != there
                    || section(entry).contains(".frags") != section(target).contains(".frags")
            }
            _ => false,
        };
        let reach = |id| self.reaches.get(&id).copied().unwrap_or_default();
        let is_one_event = section(entry) == section(target) && section(entry).contains('/');
        let name = object.function_name(target);
        if differs {
            Some(format!("{name} is another type of program"))
        } else if reach(target).at_most > reach(entry).at_least && !is_one_event && entry != target
        {
            Some(format!("{name} may read past the end of the caller's event"))
        } else {
            self.of_targets.get(&target).cloned()
        }
    }
}

fn reach(
    object: &Object,
    globals: &Globals,
    callers: &Callers,
    program: FuncId,
    target: Target,
) -> Reach {
    let mut reach = Reach::default();
    for id in object.reachable_functions(program) {
        let Some(caller) = callers.get(&id) else { return Reach { at_most: i32::MAX, ..reach } };
        let env = Environment::new(object, globals, id, target);
        Flow::walk(&caller.cfg, &Order::new(&caller.cfg), &env, |_, op, state| {
            let Some(&Op::Load { size, from, .. }) = op else { return };
            let end = from.const_offset().map(|offset| i32::from(offset) + size.bytes() as i32);
            let kind = state[from.base].kind;
            if kind == Kind::Context {
                reach.at_least = reach.at_least.max(end.unwrap_or(0));
            }
            if matches!(kind, Kind::Context | Kind::Unknown | Kind::MaybeFrame) {
                reach.at_most = reach.at_most.max(end.unwrap_or(i32::MAX));
            }
        });
    }
    reach
}
