//! Random packet filters that parse the same headers in nearly the same way, as members of a real
//! chain do. That is what gives the work across seams something to find, and to get wrong.

use std::fmt::Write;

use fastrand::Rng;

// The symbols of `generate::maps`.
const RESULTS: &str = "sym1";
const ARRAY: &str = "sym2";
const JUMPS: &str = "sym6";

/// The values that packets are made of, and that rules look for.
const BYTES: [u8; 6] = [0, 0, 0, 0, 1, 8];
const SIZES: [u32; 3] = [1, 2, 4];
pub const SLOTS: u32 = 6;

/// What all rules of a chain have in common.
#[derive(Clone)]
pub struct Style {
    pub section: &'static str,
    /// The first is the likeliest.
    pub verdicts: &'static [i32],
    pub tail_calls: bool,
    /// A seed for each step.
    steps: Vec<u64>,
    deviation_percent: u8,
    /// Whether rules do nothing but test, until their last step.
    is_quiet: bool,
}

struct Writer<'a> {
    style: &'a Style,
    text: String,
    /// The bytes of the packet that may be read.
    range: u32,
    /// The registers of the context, the packet's start and end, and the last field that was read.
    registers: [String; 4],
    labels: u32,
}

macro_rules! emit {
    ($writer:ident, $($text:tt)*) => {{
        let text = format!($($text)*).replace("; ", "\n");
        writeln!($writer.text, "{text}").unwrap()
    }};
}

fn pick<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

pub fn packet(rng: &mut Rng) -> Vec<u8> {
    let (length, noise) = (pick(rng, &[14, 19, 20, 33, 34, 42, 64, 64, 64, 64]), rng.u8(..40));
    (0..length)
        .map(|_| if rng.u8(..100) < noise { pick(rng, &[1, 2, 5, 8, 255]) } else { 0 })
        .collect()
}

impl Style {
    pub fn new(rng: &mut Rng, section: &'static str, verdicts: &'static [i32]) -> Style {
        let steps = (0..rng.usize(1..10)).map(|_| rng.u64(..)).collect();
        let (deviation_percent, is_quiet) = (pick(rng, &[0, 10, 30]), rng.bool());
        Style { section, verdicts, tail_calls: false, steps, deviation_percent, is_quiet }
    }

    /// The text of a rule. If it counts its runs, it does so in the word at `position` of `.bss`.
    pub fn rule(&self, rng: &mut Rng, position: usize) -> String {
        let mut registers = [6, 7, 8, 9].map(|number| format!("r{number}"));
        rng.shuffle(&mut registers);
        let mut w = Writer { style: self, text: String::new(), range: 0, registers, labels: 0 };
        let [context, _, _, field] = w.registers.clone();
        emit!(w, "{context} = r1; {field} = 0");
        if !self.is_quiet || self.tail_calls {
            w.record(8 * position, "1");
        }
        w.load_pointers();
        for &seed in &self.steps {
            let seed = if rng.u8(..100) < self.deviation_percent { rng.u64(..) } else { seed };
            w.step(&mut Rng::with_seed(seed));
        }
        w.test_field(rng);
        w.record(256 + 8 * position, if rng.bool() { &field } else { "1" });
        emit!(w, "r0 = {}; exit; miss:", pick(rng, self.verdicts));
        for _ in 0..if self.tail_calls { rng.u8(1..3) } else { 0 } {
            w.tail_call(rng);
        }
        emit!(w, "r0 = {}; exit", self.verdicts[0]);
        w.text
    }
}

