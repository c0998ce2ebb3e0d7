//! Correct C that old verifiers reject, for `fit`: long loops, many optional fields, deep frames, lost bounds.
//!
//! Every index is safe by construction, with no mask to say so, and what is computed ends in a map.

use fastrand::Rng;

use crate::generate::declarations::PROGRAM;

/// The bytes of each of the two arrays in the map.
const BYTES: usize = 20_000;

const PRELUDE: &str = r#"
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
#define SEC(name) __attribute__((section(name), used))
#define NOINLINE static __attribute__((noinline))
struct xdp_md { u32 data, data_end; };
struct store { u64 results[8]; u8 in[BYTES], out[BYTES]; };
struct { int (*type)[2]; int (*max_entries)[1]; u32 *key; struct store *value; } stores SEC(".maps");
static void *(*lookup)(void *, void *) = (void *)1;
char LICENSE[] SEC("license") = "GPL";
"#;

const START: &str = "
    u8 *p = (u8 *)(long)ctx->data, *end = (u8 *)(long)ctx->data_end;
    u32 key = 0;
    struct store *s = lookup(&stores, &key);
    if (!s || p + 64 > end) return 1;";

/// A program, by its number. With `is_unsafe` it gets a store that can truly pass the end of the map.
pub fn source(number: u64, is_unsafe: bool) -> String {
    let mut writer = Writer { rng: Rng::with_seed(number), functions: String::new(), is_unsafe };
    let body = match number % 8 {
        0..=3 => writer.long_loop(),
        4 => writer.optional_fields(),
        5 => writer.headers(),
        6 => writer.frames(),
        _ => writer.lost_bounds(),
    };
    let Writer { functions, .. } = writer;
    format!(
        "#define BYTES {BYTES}\n{PRELUDE}{functions}\nSEC(\"xdp\") int {PROGRAM}(struct xdp_md *ctx) {{{START}\n{body}\n}}\n"
    )
}

struct Writer {
    rng: Rng,
    functions: String,
    is_unsafe: bool,
}

