//! The calls that take and give back what a cancelled program must not keep.
//!
//! An object does not say which kfuncs acquire. But a program that loads gives back all that it
//! takes, so whatever reaches a releasing call was acquired, and that call is the way to release it.

use ebpf_ir::resources::{Handle, Release};
use ebpf_ir::{Callee, Object, kfuncs};

/// A call that may take a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Acquire {
    pub handle: Handle,
    /// What undoes it, if that is known without seeing the program do so.
    pub undo: Option<Callee>,
}

fn kfunc(object: &Object, name: &str) -> Option<Callee> {
    let symbol = object.symbol_named(name).or_else(|| object.symbol_named(&format!("{name}_impl")));
    symbol.map(Callee::Extern)
}

/// The name of a kfunc that is called. Anything else has the empty one.
pub(crate) fn kfunc_name(object: &Object, callee: Callee) -> &str {
    if let Callee::Extern(symbol) = callee { object.symbol_name(symbol) } else { "" }
}

/// What a helper or kfunc takes.
pub(crate) fn acquired_by(object: &Object, callee: Callee, gives_pointer: bool) -> Option<Acquire> {
    if let Some((handle, undo)) = callee.helper().and_then(|helper| helper.acquires()) {
        return Some(Acquire { handle, undo: Some(Callee::Helper(undo)) });
    }
    let name = kfunc_name(object, callee);
    let handle = kfuncs::acquires(name).or(gives_pointer.then_some(Handle::Result))?;
    let undo = match handle {
        Handle::Result => kfuncs::releaser(name),
        Handle::Section(end) => Some(end),
        Handle::Stack(_) | Handle::SpinLock => None,
    };
    Some(Acquire { handle, undo: undo.and_then(|name| kfunc(object, name)) })
}

/// What a helper or kfunc gives back.
pub(crate) fn released_by(object: &Object, callee: Callee) -> Option<Release> {
    match callee.helper() {
        Some(helper) => helper.releases(),
        None => kfuncs::releases(kfunc_name(object, callee)),
    }
}