impl Writer<'_> {
    fn label(&mut self) -> String {
        self.labels += 1;
        format!("label{}", self.labels)
    }

    fn record(&mut self, offset: usize, value: &str) {
        emit!(self, "r1 = {RESULTS} ll; r2 = *(u64 *)(r1 + {offset}); r2 *= 3; r2 += {value}");
        emit!(self, "*(u64 *)(r1 + {offset}) = r2");
    }

    fn load_pointers(&mut self) {
        let [context, data, end, _] = self.registers.clone();
        let at = if self.style.section == "xdp" { 0 } else { 76 };
        emit!(
            self,
            "{data} = *(u32 *)({context} + {at}); {end} = *(u32 *)({context} + {})",
            at + 4
        );
        self.range = 0;
    }

    fn check(&mut self, rng: &mut Rng, pointer: &str, bytes: u32) {
        let (end, fits) = (self.registers[2].clone(), self.label());
        emit!(self, "r1 = {pointer}; r1 += {bytes}");
        match rng.u8(..6) {
            0 => emit!(self, "if {end} < r1 goto miss"),
            1 => emit!(self, "if r1 >= {end} goto miss"),
            2 => emit!(self, "if r1 <= {end} goto {fits}; goto miss; {fits}:"),
            _ => emit!(self, "if r1 > {end} goto miss"),
        }
    }

    /// A place in the packet, after any check that it needs.
    fn place(&mut self, rng: &mut Rng) -> String {
        let (data, size) = (self.registers[1].clone(), pick(rng, &SIZES));
        let (offset, header_end) = pick(rng, &[(8, 14), (8, 14), (16, 20), (24, 34), (36, 42)]);
        if self.range < header_end {
            self.check(rng, &data, header_end);
            self.range = header_end;
        }
        format!("*(u{} *)({data} + {offset})", size * 8)
    }

    fn test(&mut self, rng: &mut Rng, register: &str) {
        let register = if rng.u8(..4) == 0 { register.replace('r', "w") } else { register.into() };
        let (relation, constant) = match rng.u8(..8) {
            0 => (pick(rng, &["!=", "<", "s<", "<="]), pick(rng, &BYTES)),
            _ => (pick(rng, &["==", "==", ">", ">=", "s>", "&"]), pick(rng, &[1, 2, 5, 8])),
        };
        emit!(self, "if {register} {relation} {constant} goto miss");
    }

    fn test_field(&mut self, rng: &mut Rng) {
        let place = self.place(rng);
        let field = if rng.bool() { self.registers[3].clone() } else { "r3".into() };
        emit!(self, "{field} = {place}");
        match rng.u8(..8) {
            0 => emit!(self, "{field} &= 15"),
            1 => emit!(self, "{field} = be16 {field}"),
            2 => emit!(self, "{field} >>= 1"),
            3 => emit!(self, "{field} += -1"),
            _ => {}
        }
        self.test(rng, &field);
    }

    fn step(&mut self, rng: &mut Rng) {
        let [context, data, _, field] = self.registers.clone();
        let (is_xdp, slot) = (self.style.section == "xdp", 8 * rng.u32(1..4));
        let may_write = !self.style.section.starts_with("cgroup");
        match rng.u8(..if self.style.is_quiet { 9 } else { 18 }) {
            // A header of variable length.
            0 => {
                let place = self.place(rng);
                emit!(self, "r3 = {place}; r3 &= 7; r3 <<= 2; r4 = {data}; r4 += r3");
                self.check(rng, "r4", 18);
                emit!(self, "{field} = *(u16 *)(r4 + 16)");
                self.test(rng, &field);
            }
            // A header that may be absent.
            1 => {
                let (place, past) = (self.place(rng), self.label());
                let range = self.range;
                emit!(self, "r3 = {place}; if r3 != {} goto {past}", pick(rng, &BYTES));
                self.test_field(rng);
                emit!(self, "{past}:");
                self.range = range;
            }
            2 => {
                emit!(self, "r3 = *(u32 *)({context} + {})", if is_xdp { 16 } else { 0 });
                emit!(self, "if r3 == 34 goto miss");
            }
            3 => self.load_pointers(),
            // The verifier needs this test, of the index or of a copy.
            9 | 10 => {
                let place = self.place(rng);
                emit!(self, "r3 = {place}");
                let (before, after) = match rng.u8(..3) {
                    0 => ("r4 = r3".to_owned(), String::new()),
                    1 => (String::new(), "r4 = r3".to_owned()),
                    _ => (
                        format!("r5 = r3; *(u64 *)(r10 - {slot}) = r3"),
                        format!("r4 = *(u64 *)(r10 - {slot})"),
                    ),
                };
                emit!(self, "{before}; if r3 > 8 goto miss; {after}");
                emit!(self, "r1 = {RESULTS} ll; r1 += r4; *(u8 *)(r1 + 496) = 1");
            }
            11 if may_write => {
                let place = self.place(rng);
                emit!(self, "r3 = {}; {place} = r3", pick(rng, &BYTES));
            }
            12 if is_xdp => {
                emit!(
                    self,
                    "r1 = {context}; r2 = {}; call {}",
                    pick(rng, &[-8, 8]),
                    pick(rng, &[44, 65])
                );
                self.load_pointers();
            }
            13 if may_write => {
                emit!(
                    self,
                    "*(u32 *)(r10 - {slot}) = {}; r1 = {context}; r2 = 8",
                    pick(rng, &BYTES)
                );
                emit!(
                    self,
                    "r3 = r10; r3 += -{slot}; r4 = 2; r5 = 0; call {}",
                    if is_xdp { 190 } else { 9 }
                );
                self.load_pointers();
            }
            14 => {
                emit!(self, "r3 = {field}; r3 &= 7; *(u32 *)(r10 - {slot}) = r3; r1 = {ARRAY} ll");
                emit!(self, "r2 = r10; r2 += -{slot}; call 1; if r0 == 0 goto miss");
                emit!(self, "r3 = *(u8 *)(r0 + 0); r3 += 1; *(u8 *)(r0 + 0) = r3");
                self.test(rng, "r3");
            }
            // The packet is written through a pointer that has been on the stack.
            15 if may_write => {
                self.place(rng);
                emit!(self, "*(u64 *)(r10 - {slot}) = {data}; call 8; r4 = *(u64 *)(r10 - {slot})");
                emit!(self, "*(u8 *)(r4 + 8) = {}", pick(rng, &BYTES));
            }
            16 => {
                let again = self.label();
                emit!(self, "r4 = 0; {again}:; {field} += r4; r4 += 1; if r4 < 3 goto {again}");
            }
            17 if self.style.tail_calls => {
                self.tail_call(rng);
                self.load_pointers();
            }
            _ => self.test_field(rng),
        }
    }

    fn tail_call(&mut self, rng: &mut Rng) {
        let ([context, _, _, field], index) =
            (self.registers.clone(), rng.u64(..=u64::from(SLOTS)));
        let (other, past) = (rng.u32(..SLOTS), self.label());
        let stored = format!("*(u32 *)(r10 - 4) = {index}");
        match rng.u8(..10) {
            4 => emit!(self, "r3 = {index}; if {field} == 0 goto {past}; r3 = {other}; {past}:"),
            5 => {
                emit!(self, "{stored}; if {field} == 0 goto {past}; *(u32 *)(r10 - 4) = {other}");
                emit!(self, "{past}:; r3 = *(u32 *)(r10 - 4); r3 ^= 1");
            }
            0 => emit!(self, "r3 = {field}"),
            1 => emit!(self, "r3 = {field}; r3 &= 3; r3 += {index}"),
            2 => emit!(self, "r3 = {} ll", index + (1 << 32)),
            3 => emit!(self, "{stored}; r3 = *(u32 *)(r10 - 4)"),
            _ => emit!(self, "r3 = {index}"),
        }
        emit!(self, "r1 = {context}; r2 = {JUMPS} ll; call 12");
    }
}
