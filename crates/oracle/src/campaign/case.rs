//! Generated programs, and the ways in which they are handed to the product.

use std::fmt::Display;

use ebpf_ir::Object;
use ebpf_opt::fuse::{Chain, Member};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{ErrorKind, KernelVersion, Output, Report};
use fastrand::Rng;

use super::{Failure, INPUTS, Settings, Symptom, attempt};
use crate::behaviour::Behaviour;
use crate::generate::{
    Input, JUMPS, PROGRAM, Recipe, dispatcher, inputs, maps, maps_with_page, object,
};
use crate::image::{Context, Image, Program};
use crate::isa::{Op, Order, Wide, decode, encode, listing};
use crate::link::link_on;
use crate::machine::{Circumstances, helper};

/// What the product is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[allow(missing_docs)]
pub enum Job {
    Optimize,
    Fuse,
    Inline,
    /// Optimizes programs of costly calls, with `-O fast`.
    Fast,
}

#[derive(Clone, Debug)]
enum Form {
    Object,
    Bare,
    /// For each member, the verdicts after which the next one runs.
    Chain(Vec<Vec<i32>>),
    /// The first program makes tail calls, and the others fill the slots.
    Slots,
}

/// Programs that share their maps, and inputs for them.
#[derive(Clone)]
pub(super) struct Case {
    pub image: Image,
    pub inputs: Vec<Input>,
    /// Whether the output may have kfuncs and CO-RE records.
    pub needs_loader: bool,
    form: Form,
}

/// What the product made of a case.
pub(super) struct Outcome {
    pub bytes: Vec<u8>,
    pub report: Report,
    /// The first program is the output. Any others are the originals that it may still call.
    pub image: Image,
}

fn error(error: impl Display) -> Failure {
    Symptom::Error.with(error)
}

/// Deals the steps out to programs of one type. Some begin alike, which leaves work to share.
fn parts(recipe: &Recipe, count: usize, rng: &mut Rng) -> Vec<Recipe> {
    let length = recipe.steps.len().div_ceil(count);
    let part = |index: usize| {
        let own = recipe.steps.iter().skip(index * length).take(length);
        if rng.u8(..5) < 2 {
            let shared = &recipe.steps[..rng.usize(..=length).min(index * length)];
            Recipe { style: recipe.style, steps: shared.iter().chain(own).copied().collect() }
        } else {
            Recipe {
                style: rng.u64(..1 << 60) * 3 + recipe.style % 3,
                steps: own.copied().collect(),
            }
        }
    };
    (0..count).map(part).collect()
}

impl Case {
    pub fn new(recipe: &Recipe, job: Job, any_order: bool) -> Self {
        let mut rng = Rng::with_seed(!recipe.style);
        let is_bare = rng.u8(..4) == 0 && job == Job::Optimize;
        let is_big = rng.u8(..6) == 0 && any_order && !is_bare;
        let order = if is_big { Order::Big } else { Order::Little };
        let (programs, form) = match job {
            Job::Optimize => {
                (vec![recipe.program()], if is_bare { Form::Bare } else { Form::Object })
            }
            Job::Fast => (vec![recipe.program_of_costly_calls()], Form::Object),
            Job::Fuse => {
                let members = parts(recipe, rng.usize(2..5), &mut rng);
                let mut verdicts = |_| (-1..4).filter(|_| rng.u8(..5) > 0).collect();
                let continues = members.iter().map(&mut verdicts).collect();
                (members.iter().map(Recipe::program).collect(), Form::Chain(continues))
            }
            Job::Inline => {
                // Only XDP programs make tail calls, and no multiple of three gives one.
                let style = recipe.style / 6 * 3 + 1;
                let parts = parts(&Recipe { style, ..recipe.clone() }, 3, &mut rng);
                let program = |(index, part): (usize, &Recipe)| match index == 0 || rng.bool() {
                    true => part.program_with_tail_call(),
                    false => part.program(),
                };
                (parts.iter().enumerate().map(program).collect(), Form::Slots)
            }
        };
        let maps = if job == Job::Fast { maps_with_page() } else { maps() };
        let mut image = Image { order, maps, programs, ..Image::default() };
        for (index, program) in (0..).zip(&mut image.programs).skip(1) {
            program.name = format!("program{index}");
            let slot = (job == Job::Inline).then(|| (order.word(index - 1), order.word(index)));
            image.maps[JUMPS as usize].initial.extend(slot);
        }
        let mut inputs = Vec::from_iter(inputs(&image, recipe.style).take(INPUTS));
        for input in inputs.iter_mut().filter(|_| job == Job::Fast) {
            input.circumstances = Circumstances::random(&mut rng, input.packet.len());
        }
        Self { inputs, image, needs_loader: job == Job::Fast, form }
    }

    /// What the output must behave like. A chain's members are called in turn, as libxdp does.
    pub fn reference(&self) -> Image {
        let programs = match &self.form {
            Form::Chain(continues) => vec![dispatcher(&self.image.programs, continues)],
            _ => self.image.programs.clone(),
        };
        Image { programs, ..self.image.clone() }
    }

    /// Whether tail calls can form a cycle, which becomes a loop when they are inlined.
    pub fn may_call_in_circles(&self) -> bool {
        let calls = |program: &Program| program.code.contains(&Op::Helper(helper::TAIL_CALL));
        matches!(self.form, Form::Slots) && self.image.programs[1..].iter().any(calls)
    }

