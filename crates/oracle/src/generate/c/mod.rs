//! Random C programs, for the shapes that only a real compiler makes.
//!
//! Undefined arithmetic does no harm, as it is the compiled code that is compared with its rewrite.

pub mod rejected;
mod shapes;

use std::io::{self, Write};
use std::process::{Command, Stdio};

use fastrand::Rng;

use super::declarations::PROGRAM;
use super::inputs::interesting;

/// Each compiler with each instruction set that it has.
pub const COMPILERS: [(&str, &str); 11] = [
    ("clang-14", "v1"),
    ("clang-14", "v2"),
    ("clang-14", "v3"),
    ("clang-19", "v1"),
    ("clang-19", "v2"),
    ("clang-19", "v3"),
    ("clang-19", "v4"),
    ("clang-22", "v1"),
    ("clang-22", "v2"),
    ("clang-22", "v3"),
    ("clang-22", "v4"),
];

/// The members of `struct task` in kernels where they are as compiled, moved, resized or missing.
pub const KERNEL_TASKS: [&str; 4] = [
    "U32 id; U16 state; U64 start; struct { U32 user, group; } owner; U32 optional;",
    "U64 added[3]; U32 optional; struct { U32 group, more, user; } owner; U64 start; U16 state; U32 id;",
    "U64 id; U32 state; U32 start; struct { U16 user; U64 group; } owner; U16 optional;",
    "U16 state; U32 id; U64 start; struct { U32 user, group; } owner;",
];

/// A source whose BTF is that of a kernel with these members in `struct task`.
pub fn kernel_source(members: &str) -> String {
    format!(
        "typedef unsigned short U16; typedef unsigned U32; typedef unsigned long long U64;
         struct task {{ {members} }} task;"
    )
}

/// Compiles a source to an object. If the compiler refuses it, the error is `InvalidInput`.
pub fn compile(source: &str, (compiler, cpu): (&str, &str)) -> io::Result<Vec<u8>> {
    let mut child = Command::new(compiler)
        .args([
            "-target",
            "bpfel",
            "-O2",
            "-g",
            "-w",
            "-fno-strict-aliasing",
            "-c",
            "-xc",
            "-",
            "-o-",
        ])
        .arg(format!("-mcpu={cpu}"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().expect("a pipe").write_all(source.as_bytes())?;
    let output = child.wait_with_output()?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::new(io::ErrorKind::InvalidInput, complaint));
    }
    Ok(output.stdout)
}

const TYPES: [&str; 10] = ["u8", "u16", "u32", "u32", "u64", "u64", "s8", "s16", "s32", "s64"];
const FIELDS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "low", "high"];
const TASK_FIELDS: [&str; 5] = ["id", "state", "start", "owner.user", "owner.group"];
const VARIABLES: usize = 6;

struct Writer {
    rng: Rng,
    /// Expressions of structure type, with the fields of `struct tight`.
    records: Vec<&'static str>,
    /// The functions written so far, and whether each takes a pointer.
    functions: Vec<bool>,
    in_program: bool,
}