impl Writer {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.rng.usize(..choices.len())]
    }

    /// Where an index of up to `most` starts, so that it just fits, or just does not.
    fn offset_for(&self, most: usize) -> usize {
        BYTES - 1 - most + usize::from(self.is_unsafe)
    }

    /// A test of the byte `c`.
    fn test(&mut self) -> String {
        match self.rng.u8(..4) {
            0 => format!("c & {}", 1 << self.rng.u8(..8)),
            1 => format!("c > {}", self.rng.u8(20..230)),
            2 => format!("(c ^ p[{}]) & 3", self.rng.u8(..64)),
            _ => format!("c % {} == 1", self.rng.u8(3..9)),
        }
    }

    /// Something that a round does to what the loop carries.
    fn step(&mut self) -> String {
        let (test, small) = (self.test(), self.rng.u8(1..60));
        match self.rng.u8(..9) {
            0 => format!("if ({test}) sum += c * {small}; else sum ^= i;"),
            1 => format!("if ({test}) flag ^= 1; else if (flag) count++;"),
            2 => format!("if ({test}) run++; else {{ if (run > best) best = run; run = 0; }}"),
            3 => format!("if ({test}) table[c & 7] += {small};"),
            4 => format!(
                "if ({test} && state == 0) state = 1; else if (state == 1) state = c & 1 ? 2 : 0; else if (state == 2) {{ count += 3; state = 0; }}"
            ),
            5 => format!("if ({test}) continue;"),
            6 => {
                format!("if (c == {} && count > {small}) {{ found = i; break; }}", self.rng.u8(..))
            }
            7 => format!(
                "for (int j = 0; j < 3; j++) if (p[j + {small}] == c) {{ sum += j; break; }}"
            ),
            _ => format!(
                "if (c == {} && run > 3) {{ s->results[7] = sum; return 3; }}",
                self.rng.u8(..)
            ),
        }
    }

    fn long_loop(&mut self) -> String {
        let (rounds, stride, ty) = (
            self.rng.usize(4200..6000),
            self.rng.usize(1..4),
            self.pick(&["int", "u32", "u64", "long"]),
        );
        let last = (rounds - 1) * stride;
        let head = match self.rng.u8(..4) {
            0 => format!("for ({ty} i = 0; i <= {last}; i += {stride})"),
            1 => format!("for (int i = {last}; i >= 0; i -= {stride})"),
            2 => format!(
                "u32 n = *(u16 *)p; if (n > {rounds}) n = {rounds};\nfor ({ty} i = 0; i < n; i++)"
            ),
            _ => format!("for ({ty} i = 0; i != {rounds}; i++)"),
        };
        let (offset, keeps) = (self.offset_for(rounds - 1), self.test());
        let (cursor, keep, kept) = match self.rng.bool() {
            true => ("u32 at = 0;".to_owned(), format!("s->out[{offset} + at++] = c;"), "at"),
            false => {
                (format!("u8 *to = s->out + {offset};"), "*to++ = c;".to_owned(), "to - s->out")
            }
        };
        let steps = Vec::from_iter((0..self.rng.u8(2..6)).map(|_| self.step())).join("\n");
        let work = format!(
            "u64 sum = 0; u32 flag = 0, count = 0, run = 0, best = 0, state = 0; int found = -1; u16 table[8] = {{}}; {cursor}
{head} {{
u8 c = s->in[i];
if (c == 255 && p[1] == 7) break;
if ({keeps}) {{ {keep} }}
{steps}
}}
s->results[0] = sum; s->results[1] = {kept}; s->results[2] = best + run; s->results[3] = found;
if (table[3] > table[4]) s->results[4] = table[5];
if (count > 2) s->results[5] = count + state;
return flag ? 2 : 0;"
        );
        if self.rng.u8(..4) > 0 {
            return work;
        }
        self.functions = format!("NOINLINE int scan(struct store *s, u8 *p) {{\n{work}\n}}\n");
        "return scan(s, p) & 3;".to_owned()
    }

    fn optional_fields(&mut self) -> String {
        let lengths = Vec::from_iter((0..self.rng.usize(110..130)).map(|_| self.rng.usize(1..24)));
        let offset = self.offset_for(lengths.iter().sum());
        let field = |(index, length)| {
            format!(
                "if (p[{}] & {}) {{ s->out[{offset} + at] = {index}; at += {length}; }}",
                index % 64,
                1 << (index / 64)
            )
        };
        let fields = Vec::from_iter(lengths.iter().enumerate().map(field)).join("\n");
        format!(
            "{} at = 0;\n{fields}\ns->out[{offset} + at] = 1;\nreturn at & 3;",
            self.pick(&["u32", "u64", "int"])
        )
    }

    fn headers(&mut self) -> String {
        let lengths = [(); 3].map(|()| self.rng.u8(1..7));
        let header = format!(
            "if (p + 2 > end) return 1;\nif (p[0] & 1) p += {}; else if (p[0] & 2) p += (p[1] & 3) + {}; else if (p[0] & 4) p += {}; else goto done;\n",
            lengths[0], lengths[1], lengths[2]
        );
        let rule =
            |index: usize| format!("if (p[{}] == s->in[{index}]) s->out[{index}]++;\n", index % 8);
        let rules = String::from_iter((0..self.rng.usize(150..200)).map(rule));
        let last = 7 + usize::from(self.is_unsafe);
        format!(
            "{}done:\nif (p + 8 > end) return 1;\n{rules}return p[{last}] & 3;",
            header.repeat(self.rng.usize(12..16))
        )
    }

    fn frames(&mut self) -> String {
        let mut buffer = |name: &str| {
            let (words, from) = (self.rng.usize(26..34), self.rng.usize(..1000) * 8);
            format!(
                "{{ volatile u64 {name}[{words}];
_Pragma(\"unroll\") for (int i = 0; i < {words}; i++) {name}[i] = *(u64 *)(s->in + {from} + 8 * i);
sum += {name}[(u32)sum % {words}] + {name}[{}]; }}",
                words - 1
            )
        };
        let (first, second, third) = (buffer("first"), buffer("second"), buffer("third"));
        self.functions = format!(
            "NOINLINE u64 inner(struct store *s, u64 sum) {{ {third} return sum; }}
NOINLINE u64 outer(struct store *s, u64 sum) {{ {second} return inner(s, sum) * 3; }}\n"
        );
        let (call, offset) = ("sum ^= outer(s, sum);", self.offset_for(255));
        let [one, other] = if self.rng.bool() { [&first, call] } else { [call, &first] };
        format!(
            "u64 sum = p[0];\n{one}\n{other}\ns->out[{offset} + (u8)sum] = sum >> 8;\nreturn sum & 3;"
        )
    }

    fn lost_bounds(&mut self) -> String {
        let (divisor, limit) = (self.rng.usize(300..9000), self.rng.usize(300..9000));
        format!(
            "s->out[{} + *(u32 *)p % {divisor}]++;
u32 index = *(u16 *)(p + 4), count = *(u16 *)(p + 6) & 0x3fff;
if (index >= count) return 0;
s->results[0]++;
asm volatile(\"\" : \"+r\"(count));
if (count > {limit}) return 3;
s->in[{} + index]++;
u32 length = p[8] & 31, more = p[9] & 15;
if (p + 40 + length + more + 4 > end) return 1;
s->results[1] = p[40 + length + 1] + p[40 + length + more + 3];
return 2;",
            self.offset_for(divisor - 1),
            BYTES - limit
        )
    }
}
