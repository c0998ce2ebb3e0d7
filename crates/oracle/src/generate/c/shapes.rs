//! Statements that are easy to rewrite, and where a right rewrite can still lose what a verifier
//! knew, multiply its work, or show another processor something new.

use super::Writer;

/// The fields of `struct published`, in the order of their addresses.
const PUBLISHED: [&str; 10] =
    ["id", "sent", "lost", "port", "kind", "open", "full", "queue", "spare", "slot"];

impl Writer {
    /// An expression, and a bound that it stays under.
    fn bounded(&mut self) -> (String, u32) {
        let (variable, bound) = (self.variable(), self.pick(&[4, 8, 32]));
        let value = match self.rng.u8(..4) {
            0 => format!("({} ? 1 : 3)", self.condition()),
            1 => format!("((u8){variable} >> {})", 8 - u32::ilog2(bound)),
            _ => format!("({variable} & {})", bound - 1),
        };
        (value, bound)
    }

    /// Uses `index`, after a check or a mask that changes nothing.
    fn index_again(&mut self, index: &str, bound: u32) -> String {
        match self.rng.u8(..3) {
            0 => format!("results[{index} & {}]++;", bound - 1),
            1 => format!("{{ u64 at = {index}; HIDE(at); if (at < {bound}) results[at]++; }}"),
            _ => format!("if ({index} < {bound}) results[{index}]++;"),
        }
    }

    /// A bounded number lies in a buffer that a helper reads, and is an index afterwards.
    pub(super) fn helper_buffer(&mut self) -> String {
        let ((value, bound), variable) = (self.bounded(), self.variable());
        let (kind, member) = self.pick(&[("u64", "[0]"), ("u64", "[1]"), ("u32", "[0]")]);
        let call = match self.rng.u8(..6) {
            0 | 1 => format!("if (lookup(&pairs, buffer)) {variable}++;"),
            2 => "update(&pairs, buffer, &data.words[0], 0);".into(),
            3 => "update(&pairs, &data.words[0], buffer, 0);".into(),
            4 => "delete(&pairs, buffer);".into(),
            _ => "output(&ring, buffer, sizeof(buffer), 0);".into(),
        };
        let index = format!("buffer{member}");
        format!(
            "{{ {kind} buffer[16 / sizeof({kind})] ALIGNED = {{ 0 }}; {index} = {value}; {call} {} }}",
            self.index_again(&index, bound),
        )
    }

    /// Accesses to shared memory whose order and width matter, mostly to neighbouring fields.
    pub(super) fn volatile_accesses(&mut self) -> String {
        let (mut at, variable) = (self.rng.usize(..PUBLISHED.len()), self.variable());
        let (usual_kind, mut text) = (self.rng.u8(..4), String::new());
        for _ in 0..self.rng.u8(2..6) {
            at = (at + self.pick(&[1, 1, 1, 2, PUBLISHED.len() - 1])) % PUBLISHED.len();
            let (field, own) = (format!("ONCE(published.{})", PUBLISHED[at]), PUBLISHED[at]);
            text += &match if self.rng.u8(..4) == 0 { self.rng.u8(..7) } else { usual_kind } {
                0 => format!("{field} = {};", self.pick(&[0, 0, 1, 7])),
                1 => format!("{field} = (u64){variable} >> {};", self.pick(&[0, 8, 16, 32])),
                2 => format!("copy.{own} = {field};"),
                3 => format!("{field} = copy.{own};"),
                4 => format!("{variable} += {field};"),
                5 => format!("ONCE(data.words[{}]) = {field};", self.rng.u8(..8)),
                _ => {
                    "BARRIER(); __builtin_memcpy(copy.body, published.body, 16); BARRIER();".into()
                }
            };
        }
        format!(
            "{{ struct published copy = {{ 0 }}; {text} output(&ring, &copy, sizeof(copy), 0); }}"
        )
    }

