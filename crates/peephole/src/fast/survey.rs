//! What can be done about each call of one function.

use std::collections::HashSet;

use ebpf_ir::analysis::Environment;
use ebpf_ir::helpers::{GET_CURRENT_TASK, L3_CSUM_REPLACE, L4_CSUM_REPLACE, PROBE_READ_KERNEL};
use ebpf_ir::{Cfg, Object, Target};

use super::obstacle::Obstacle;
use super::plan::{Plan, Rewrite};
use super::scene::Scene;

pub(crate) struct Survey {
    /// The function that the plans are for.
    pub cfg: Cfg,
    /// Each with the row of its rewrite. No two are about the same call.
    pub plans: Vec<(usize, Plan)>,
    /// The helpers of the other calls that some rewrite is for.
    pub left: Vec<(i32, Obstacle)>,
}

impl Survey {
    /// The first of `rewrites` that has a plan for a call gets it, and the last says why none has.
    pub fn new(
        object: &Object,
        target: Target,
        env: Environment,
        cfg: Cfg,
        rewrites: &[(usize, Rewrite)],
    ) -> Survey {
        let suited = |helper| rewrites.iter().filter(move |it| it.1.helpers.contains(&helper));
        // Some rewrites look at the calls that take what their own gives.
        let is_wanted = |helper| {
            suited(helper).next().is_some()
                || matches!(helper, L3_CSUM_REPLACE | L4_CSUM_REPLACE | PROBE_READ_KERNEL)
        };
        let scene = Scene::new(object, target, env, &cfg, is_wanted);
        let (mut plans, mut left, mut planned) = (Vec::new(), Vec::new(), HashSet::new());
        for call in &scene.calls {
            let mut obstacle = None;
            for (row, rewrite) in suited(call.helper) {
                if planned.contains(&call.at) {
                    break;
                }
                let plan = if env.strict_alignment {
                    Err(Obstacle::Alignment)
                } else {
                    (rewrite.plan)(&scene, call)
                };
                obstacle = plan.as_ref().err().copied();
                if let Ok(plan) = plan {
                    let edits = plan.edits.iter().filter(|_| !plan.is_for_old_kernels);
                    planned.extend(edits.map(|edit| edit.at));
                    let may_repeat = scene.order.in_loop(call.at.0) || !env.is_entry;
                    plans.push((*row, Plan { may_repeat, ..plan }));
                }
            }
            // Getting the task is no call to be rid of: only the reads that start there are.
            let obstacle = obstacle.filter(|_| call.helper != GET_CURRENT_TASK);
            left.extend(obstacle.map(|obstacle| (call.helper, obstacle)));
        }
        Survey { cfg, plans, left }
    }
}
