//! The code of the library's functions.
//!
//! Bytes go one by one, as a pointer need not be aligned. Only the lower half of a size is read:
//! the header's declarations leave the upper half of an `int` undefined, and no memory is so large.

use ebpf_ir::Code;
use ebpf_ir::text::assemble;

/// How many bytes `memcpy`, `memmove` and `memset` handle for one unit of fuel.
const STRIDE: usize = 8;
/// The largest fixed size that is written out without a loop.
const MAX_FIXED_BYTES: usize = 64;
/// The same for a comparison, each of whose bytes is a way out for the verifier to follow.
const MAX_COMPARED_BYTES: usize = 16;

/// What a function's result is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Returns {
    Number,
    /// Its first argument, which few callers look at.
    Destination,
    /// A place within its first argument.
    Position,
}

pub(super) struct Source {
    name: String,
    pub parameters: usize,
    pub returns: Returns,
    /// It ends by falling or jumping to `done`.
    text: String,
}

impl Source {
    pub fn of(name: &str) -> Option<Source> {
        use Returns::{Destination, Number, Position};
        let (counted, terminated) = ("if r3 == 0 goto done\nr3 += -1", "if w4 == 0 goto done");
        let to_end = "r0 = r1\nseek:\nw4 = *(u8 *)(r1 + 0)\nif w4 == 0 goto next
                      r1 += 1\ngoto seek";
        let copy_text = |before: &str, end: &str| {
            format!(
                "next:\n{before}\n{}if w4 == 0 goto {end}\nr1 += 1\nr2 += 1\ngoto next\n",
                copy(0)
            )
        };
        let length = |before: &str| {
            format!(
                "r0 = 0\nnext:\n{before}\nw4 = *(u8 *)(r1 + 0)\n{terminated}
                 r0 += 1\nr1 += 1\ngoto next"
            )
        };
        let search = |before: &str, found: &str, after: &str| {
            format!(
                "r0 = 0\nw2 &= 255\nnext:\n{before}\nw4 = *(u8 *)(r1 + 0)\nif w4 != w2 goto other
                 r0 = r1\n{found}\nother:\n{after}\nr1 += 1\ngoto next"
            )
        };
        let (parameters, returns, text) = match name {
            "memcpy" => (3, Destination, format!("r0 = r1\n{}", upwards(copy, &["r1", "r2"]))),
            "memset" => (3, Destination, format!("r0 = r1\n{}", upwards(fill, &["r1"]))),
            "memmove" => {
                let (up, down) = (upwards(copy, &["r1", "r2"]), downwards());
                (3, Destination, format!("r0 = r1\nif r1 > r2 goto down\n{up}down:\n{down}"))
            }
            "memcmp" | "bcmp" => (3, Number, comparison(counted, "", "")),
            "strcmp" => (2, Number, comparison("", "", terminated)),
            "strncmp" => (3, Number, comparison(counted, "", terminated)),
            "strcasecmp" => (2, Number, comparison("", &to_lower_case(), terminated)),
            "strncasecmp" => (3, Number, comparison(counted, &to_lower_case(), terminated)),
            "strlen" => (1, Number, length("")),
            "strnlen" => (2, Number, format!("w3 = w2\n{}", length(counted))),
            "memchr" => (3, Position, search(counted, "goto done", "")),
            "strchr" => (2, Position, search("", "goto done", terminated)),
            "strrchr" => (2, Position, search("", "", terminated)),
            "strstr" => {
                let text = "r0 = r1\nstart:\nr1 = r0\nr3 = r2
                            next:\nw4 = *(u8 *)(r3 + 0)\nif w4 == 0 goto done
                            w5 = *(u8 *)(r1 + 0)\nr1 += 1\nr3 += 1\nif w4 == w5 goto next
                            r0 += 1\nif w5 != 0 goto start\nr0 = 0";
                (2, Position, text.to_owned())
            }
            "strcpy" => (2, Destination, format!("r0 = r1\n{}", copy_text("", "done"))),
            "stpcpy" => (2, Position, copy_text("r0 = r1", "done")),
            "strncpy" => {
                let (text, pad) = (copy_text(counted, "pad"), upwards(fill, &["r1"]));
                (3, Destination, format!("r0 = r1\n{text}pad:\nr1 += 1\nr2 = 0\n{pad}"))
            }
            "strcat" => (2, Destination, format!("{to_end}\n{}", copy_text("", "done"))),
            "strncat" => {
                let text = copy_text("if r3 == 0 goto cut\nr3 += -1", "done");
                (3, Destination, format!("{to_end}\n{text}cut:\n*(u8 *)(r1 + 0) = r3"))
            }
            _ => return None,
        };
        let text = if parameters == 3 { format!("w3 = w3\n{text}") } else { text };
        Some(Source { name: name.to_owned(), parameters, returns, text })
    }

