//! Guarding, loading and calling the fixtures.

use ebpf_ir::Object;
use ebpf_opt::guard::{
    CONTROL_MAP, Control, Guard, HEAP_MAP, Heap, Live, Location, OnCancel, Report,
};
use ebpf_opt::{Level, Options, Output};
use ebpf_opt_verify::{Loaded, testing};

pub const XDP_DROP: u32 = 1;
pub const XDP_PASS: u32 = 2;
pub const XDP_TX: u32 = 3;

/// Ends a test that needs a kernel if there is none.
macro_rules! need_kernel {
    () => {
        if !ebpf_opt_verify::testing::has_kernel() {
            return;
        }
    };
}
pub(crate) use need_kernel;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/guard");

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{FIXTURES}/{name}.o")).unwrap()
}

pub fn edited(name: &str, edit: impl FnOnce(&mut Object)) -> Vec<u8> {
    let mut object = Object::read(&fixture(name)).unwrap();
    edit(&mut object);
    object.write().unwrap()
}

/// A fixture with just one of its programs.
pub fn only(name: &str, program: &str) -> Vec<u8> {
    edited(name, |object| {
        let others =
            Vec::from_iter(object.programs().filter(|&id| object.function_name(id) != program));
        others.into_iter().for_each(|id| _ = object.functions.remove(id));
    })
}

pub fn passing(object: &[u8]) -> Guard<'_> {
    Guard::new(object).on_cancel(OnCancel::Pass)
}

pub fn guarded(name: &str) -> Output<Report> {
    passing(&fixture(name)).guard(&Options::new()).unwrap()
}

/// Names the folder in which a guest finds what the host has guarded for it.
pub const PREPARED: &str = "EBPF_OPT_GUARDED";

pub fn prepared(name: &str) -> Option<Vec<u8>> {
    std::env::var(PREPARED).ok().map(|folder| std::fs::read(format!("{folder}/{name}")).unwrap())
}

/// The ways to guard that give different code. An emulated kernel gets only the usual one.
pub fn each_way() -> Vec<Options> {
    let all = [
        Options::new(),
        Options::new().level(Level::Off),
        Options::new().level(Level::Size).strict_alignment(true),
    ];
    all.into_iter().take(if testing::in_guest() { 1 } else { 3 }).collect()
}

/// A guarded object in the kernel.
pub struct Running {
    pub bytes: Vec<u8>,
    pub loaded: Loaded,
}

impl Running {
    pub fn new(name: &str) -> Running {
        Running::with(name, &Options::new())
    }

    pub fn with(name: &str, options: &Options) -> Running {
        Running::of(
            prepared(name).unwrap_or_else(|| passing(&fixture(name)).guard(options).unwrap().bytes),
        )
    }

    pub fn of(bytes: Vec<u8>) -> Running {
        let loaded = ebpf_opt_verify::load(&bytes, &Default::default());
        Running { loaded: loaded.unwrap_or_else(|error| panic!("{error}: {error:#?}")), bytes }
    }

    pub fn control(&self) -> Control {
        Control::map(self.loaded.map(CONTROL_MAP).unwrap()).unwrap()
    }

    pub fn heap(&self) -> Heap {
        Heap::map(self.loaded.map(CONTROL_MAP).unwrap(), self.loaded.map(HEAP_MAP).unwrap())
            .unwrap()
    }

    pub fn map_id(&self, name: &str) -> u32 {
        self.loaded.map(name).unwrap().id().unwrap()
    }

    pub fn live(&self) -> Live {
        Live::find(&[Location::MapId(self.map_id(CONTROL_MAP))]).unwrap()
    }

    pub fn variable(&self, name: &str) -> u64 {
        self.heap().variable(&self.bytes, name).unwrap()
    }

    /// The result of a program made by `CALLABLE`, or its verdict if it did not get to the end.
    pub fn try_call(&self, program: &str, a: u64, b: u64) -> Result<u64, u32> {
        let packet = [a, b, 0].map(u64::to_ne_bytes).concat();
        let run = self.loaded.program(program).unwrap().run(&packet).unwrap();
        if run.verdict == XDP_TX { Ok(word(&run.packet[16..])) } else { Err(run.verdict) }
    }

    #[track_caller]
    pub fn call(&self, program: &str, a: u64, b: u64) -> u64 {
        self.try_call(program, a, b).unwrap_or_else(|verdict| panic!("{program} gave {verdict}"))
    }
}

pub fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(*bytes.first_chunk().unwrap())
}

/// An Ethernet frame with a UDP datagram, from 10.0.0.2:4000 to 10.0.0.1.
pub fn datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    let length = |headers: usize| ((headers + payload.len()) as u16).to_be_bytes();
    let ethernet = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0];
    let ip = [&[0x45, 0][..], &length(28), &[0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 2, 10, 0, 0, 1]];
    let udp = [4000u16.to_be_bytes(), port.to_be_bytes(), length(8), [0, 0]];
    [&ethernet[..], &ip.concat(), &udp.concat(), payload].concat()
}

pub fn collatz(mut n: u64) -> u64 {
    let mut steps = 0;
    while n != 1 {
        (n, steps) = (if n % 2 == 1 { 3 * n + 1 } else { n / 2 }, steps + 1);
    }
    steps
}
