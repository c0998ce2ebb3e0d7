//! What can be done about each call of one function.

use std::collections::HashSet;

use ebpf_ir::analysis::Environment;
use ebpf_ir::helpers::{L3_CSUM_REPLACE, L4_CSUM_REPLACE};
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
        // What becomes of a sum depends on the flags of the helpers that take it.
        let is_wanted = |helper| {
            suited(helper).next().is_some() || matches!(helper, L3_CSUM_REPLACE | L4_CSUM_REPLACE)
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
                    planned.extend(plan.edits.iter().map(|edit| edit.at));
                    plans.push((*row, plan));
                }
            }
            left.extend(obstacle.map(|obstacle| (call.helper, obstacle)));
        }
        Survey { cfg, plans, left }
    }
}
