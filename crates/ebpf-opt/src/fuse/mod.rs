//! Fusing a chain of programs into one.
//!
//! ```no_run
//! use ebpf_opt::fuse::{Chain, Member};
//!
//! let (firewall, balancer) = (std::fs::read("firewall.o")?, std::fs::read("balancer.o")?);
//! let members = [Member::new("firewall.o", &firewall), Member::new("balancer.o", &balancer)];
//! let output = Chain::new(members).name("ingress").fuse(&ebpf_opt::Options::new())?;
//! for rename in &output.report.merge.renames {
//!     println!("{} of {} is now {}", rename.from, rename.file, rename.to);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod inputs;
#[cfg(feature = "verify")]
mod live;
mod section;
pub(crate) mod whole;

use ebpf_opt_fuse::report::TailCalls;
pub use ebpf_opt_fuse::report::{Layout, MemberReport, Merge, NameKind, Rename};
use ebpf_opt_fuse::{ChainOptions, Fused, NewName, Settings};
pub use ebpf_opt_fuse::{Hook, MAX_MEMBERS, Unsettled};
use serde::Serialize;

pub use self::inputs::Member;
use self::inputs::Slot;
pub(crate) use self::inputs::{Choices, Files, check_placeholders, convert};
#[cfg(feature = "verify")]
pub use self::live::{Live, MemberState};
pub use crate::location::Location;
use crate::rewrite::{MemberWork, Memory, Origins, Rewrite};
use crate::{Error, ErrorKind, Level, Options, Output, Remedy, Result, Warning, WarningKind};

/// Programs that run one after another at one hook.
#[derive(Clone, Debug)]
#[must_use]
pub struct Chain<'a> {
    pub(crate) members: Vec<Member<'a>>,
    options: ChainOptions,
    choices: Choices,
    slots: Vec<Slot<'a>>,
    section: Option<String>,
}

/// What was fused, and how.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The fused program's name.
    pub program: String,
    /// Its section.
    pub section: String,
    /// The hook whose rule it follows.
    pub hook: Hook,
    /// That rule, in words.
    pub rule: String,
    /// The members, in the order in which they run.
    pub members: Vec<MemberReport>,
    /// How the members' objects were joined.
    #[serde(flatten)]
    pub merge: Merge,
    /// What became of tail calls, if they were to be inlined.
    pub tail_calls: Option<TailCalls>,
    /// What may not be as the user expects.
    pub warnings: Vec<Warning>,
    /// What the optimizer then did.
    pub optimization: crate::Report,
}

impl<'a> Chain<'a> {
    /// A chain whose members run in this order.
    pub fn new(members: impl IntoIterator<Item = Member<'a>>) -> Chain<'a> {
        let members = members.into_iter().collect();
        Chain {
            members,
            options: ChainOptions::default(),
            choices: Choices::default(),
            slots: Vec::new(),
            section: None,
        }
    }

    /// Follows this hook's rule, and not the one that the members' sections imply.
    pub fn hook(mut self, hook: Hook) -> Chain<'a> {
        self.options.hook = Some(hook);
        self
    }

