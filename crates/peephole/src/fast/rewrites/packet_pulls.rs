//! Pulls bytes into the linear part only if they are not there.
//!
//! ```text
//! bpf_skb_pull_data(skb, 54)    =>    if data + 54 > data_end:
//!                                         bpf_skb_pull_data(skb, 54)
//! ```
//!
//! The helper also unclones the packet. Nothing depends on that: helpers that write do it for
//! themselves, and the kernel does it first thing in a program that writes directly.

use ebpf_ir::helpers::SKB_PULL_DATA;
use ebpf_ir::{Op, Reg::*};

use crate::fast::obstacle::Obstacle;
use crate::fast::packet::Window;
use crate::fast::plan::{Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[SKB_PULL_DATA], plan };

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let end = Window::new(scene, call, false, false)?;
    Ok(Plan::new(call, Price::Paths, move |out| {
        end.open(out, 0);
        out.ops([Op::mov(R0, 0)]);
    }))
}
