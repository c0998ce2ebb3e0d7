//! Checks each step within a function, and shows it to an observer.

use ebpf_ir::{Cfg, FuncId, Object};

use crate::Error;
use crate::passes::passes;

/// One step that changed a function. Block ids mean the same on both sides.
pub struct Step<'a> {
    /// The object, for the symbols and CO-RE records that the code names.
    pub object: &'a Object,
    /// The function.
    pub function: FuncId,
    /// The passes that fired.
    pub passes: &'a [&'static str],
    /// The function before.
    pub before: &'a Cfg,
    /// The function after.
    pub after: &'a Cfg,
}

impl Step<'_> {
    /// Whether it puts code in the place of helpers' calls. Such a step does nothing else.
    pub fn replaces_calls(&self) -> bool {
        passes().any(|pass| pass.replaces_calls() && self.passes.contains(&pass.name))
    }
}

/// Is shown each step within a function, from any thread.
pub type Observer<'a> = &'a (dyn Fn(&Step) + Sync);

pub(crate) struct Watch<'a> {
    object: &'a Object,
    function: FuncId,
    checks_each_step: bool,
    /// An original may read unset registers itself.
    may_read_unset: bool,
    /// With the function as it last saw it.
    observer: Option<(Observer<'a>, Cfg)>,
}

impl<'a> Watch<'a> {
    pub fn new(
        object: &'a Object,
        function: FuncId,
        cfg: &Cfg,
        checks_each_step: bool,
        observer: Option<Observer<'a>>,
    ) -> Watch<'a> {
        let observer = observer.map(|observer| (observer, cfg.clone()));
        let may_read_unset = !cfg.unset_reads().is_empty();
        Watch { object, function, checks_each_step, may_read_unset, observer }
    }

    pub fn step(&mut self, passes: &[&'static str], after: &Cfg) -> Result<(), Error> {
        if self.checks_each_step {
            self.check(passes, after)?;
        }
        if let Some((observer, before)) = &mut self.observer {
            observer(&Step { object: self.object, function: self.function, passes, before, after });
            before.clone_from(after);
        }
        Ok(())
    }

    /// Blames `passes` for whatever is wrong with the graph.
    pub fn check(&self, passes: &[&str], cfg: &Cfg) -> Result<(), Error> {
        let fault = cfg.check().err().map(|violation| violation.to_string()).or_else(|| {
            let (block, op) = cfg.unset_reads().pop().filter(|_| !self.may_read_unset)?;
            Some(format!("`{op}` in {block} reads an unset register"))
        });
        fault.map_or(Ok(()), |fault| {
            let function = self.object.function_name(self.function).into_owned();
            Err(Error::Broken { passes: passes.join(", "), function, fault })
        })
    }
}