impl Writer {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn record(&mut self) -> &'static str {
        self.records[self.rng.usize(..self.records.len())]
    }

    fn variable(&mut self) -> String {
        format!("v{}", self.rng.usize(..VARIABLES))
    }

    fn place(&mut self) -> String {
        match self.rng.u8(..8) {
            0..3 => self.variable(),
            3 => format!("data.words[{} & 7]", self.variable()),
            4 => format!("{}.bytes[{}]", self.record(), self.rng.u8(..8)),
            _ => format!("{}.{}", self.record(), self.pick(&FIELDS)),
        }
    }

    fn expression(&mut self, depth: u32) -> String {
        if depth == 0 {
            return match self.rng.u8(..12) {
                0..3 => format!("({}){:#x}ull", self.pick(&TYPES), interesting(&mut self.rng)),
                3 => format!("task->{}", self.pick(&TASK_FIELDS)),
                _ => self.place(),
            };
        }
        let other_depth = self.rng.u32(..depth);
        let (a, b) = (self.expression(depth - 1), self.expression(other_depth));
        match self.rng.u8(..14) {
            0 | 1 => format!("({})({a})", self.pick(&TYPES)),
            2 => format!("__builtin_bswap{}({a})", self.pick(&[16, 32, 64])),
            3 | 4 => {
                format!("({a} {} {})", self.pick(&["<<", ">>"]), self.pick(&[1, 3, 8, 16, 24]))
            }
            5 => format!("({a} {} ({b} & 31))", self.pick(&["<<", ">>"])),
            6 => format!(
                "(({0})({a}) {1} (({0})({b}) | 2))",
                self.pick(&["u32", "u64"]),
                self.pick(&["/", "%"])
            ),
            7 => format!("({} ? {a} : {b})", self.condition()),
            8 => {
                let (record, at) = (self.record(), self.rng.u8(..7));
                format!("({record}.bytes[{at}] << 8 | {record}.bytes[{at} + 1])")
            }
            9 => format!(
                "({a} + {}(task->{}))",
                self.pick(&["SIZE", "OFFSET"]),
                self.pick(&TASK_FIELDS)
            ),
            _ => format!("({a} {} {b})", self.pick(&["+", "+", "-", "*", "&", "|", "^"])),
        }
    }

    fn condition(&mut self) -> String {
        let (a, b) = (self.expression(0), self.expression(0));
        let test = format!("({a} {} {b})", self.pick(&["==", "!=", "<", "<=", ">", ">=", "&"]));
        match self.rng.u8(..5) {
            0 => format!("({test} {} {})", self.pick(&["&&", "||"]), self.condition()),
            _ => test,
        }
    }

    fn block(&mut self, depth: u32) -> String {
        let statements: String =
            (0..self.rng.u8(1..4)).map(|_| self.statement(depth) + "\n").collect();
        format!("{{\n{statements}}}")
    }

    fn with_record(&mut self, record: &'static str, depth: u32) -> String {
        self.records.extend([record; 2]);
        let block = self.block(depth);
        self.records.truncate(self.records.len() - 2);
        block
    }

    fn compound(&mut self, depth: u32) -> String {
        let variable = self.variable();
        match self.rng.u8(..8) {
            0 | 1 => format!("if {} {}", self.condition(), self.block(depth)),
            2 => format!("if {} {} else {}", self.condition(), self.block(depth), self.block(depth)),
            3 => format!(
                "NO_UNROLL for (int i = 0; i < {}; i++) {{ {variable} += i; {} if {} break; }}",
                self.rng.u8(2..5),
                self.block(0),
                self.condition(),
            ),
            4 => format!(
                "switch ({variable} & 7) {{ case 0: {} case 1: {} break; case 5: {} }}",
                self.block(0),
                self.block(0),
                self.block(0),
            ),
            5 | 6 => format!(
                "{{ u32 key = {variable} & 3; struct tight *found = lookup(&array, &key); if (found) {} }}",
                self.with_record("(*found)", depth),
            ),
            _ => format!(
                "{{ struct plain *event = reserve(&ring, sizeof(*event), 0);
                    if (event) {{ __builtin_memset(event, 0, sizeof(*event)); event->c = {}; submit(event, 0); }} }}",
                self.expression(1),
            ),
        }
    }

    fn statement(&mut self, depth: u32) -> String {
        let (variable, value) = (self.variable(), self.expression(2));
        let (record, other, size) =
            (self.record(), self.record(), self.pick(&[2, 3, 4, 8, 12, 16]));
        let [to, from] = [(); 2].map(|()| self.rng.u8(..12));
        match self.rng.u8(..28) {
            0..7 if depth > 0 => self.compound(depth - 1),
            7 => format!(
                "__builtin_memmove((u8 *)&{record} + {to}, (u8 *)&{other} + {from}, {size});"
            ),
            8 => format!(
                "__builtin_memset((u8 *)&{record} + {to}, {}, {size});",
                self.pick(&[0, 0, 0x81])
            ),
            9 => format!("{{ u32 key = {variable} & 7; update(&hash, &key, &local, 0); }}"),
            10 => format!(
                "{{ u64 read = 0; read_kernel(&read, SIZE(task->{0}) & 15, &task->{0}); {variable} ^= read; }}",
                self.pick(&TASK_FIELDS),
            ),
            11 => format!("if (EXISTS(task->optional)) {variable} += task->optional;"),
            12 => format!("task->{} = {value};", self.pick(&TASK_FIELDS)),
            13 => format!(
                "{{ u64 at = {value}; HIDE(at); if (at < 8) {variable} = data.record.bytes[at]; }}"
            ),
            14 => format!("{{ u32 read; read_kernel(&read, 4, &local.c); {variable} += read; }}"),
            15 if self.in_program => {
                format!("load_bytes(ctx, {from}, local.bytes, {});", size.min(8))
            }
            16 if self.in_program => format!("loop({}, step, &local, 0);", self.rng.u8(..4)),
            17 | 18 if !self.functions.is_empty() => {
                let index = self.rng.usize(..self.functions.len());
                let last = if self.functions[index] { "&local".into() } else { self.variable() };
                format!("{variable} = function{index}({value}, {last});")
            }
            19 => format!("results[{}] += {value};", self.rng.u8(..32)),
            20 => format!("if {} return {variable} & 3;", self.condition()),
            21 | 22 => self.helper_buffer(),
            23 | 24 => self.volatile_accesses(),
            _ => format!("{} {} {value};", self.place(), self.pick(&["=", "=", "+=", "^="])),
        }
    }

    /// Declarations, statements, and the recording of some of the variables.
    fn body(&mut self, seed: &str, statements: u8, is_demanding: bool) -> String {
        let mut body = String::from(
            "struct task *task = (void *)data.task; struct plain local; __builtin_memset(&local, 0, sizeof(local));\n",
        );
        for index in 0..VARIABLES {
            let start = if index < 2 { seed.into() } else { format!("data.words[{index}]") };
            body += &format!("{} v{index} = {start};\n", self.pick(&TYPES));
        }
        let mut lines = Vec::from_iter((0..statements).map(|_| self.statement(2)));
        if is_demanding {
            lines.insert(self.rng.usize(..=lines.len()), self.demanding());
        }
        body += &(lines.join("\n") + "\n");
        for _ in 0..3 {
            body += &format!("results[{}] ^= {};\n", self.rng.u8(..32), self.place());
        }
        body
    }
}

