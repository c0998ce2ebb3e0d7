//! Long chains, made from the fixtures.

use anyhow::Result;
use ebpf_ir::Object;
use ebpf_opt::fuse::{Chain, Member};
use ebpf_opt_benches::fixture;

/// A port that lies among those of the rules, and that none of them drops.
pub const OPEN_PORT: u16 = 2001;

/// The port that rule `n` of a chain drops.
pub fn dropped_port(n: usize) -> u16 {
    (1000 + n * n * 7 + n * 13) as u16
}

/// Files of one program each.
pub struct Members {
    pub files: Vec<(String, Vec<u8>)>,
    program: &'static str,
    shared: &'static [&'static str],
}

impl Members {
    /// Filters for `hook` that each drop another UDP port.
    pub fn rules(hook: &str, count: usize) -> Result<Members> {
        let original = Object::read(&fixture(&format!("chains/rule_{hook}.o"))?)?;
        let rule = |n: usize| {
            let (mut object, port) = (original.clone(), dropped_port(n));
            let slots = object.functions.iter_mut().flat_map(|(_, one)| &mut one.code.slots);
            let tests = slots.filter(|slot| slot.raw.imm == i32::from(dropped_port(0).to_be()));
            tests.for_each(|slot| slot.raw.imm = port.to_be().into());
            Ok((format!("{n}.o"), object.write()?))
        };
        Ok(Members {
            files: (0..count).map(rule).collect::<Result<_>>()?,
            program: "rule",
            shared: &[],
        })
    }

    /// Copies of one program, which have the maps in `shared` in common.
    pub fn copies(
        file: &str,
        program: &'static str,
        shared: &'static [&'static str],
        count: usize,
    ) -> Result<Members> {
        let mut object = Object::read(&fixture(&format!("{file}.o"))?)?;
        let others =
            Vec::from_iter(object.programs().filter(|&id| object.function_name(id) != program));
        others.into_iter().for_each(|id| _ = object.functions.remove(id));
        let bytes = object.write()?;
        let files = (0..count).map(|n| (format!("{n}.o"), bytes.clone())).collect();
        Ok(Members { files, program, shared })
    }

    pub fn chain(&self) -> Chain<'_> {
        let members =
            self.files.iter().map(|(name, bytes)| Member::new(name, bytes).program(self.program));
        self.shared.iter().copied().fold(Chain::new(members), Chain::share)
    }

    pub fn fuse(&self, options: &ebpf_opt::Options) -> Result<Vec<u8>> {
        Ok(self.chain().fuse(options)?.bytes)
    }
}
