//! Checks each step within a function, and shows it to an observer.

use ebpf_ir::{Cfg, FuncId, Object, Step};

use crate::Error;
use crate::passes::passes as all_passes;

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
            let replaces_calls =
                all_passes().any(|pass| pass.replaces_calls() && passes.contains(&pass.name));
            let (object, function) = (self.object, self.function);
            observer(&Step { object, function, passes, replaces_calls, before, after });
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
