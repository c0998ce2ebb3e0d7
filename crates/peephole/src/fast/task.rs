//! What the rewrites that read the current task share.

use ebpf_ir::helpers::GET_CURRENT_TASK_BTF;
use ebpf_ir::{Callee, KernelTest, KernelVersion, Op};

use super::imports::{Import, Task};
use super::obstacle::Obstacle;
use super::plan::{Plan, Price};
use super::scene::{Call, Scene};
use super::writer::Writer;

/// From here on, every type of program can get the typed task.
pub(super) const TYPED_TASK: KernelVersion = KernelVersion::new(5, 15);

/// A plan whose `write` starts with the task in `r0`. `prepare` goes before that.
pub(super) fn plan(
    scene: &Scene,
    call: &Call,
    prepare: Option<Op>,
    write: impl Fn(&mut Writer, Task) + Send + Sync + 'static,
) -> Result<Plan, Obstacle> {
    scene.may_import()?;
    if !scene.is_privileged() {
        return Err(Obstacle::Privilege);
    }
    let plan = Plan::new(call, Price::ManySlots, move |out| {
        out.ops(prepare.into_iter().chain([Op::call(Callee::Helper(GET_CURRENT_TASK_BTF))]));
        write(out, out.imports.task.expect("the plan imports the task"));
    });
    let (plan, oldest) = (plan.importing(Import::Task), scene.target.kernel);
    Ok(if oldest < TYPED_TASK { plan.behind(KernelTest::CAST, oldest) } else { plan })
}