    /// Calls the fused program this, and not `fused`.
    pub fn name(mut self, name: impl Into<String>) -> Chain<'a> {
        self.options.name = Some(name.into());
        self
    }

    /// Puts the fused program into this section, for a loader that looks for it there.
    pub fn section(mut self, name: impl Into<String>) -> Chain<'a> {
        self.section = Some(name.into());
        self
    }

    /// Counts each member's verdicts. With the `verify` feature, `Live` reads them.
    pub fn counters(mut self, counters: bool) -> Chain<'a> {
        self.options.counters = counters;
        self
    }

    /// Lets each member be turned off and on while the program is loaded.
    pub fn switches(mut self, switches: bool) -> Chain<'a> {
        self.options.switches = switches;
        self
    }

    /// Keeps each member's writable variables in maps of its own, so that those can be reused when
    /// another member changes.
    pub fn separate_variables(mut self, separate: bool) -> Chain<'a> {
        self.choices.separates_variables = separate;
        self
    }

    /// Makes one of all maps or variables with this name, or of those in sections with this name.
    pub fn share(mut self, name: impl Into<String>) -> Chain<'a> {
        self.choices.share.push(name.into());
        self
    }

    /// Gives a member's map, variable or function another name, or with the same one lets it keep a
    /// name that clashes. `member` is as for [`Chain::continue_on`].
    pub fn rename(
        mut self,
        member: impl Into<String>,
        from: impl Into<String>,
        to: impl Into<String>,
    ) -> Chain<'a> {
        self.choices.renames.push(NewName {
            member: member.into(),
            from: from.into(),
            to: to.into(),
        });
        self
    }

    /// Goes on to the next member after these verdicts, given by name or number. `member` is a
    /// program, a file, `FILE:PROG`, or a position from 1.
    pub fn continue_on(
        mut self,
        member: impl Into<String>,
        verdicts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Chain<'a> {
        self.options
            .continue_on
            .push((member.into(), verdicts.into_iter().map(Into::into).collect()));
        self
    }

    /// Orders XDP members as libxdp does: by priority, then by name.
    pub fn by_priority(mut self, by_priority: bool) -> Chain<'a> {
        self.options.by_priority = by_priority;
        self
    }

    /// Turns the members' tail calls into jumps. The slots can then no longer be changed at run time.
    pub fn inline_tail_calls(mut self, inline: bool) -> Chain<'a> {
        self.options.inline_tail_calls = inline;
        self
    }

    /// Says what a loader puts in a slot, for [`Chain::inline_tail_calls`].
    pub fn slot(mut self, slot: Slot<'a>) -> Chain<'a> {
        self.slots.push(slot);
        self
    }

    /// Says that a program array never holds anything but its known slots.
    pub fn closed(mut self, map: impl Into<String>) -> Chain<'a> {
        self.choices.closed.push(map.into());
        self
    }

    /// Fuses members even if their tail calls, which now count together, may pass the kernel's 33.
    pub fn share_tail_calls(mut self, share: bool) -> Chain<'a> {
        self.options.share_tail_calls = share;
        self
    }

    /// Gives the output this licence, whatever the members have.
    pub fn license(mut self, text: impl Into<String>) -> Chain<'a> {
        self.choices.license = Some(text.into());
        self
    }

    /// Makes one object with one program that gives the chain's verdict. An error's
    /// [`input`](Error::input) counts the members, then the slots that name a file.
    pub fn fuse(&self, options: &Options) -> Result<Output<Report>> {
        if !self.slots.is_empty() && !self.options.inline_tail_calls {
            let message = "slots have no effect unless tail calls are inlined";
            return Err(Error::new(ErrorKind::Usage, message).with(Remedy::InlineTailCalls));
        }
        let files = Files::read(&self.members, &self.slots)?.with_placeholders(options);
        let settings = files.settings(&self.choices, options);
        let memory = Memory::default();
        let mut attempt = self.attempt(&files, &settings, (options, options), &memory);
        if attempt.as_ref().is_err_and(|error| {
            matches!(error.cause().downcast_ref(), Some(ebpf_opt_fuse::Error::Limit { .. }))
        }) {
            // Frames may yet be packed, or laid over each other.
            let settings = Settings { defers_frames: true, ..settings.clone() };
            let is_fitted = |output: &Output<Report>| {
                output.report.warnings.iter().any(|it| it.kind == WarningKind::Fitted)
            };
            attempt = self
                .attempt(&files, &settings, (options, options), &memory)
                .ok()
                .filter(is_fitted)
                .map_or(attempt, Ok);
        }
        let is_rejected = |error: &Error| !error.rejected_programs().is_empty();
        if attempt.as_ref().is_err_and(is_rejected)
            && self.options.inline_tail_calls
            && options.level != Level::Off
        {
            // What was done to the members before they were joined is beyond the usual retries.
            let off = options.clone().level(Level::Off);
            attempt = self.attempt(&files, &settings, (&off, options), &memory).map(|mut output| {
                let warning = "the verifier rejected the result, so repeated work between inlined programs was left in";
                output.report.warnings.push(WarningKind::SeamsKept.saying(warning));
                output
            });
        }
        let mut output = attempt.map_err(|error| {
            if error.is_too_costly { self.with_costs(error, &memory) } else { error }
        })?;
        // Only now, since the passes and the verifier learn the program's type from its section.
        if let Some(name) = &self.section {
            output.bytes = section::moved(&output.bytes, &output.report.program, name)?;
            output.report.section.clone_from(name);
        }
        Ok(output)
    }

    /// The members' order, their rule and the new names, as [`Chain::fuse`] would have them.
    #[cfg(feature = "verify")]
    pub(crate) fn outline(&self) -> Result<Fused> {
        let files = Files::read(&self.members, &[])?;
        let mut settings = files.settings(&self.choices, &Options::new().level(Level::Off));
        // Licences have no bearing on any of that, so none may stand in the way.
        (settings.license, settings.is_outline) = (Some("GPL".to_owned()), true);
        ebpf_opt_fuse::fuse(
            &files.inputs(),
            self.members.len(),
            &self.options,
            &settings,
            |_, _| {},
        )
        .map_err(convert)
    }

    fn attempt(
        &self,
        files: &Files,
        settings: &Settings,
        (for_members, options): (&Options, &Options),
        memory: &Memory,
    ) -> Result<Output<Report>> {
        let mut work = Ok(MemberWork::default());
        let before_joining =
            |object: &mut _, members: &[_]| work = MemberWork::run(object, members, for_members);
        let Fused {
            object,
            program,
            section,
            hook,
            rule,
            members,
            merge,
            tail_calls,
            made_of,
            mut warnings,
            ..
        } = ebpf_opt_fuse::fuse(
            &files.inputs(),
            self.members.len(),
            &self.options,
            settings,
            before_joining,
        )
        .map_err(convert)?;
        check_placeholders(&object, options)?;
        let mut joined = made_of.clone();
        joined.retain(|(name, parts)| *name == program || parts.len() > 1);
        let rewrite = || Rewrite {
            object: object.clone(),
            origins: Origins::Derived { inputs: files.contents(), made_of: made_of.clone() },
        };
        let (work, mut rest) = (work?, renamed(options, &merge));
        rest.fuel = rest.fuel.map(|fuel| fuel - work.rewrites());
        // A refusal has no way out, so it rests on the settings that the objects have.
        let (output, fitted) = whole::finish(
            (files, &merge, &joined),
            rewrite,
            (whole::Settings::AsInObject, Some(|_| true)),
            &rest,
            memory,
        )?;
        warnings.extend(fitted);
        let Output { bytes, report: mut optimization } = output;
        work.add_to(&mut optimization, &program);
        let rule = rule.to_owned();
        Ok(Output {
            bytes,
            report: Report {
                program,
                section,
                hook,
                rule,
                members,
                merge,
                tail_calls,
                warnings,
                optimization,
            },
        })
    }

    /// Adds each member's share of the verifier's work to a rejection.
    fn with_costs(&self, error: Error, memory: &Memory) -> Error {
        let shares = self.members.iter().map(|member| {
            let kernels = memory.recall(member.bytes);
            let programs = kernels.iter().flat_map(|kernel| &kernel.programs);
            let own =
                programs.filter(|program| member.program.is_none_or(|name| name == program.name));
            let costliest = own
                .filter_map(|program| Some((program.cost.as_ref()?.processed, &program.name)))
                .max();
            costliest.map_or(format!("{} unknown", member.file), |(processed, name)| {
                format!("{name} {processed}")
            })
        });
        let shares = shares.collect::<Vec<_>>().join(", ");
        let advice = "The verifier's limit is 1000000 processed instructions; past it, split the chain. Each member's share";
        Error::new(ErrorKind::Rejected, format!("{error}\n{advice}: {shares}"))
    }
}

/// The options for a merged object, in which the functions to keep may have new names.
pub(crate) fn renamed(options: &Options, merge: &Merge) -> Options {
    let new_names = |name: &String| {
        let renames = merge.renames.iter();
        let renames = renames.filter(|it| it.kind == NameKind::Function && it.from == *name);
        let names: Vec<String> = renames.map(|rename| rename.to.clone()).collect();
        if names.is_empty() { vec![name.clone()] } else { names }
    };
    Options { keep: options.keep.iter().flat_map(new_names).collect(), ..options.clone() }
}