    /// Flag bits wait in a register, while a setting is read on both sides of calls.
    fn flags_beside_calls(&mut self) -> String {
        let (bits, variable) = (self.rng.u8(6..13), self.variable());
        let setting = self.pick(&["level", "level", "data.record.c", "published.id"]);
        let calls: String = (0..self.rng.u8(1..4))
            .map(|round| match self.rng.u8(..4) {
                0 => format!("if (judge({round})) results[28]++;"),
                _ => format!("note({round});"),
            })
            .collect();
        format!(
            "{{ u64 flags = 0;
                UNROLL for (int i = 0; i < {bits}; i++)
                    if (table[i] == published.lost) {{ flags |= 1 << i; results[i]++; }}
                u32 before = {setting}; {calls} published.slot = flags; results[30] = before;
                if ({setting}) results[29] += {variable}; }}"
        )
    }

    /// A loop that a verifier walks round by round, with short paths through it.
    fn long_loop(&mut self) -> String {
        let rounds = self.pick(&[100, 200, 256, 256, 500, 1000, 2048, 4096]);
        let test = self.pick(&["table[i]", "table[i] & 1", "table[i] > published.id"]);
        let mut count = || {
            let counter = self.pick(&["published.slot", "published.sent", "results[1]", "total"]);
            format!("{counter}{};", self.pick(&["++", "++", " += table[i]", " = i"]))
        };
        let (first, second) = (count(), count());
        let otherwise = match self.rng.u8(..5) {
            0 => String::new(),
            1 => format!("else {second}"),
            2 => format!("if (table[i] == 77) break; {second}"),
            _ => format!("else if (!{}) {second}", self.pick(&["published.slot", "total"])),
        };
        format!(
            "NO_UNROLL for (int i = 0; i < {rounds}; i++) {{ if ({test}) {first} {otherwise} }}"
        )
    }

    /// Each step reads a string to a running offset, which differs on every path.
    fn path_walk(&mut self) -> String {
        let (steps, kind) = (self.rng.u8(6..24), self.pick(&["u32", "u32", "u64"]));
        let (got, least) = (self.pick(&["int", "int", "long"]), self.rng.u8(1..3));
        format!(
            "{{ {kind} left = 2048; u8 *text = (u8 *)table;
                UNROLL for (int i = 0; i < {steps}; i++) {{
                    u32 step[2]; read_kernel(step, sizeof(step), &data.words[i & 7]);
                    if (step[1] == 1) continue;
                    u32 room = (step[0] + 1) & 63;
                    if (room > left) break;
                    {got} got = read_string(&text[(left - room) & 2047], room, data.task);
                    if (got < {least}) break;
                    text[(left - 1) & 4095] = '/'; left -= got;
                }}
                text[left & 4095] = '/'; }}"
        )
    }

    /// A bounded number outlives a loop that a verifier widens: an iterator's, or a callback's.
    fn widening_loop(&mut self) -> String {
        let ((value, bound), variable) = (self.bounded(), self.variable());
        let repeated = match self.rng.u8(..4) {
            0 => "loop(16, step, &local, 0);".into(),
            1 => format!("FOR_EACH(n, {}) total += table[*n & 15];", self.pick(&[3, 16, 2000])),
            _ => format!("total += sum({variable});"),
        };
        format!(
            "{{ {}u64 kind = 0; NO_UNROLL for (int i = 0; i < {}; i++) {{
                {variable} = table[i]; kind = {value}; {repeated} }} {} }}",
            self.pick(&["volatile ", "volatile ", ""]),
            self.rng.u8(1..5),
            self.index_again("kind", bound),
        )
    }

    /// One of the shapes that take a verifier long enough for a change in its work to show.
    pub(super) fn demanding(&mut self) -> String {
        match self.rng.u8(..7) {
            0 | 1 => self.flags_beside_calls(),
            2 | 3 => self.long_loop(),
            4 => self.path_walk(),
            _ => self.widening_loop(),
        }
    }
}
