//! Programs in the kernel, and running them with `BPF_PROG_TEST_RUN`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::time::Duration;

use libbpf_sys as sys;

use crate::capabilities::Lowered;
use crate::libbpf::check;
use crate::log::{self, Answer};
use crate::{Cost, Error, Failure, Map, Options, ProgramType, Verdict};

/// More than any helper can add to a packet.
const GROWTH_BYTES: usize = 8192;
const WIDE_LOAD: u8 = 0x18;

/// A program in the kernel, kept alive by its descriptor and attached to nothing.
#[derive(Debug)]
pub struct Program {
    pub(crate) fd: OwnedFd,
    pub(crate) name: String,
    pub(crate) program_type: ProgramType,
}

/// What to run a program on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Input<'a> {
    packet: &'a [u8],
    context: &'a [u8],
    repeat: u32,
}

impl<'a> Input<'a> {
    /// An Ethernet frame; empty for the types that take none.
    pub fn new(packet: &'a [u8]) -> Self {
        Self { packet, ..Self::default() }
    }

    /// The context structure, such as `__sk_buff` or a raw tracepoint's arguments.
    #[must_use]
    pub fn context(self, context: &'a [u8]) -> Self {
        Self { context, ..self }
    }

    /// Runs the program this many times, each on the packet as the run before left it.
    #[must_use]
    pub fn repeat(self, repeat: u32) -> Self {
        Self { repeat, ..self }
    }
}

/// What a run gave.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// The low 32 bits of `r0`.
    pub verdict: u32,
    /// The packet afterwards.
    pub packet: Vec<u8>,
    /// The context afterwards, if one was given with a packet.
    pub context: Vec<u8>,
    /// The mean time of one run, which the kernel rounds down to whole nanoseconds.
    pub duration: Duration,
}

impl Program {
    /// Loads bare bytecode, in this machine's byte order, under the GPL.
    ///
    /// Where an instruction would hold a map's descriptor, it holds a position in `maps`.
    /// Of `options`, only the capabilities apply.
    pub fn load_raw(
        code: &[u8],
        program_type: ProgramType,
        maps: &[&Map],
        options: &Options,
    ) -> Result<(Self, Cost), Error> {
        let _lowered = Lowered::when(options.low_capabilities)?;
        let name = "raw".to_owned();
        match offer_raw(code, program_type, maps)? {
            Answer { fd: Some(fd), verdict: Verdict::Accepted(cost), .. } => {
                Ok((Self { fd, name, program_type }, cost))
            }
            Answer { verdict, .. } => crate::check_kernel().and(Err(not_loaded(name, &verdict))),
        }
    }

    /// The name of its function.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type it was loaded as.
    pub fn program_type(&self) -> ProgramType {
        self.program_type
    }

    /// Runs it once on an Ethernet frame.
    pub fn run(&self, packet: &[u8]) -> Result<Run, Error> {
        self.run_with(Input::new(packet))
    }

    /// Runs it on `input`.
    pub fn run_with(&self, input: Input<'_>) -> Result<Run, Error> {
        let has_packet = !input.packet.is_empty();
        let mut packet = vec![0; if has_packet { input.packet.len() + GROWTH_BYTES } else { 0 }];
        // A `syscall` program's context is written back in place, so the kernel gets a copy.
        let mut context_in = input.context.to_vec();
        let mut context =
            vec![0; if has_packet && !context_in.is_empty() { GROWTH_BYTES } else { 0 }];
        let or_null = |bytes: &mut [u8]| {
            if bytes.is_empty() { ptr::null_mut() } else { bytes.as_mut_ptr().cast() }
        };
        let mut options = sys::bpf_test_run_opts {
            sz: size_of::<sys::bpf_test_run_opts>() as _,
            data_in: if has_packet { input.packet.as_ptr().cast() } else { ptr::null() },
            data_size_in: input.packet.len() as u32,
            data_out: or_null(&mut packet),
            data_size_out: packet.len() as u32,
            ctx_in: or_null(&mut context_in),
            ctx_size_in: context_in.len() as u32,
            ctx_out: or_null(&mut context),
            ctx_size_out: context.len() as u32,
            repeat: input.repeat.min(i32::MAX as u32) as i32,
            ..Default::default()
        };
        // SAFETY: each pointer is null or covers the size beside it.
        check(unsafe { sys::bpf_prog_test_run_opts(self.fd.as_raw_fd(), &mut options) })
            .map_err(|error| Error::during(format!("run {}", self.name))(error))?;
        packet.truncate(options.data_size_out as usize);
        context.truncate(options.ctx_size_out as usize);
        let duration = Duration::from_nanos(options.duration.into());
        Ok(Run { verdict: options.retval, packet, context, duration })
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub(crate) fn not_loaded(program: String, verdict: &Verdict) -> Error {
    let failure = verdict.failure().cloned().unwrap_or_else(|| Failure::new("no reason given"));
    Error::NotLoaded { program, failure: Box::new(failure) }
}

pub(crate) fn offer_raw(code: &[u8], kind: ProgramType, maps: &[&Map]) -> Result<Answer, Error> {
    let (slots, rest) = code.as_chunks::<8>();
    if !rest.is_empty() {
        return Err(Error::Object("bytecode must be a whole number of 8-byte slots".to_owned()));
    }
    // SAFETY: an instruction is 8 bytes of plain data.
    let mut code: Vec<sys::bpf_insn> =
        slots.iter().map(|slot| unsafe { std::mem::transmute_copy(slot) }).collect();
    if let Err(reason) = code.iter_mut().try_for_each(|instruction| resolve(instruction, maps)) {
        return Ok(Verdict::unverifiable(reason).into());
    }
    // SAFETY: the strings are terminated, the count is the code's, and the descriptor is new.
    Ok(unsafe {
        log::ask(|options| {
            sys::bpf_prog_load(
                kind.0,
                c"raw".as_ptr(),
                c"GPL".as_ptr(),
                code.as_ptr(),
                code.len() as _,
                options,
            )
        })
    })
}

/// Gives a load of a map its descriptor, or says what the instruction needs that bytecode lacks.
fn resolve(instruction: &mut sys::bpf_insn, maps: &[&Map]) -> Result<(), String> {
    let by_descriptor = match u32::from(instruction.src_reg()) {
        _ if instruction.code != WIDE_LOAD => return Ok(()),
        sys::BPF_PSEUDO_MAP_FD | sys::BPF_PSEUDO_MAP_IDX => sys::BPF_PSEUDO_MAP_FD,
        sys::BPF_PSEUDO_MAP_VALUE | sys::BPF_PSEUDO_MAP_IDX_VALUE => sys::BPF_PSEUDO_MAP_VALUE,
        sys::BPF_PSEUDO_FUNC => return Err("it has a callback, which needs BTF".to_owned()),
        _ => return Ok(()),
    };
    // Left as it is, the number would name whatever this process has open there.
    let unknown = || format!("it uses map {}, whose definition is unknown", instruction.imm);
    instruction.imm = maps.get(instruction.imm as usize).ok_or_else(unknown)?.as_fd().as_raw_fd();
    instruction.set_src_reg(by_descriptor as u8);
    Ok(())
}