    pub fn code(&self) -> Code {
        code_of(&self.text)
    }

    /// The code for a third argument of `bytes`, if that needs no loop.
    pub fn fixed(&self, bytes: usize) -> Option<Code> {
        let compare = |at: usize| {
            format!(
                "w0 = *(u8 *)(r1 + {at})\nw4 = *(u8 *)(r2 + {at})\nw0 -= w4\nif w0 != 0 goto done\n"
            )
        };
        let (start, step): (_, &dyn Fn(usize) -> String) = match self.name.as_str() {
            "memcpy" if bytes <= MAX_FIXED_BYTES => ("r0 = r1", &copy),
            "memset" if bytes <= MAX_FIXED_BYTES => ("r0 = r1", &fill),
            "memcmp" | "bcmp" if bytes <= MAX_COMPARED_BYTES => ("w0 = 0", &compare),
            _ => return None,
        };
        Some(code_of(&format!("{start}\n{}", String::from_iter((0..bytes).map(step)))))
    }
}

fn code_of(text: &str) -> Code {
    assemble(&format!("{text}\ndone:\nexit")).expect("the text is ours")
}

fn copy(at: usize) -> String {
    format!("w4 = *(u8 *)(r2 + {at})\n*(u8 *)(r1 + {at}) = r4\n")
}

fn fill(at: usize) -> String {
    format!("*(u8 *)(r1 + {at}) = r2\n")
}

/// Does `step` to `r3` bytes.
fn upwards(step: impl Fn(usize) -> String, pointers: &[&str]) -> String {
    let round = |label: &str, bytes: usize, exit: &str| {
        let steps = String::from_iter((0..bytes).map(&step));
        let advance = String::from_iter(pointers.iter().map(|it| format!("{it} += {bytes}\n")));
        format!(
            "{label}:\nif r3 < {bytes} goto {exit}\n{steps}{advance}r3 += -{bytes}\ngoto {label}\n"
        )
    };
    round("many", STRIDE, "one") + &round("one", 1, "done")
}

/// Copies `r3` bytes, the last one first.
fn downwards() -> String {
    let round = |label: &str, bytes: usize, exit: &str| {
        let steps = String::from_iter((0..bytes).rev().map(copy));
        format!(
            "{label}:\nif r3 < {bytes} goto {exit}
             r3 += -{bytes}\nr1 += -{bytes}\nr2 += -{bytes}\n{steps}goto {label}\n"
        )
    };
    format!("r1 += r3\nr2 += r3\n{}{}", round("far", STRIDE, "near"), round("near", 1, "done"))
}

/// Leaves the first difference in `w0`. `convert` is applied to the bytes, in `w0` and `w4`.
fn comparison(before: &str, convert: &str, after: &str) -> String {
    format!(
        "w0 = 0\nnext:\n{before}\nw0 = *(u8 *)(r1 + 0)\nw4 = *(u8 *)(r2 + 0)\n{convert}\nw0 -= w4
         if w0 != 0 goto done\n{after}\nr1 += 1\nr2 += 1\ngoto next"
    )
}

/// Adds 32 to `w0` and `w4` where they are capitals. It takes no branch, for the verifier's sake.
fn to_lower_case() -> String {
    String::from_iter(["w0", "w4"].map(|byte| {
        format!("w5 = {byte}\nw5 += -65\nw5 &= 255\nw5 += -26\nw5 >>= 26\nw5 &= 32\n{byte} += w5\n")
    }))
}
