//! `fuse` and `inline` try `fit` unasked, so it must leave what others may attach to.

use ebpf_ir::{Binding, Object};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{Level, Options};

use crate::support::*;

const TAIL_CALL: &str = "r1 = r6; r2 = sym6 ll; r3 = 0; call 12";

fn binding(bytes: &[u8], function: &str) -> Option<Binding> {
    let object = Object::read(bytes).unwrap();
    Some(object.symbols[object.functions[object.function_named(function)?].symbol?].binding)
}

#[test]
fn a_chain_is_refused_sooner_than_lose_a_function() {
    // With its tail call the member is itself called, which makes a ninth frame.
    let count = "r1 = sym1 ll; r0 = 1; lock *(u64 *)(r1 + 0) += r0; ".repeat(4);
    let mut functions = vec![("f0".to_owned(), format!("{count}exit"))];
    functions.extend(
        (1..7).map(|n| (format!("f{n}"), format!("call fn{0}; call fn{0}; {count}exit", n - 1))),
    );
    let mut all = Vec::from_iter(functions.iter().map(|(name, text)| (".text", &**name, &**text)));
    let deep = format!("r6 = r1; call fn6; call fn6; {TAIL_CALL}; r0 = 2; exit");
    all.extend([("xdp", "deep", &*deep), ("xdp", "last", "r0 = 1; exit")]);
    let bytes = assembled(&all);
    let chain = || chain_of(&bytes, &["deep", "last"]);

    assert_refused(chain(), &["nested calls"]);
    let size = Options::new().level(Level::Size);
    assert!(chain().fuse(&size.clone().skip("inline")).is_err());
    let output = chain().fuse(&size).unwrap();
    assert!(functions.iter().any(|(name, _)| binding(&output.bytes, name).is_none()));
}

#[test]
fn inlined_tail_calls_leave_a_function_as_it_was_declared() {
    // Each program costs the verifier more than half its million.
    let count = "lock *(u64 *)(r1 + 0) += r0; ".repeat(2000);
    let (digest, calls) = (format!("r1 = sym1 ll; r0 = 1; {count}exit"), "call fn0; ".repeat(300));
    let bytes = assembled(&[
        (".text", "digest", &digest),
        ("xdp", "first", &format!("r6 = r1; {calls}{TAIL_CALL}; r0 = 2; exit")),
        ("xdp", "second", &format!("{calls}r0 = 1; exit")),
    ]);
    let inliner = Inliner::new("in.o", &bytes).slot(Slot::new("jumps", 0, "second"));
    let digest_after = |options| binding(&inliner.inline(&options).unwrap().bytes, "digest");
    assert_eq!(digest_after(Options::new()), Some(Binding::Local));
    assert_ne!(digest_after(Options::new().level(Level::Size)), Some(Binding::Local));
}