    pub fn with_code(&self, program: usize, code: &[Op]) -> Self {
        let mut case = self.clone();
        case.image.programs[program].code = code.to_vec();
        case
    }

    pub fn never_faults(&self) -> bool {
        let reference = self.reference();
        self.inputs.iter().all(|input| Behaviour::interpreted(&reference, PROGRAM, input).is_ok())
    }

    pub fn file(&self, program: &Program) -> Result<Vec<u8>, Failure> {
        match self.form {
            Form::Bare => Ok(encode(&program.code, Order::Little)),
            _ => object(&Image { programs: vec![program.clone()], ..self.image.clone() })
                .write()
                .map_err(error),
        }
    }

    pub fn rewrite(&self, settings: Settings) -> Result<Outcome, Failure> {
        let programs = &self.image.programs;
        let files = programs.iter().map(|program| self.file(program));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let (options, maps) = (settings.options(), self.image.maps.iter().map(|map| &map.name));
        match &self.form {
            Form::Object | Form::Bare => self.optimize(&files[0], settings),
            Form::Chain(continues) => {
                let members =
                    programs.iter().zip(&files).map(|(p, file)| Member::new(&p.name, file));
                let mut chain = maps
                    .fold(Chain::new(members).name(PROGRAM).share_tail_calls(true), Chain::share);
                for (position, verdicts) in (1..).zip(continues) {
                    if programs[0].context == Context::Xdp {
                        let verdicts = verdicts.iter().filter(|&&verdict| verdict >= 0);
                        chain =
                            chain.continue_on(format!("{position}"), verdicts.map(i32::to_string));
                    }
                }
                // Without `CAP_PERFMON` few loops pass, and the product rightly refuses a chain in which one no longer would.
                let fused = attempt(|| match chain.fuse(&options) {
                    Err(error)
                        if error.kind() == ErrorKind::Rejected
                            && programs.iter().any(Program::has_loop) =>
                    {
                        chain.fuse(&options.privileged(true))
                    }
                    other => other,
                });
                let Output { bytes, report, .. } = fused?;
                self.outcome(bytes, report.optimization, settings)
            }
            Form::Slots => {
                let mut inliner = maps.fold(Inliner::new(PROGRAM, &files[0]), Inliner::share);
                for (index, (Program { name, .. }, file)) in
                    (0..).zip(programs.iter().zip(&files).skip(1))
                {
                    let jumps = &self.image.maps[JUMPS as usize].name;
                    inliner = inliner.slot(Slot::new(jumps, index, name).from_file(name, file));
                }
                let Output { bytes, report, .. } = attempt(|| inliner.inline(&options))?;
                self.outcome(bytes, report.optimization, settings)
            }
        }
    }

    /// Optimizes a file of the kind that [`Case::rewrite`] gives.
    pub fn optimize(&self, file: &[u8], settings: Settings) -> Result<Outcome, Failure> {
        let is_xdp = self.image.programs[0].context == Context::Xdp;
        let program_type = if is_xdp { "xdp" } else { "sched_cls" };
        let Output { bytes, report, .. } = attempt(|| match self.form {
            Form::Bare => ebpf_opt::optimize_raw(file, program_type.parse()?, &settings.options()),
            _ => ebpf_opt::optimize(file, &settings.options()),
        })?;
        self.outcome(bytes, report, settings)
    }

    fn outcome(
        &self,
        bytes: Vec<u8>,
        report: Report,
        settings: Settings,
    ) -> Result<Outcome, Failure> {
        let code = match self.form {
            Form::Bare => decode(&bytes, Order::Little).map_err(error)?,
            _ => self.linked(&Object::read(&bytes).map_err(error)?, settings.runs_on)?,
        };
        Ok(Outcome {
            bytes,
            report,
            image: Image { kernel: settings.runs_on, ..self.with_output(code) },
        })
    }

    /// The image in which `code` takes the place of what was rewritten.
    pub fn with_output(&self, code: Vec<Op>) -> Image {
        let mut image = self.image.clone();
        image.programs[0].code = code;
        if let Form::Chain(_) = self.form {
            image.programs.truncate(1);
        }
        image
    }

    /// The code of the output's program, with maps numbered as in this case.
    fn linked(&self, object: &Object, kernel: KernelVersion) -> Result<Vec<Op>, Failure> {
        let Image { maps, programs, .. } = link_on(object, kernel).map_err(error)?;
        let program = programs.into_iter().find(|program| program.name == PROGRAM);
        let mut code = program.ok_or_else(|| error("the program is gone"))?.code;
        for op in &mut code {
            if let Op::LoadWide { value: Wide::Map(map) | Wide::MapValue(map, _), .. } = op {
                let name = &maps[*map as usize].name;
                let own = self.image.maps.iter().position(|own| own.name == *name);
                *map = own.ok_or_else(|| error(format!("{name} is a new map")))? as u32;
            }
        }
        Ok(code)
    }
}

impl Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Image { order, programs, .. } = &self.image;
        writeln!(f, "{:?}, {:?}, {order:?}-endian", programs[0].context, self.form)?;
        programs
            .iter()
            .try_for_each(|program| write!(f, "{}:\n{}", program.name, listing(&program.code)))
    }
}