/// The source of an XDP program.
pub fn source(seed: u64) -> String {
    let records = vec!["local", "data.record"];
    let mut writer =
        Writer { rng: Rng::with_seed(seed), records, functions: Vec::new(), in_program: false };
    let mut source = String::from(include_str!("prelude.h"));
    source += "static long step(u32 round, struct plain *state) { state->c += state->b + round; return 0; }\n";
    // Little else goes with a demanding statement, as each path into it multiplies the work.
    let is_demanding = writer.rng.u8(..5) < 2;
    if is_demanding {
        source += include_str!("demanding.h");
    }
    for index in 0..writer.rng.u8(..if is_demanding { 1 } else { 3 }) {
        let takes_pointer = writer.rng.bool();
        let (linkage, last) = match takes_pointer {
            true => ("static", "struct plain *shared"),
            false => (writer.pick(&["static", ""]), "u32 second"),
        };
        writer.records.extend(takes_pointer.then_some("(*shared)"));
        let body = writer.body(if takes_pointer { "first" } else { "first + second" }, 2, false);
        source += &format!(
            "{linkage} NOINLINE u64 function{index}(u64 first, {last}) {{\n{body}return v0;\n}}\n"
        );
        writer.records.truncate(2);
        writer.functions.push(takes_pointer);
    }
    writer.in_program = true;
    writer.records.extend(["(*packet)"; 2]);
    let statements = writer.rng.u8(if is_demanding { 0..2 } else { 2..9 });
    source
        + &format!(
            "SEC(\"xdp\") int {PROGRAM}(struct xdp_md *ctx) {{
             struct tight *packet = (void *)(long)ctx->data;
             if ((void *)(packet + 1) > (void *)(long)ctx->data_end) return 1;
             {}return v0 & 3;\n}}\n",
            writer.body("packet->d", statements, is_demanding),
        )
}
