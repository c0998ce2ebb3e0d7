//! The states that a verifier prints, in the spellings of 5.10, 6.1 and later.

use ebpf_ir::Reg;

/// A register, or the eight bytes at this offset from `r10`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    Reg(Reg),
    Stack(i16),
}

/// What the verifier knows of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number<'a> {
    pub min: u64,
    pub max: u64,
    /// The `tnum`: the bits that are known to be one, and those that are not known.
    pub ones: u64,
    pub unknown: u64,
    /// Shared by linked numbers.
    pub id: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shown<'a> {
    Number(Number<'a>),
    /// A spilled number, of which 6.1 prints no more than that.
    SomeNumber,
    /// `fp-8` has the kind `fp`, and the offset -8.
    Pointer {
        kind: &'a str,
        frame_offset: Option<i64>,
    },
}

const ANY: Number<'static> = Number { min: 0, max: u64::MAX, ones: 0, unknown: u64::MAX, id: None };

/// Each holder in a state such as `R1_w=scalar(umax=7) fp-8=mmmm????`, with its text.
pub fn holders(state: &str) -> impl Iterator<Item = (Holder, &str)> {
    let mut depth = 0;
    let is_gap = move |c: char| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ' ' && depth == 0
    };
    state.split(is_gap).filter_map(|word| {
        let (name, text) = word.split_once('=')?;
        let name = name.split('_').next()?;
        let holder = match name.strip_prefix('R') {
            Some(number) => Holder::Reg(Reg::new(number.parse().ok()?)?),
            None => Holder::Stack(name.strip_prefix("fp")?.parse().ok()?),
        };
        Some((holder, text))
    })
}

impl<'a> Shown<'a> {
    pub fn parse(holder: Holder, text: &'a str) -> Shown<'a> {
        let on_stack = matches!(holder, Holder::Stack(_));
        let text = text.strip_prefix("inv").unwrap_or(text);
        let text = text.strip_prefix('P').unwrap_or(text);
        if let Some(value) = integer(text) {
            return Shown::Number(Number {
                min: value,
                max: value,
                ones: value,
                unknown: 0,
                id: None,
            });
        }
        let (kind, details) = text.split_once('(').unwrap_or((text, ""));
        // Plain bytes, or those above a narrow spill. No more than their width is claimed of these.
        let has_bytes = kind.len() >= 2 && kind.bytes().take(2).all(|byte| b"mp?0".contains(&byte));
        match kind {
            _ if on_stack && has_bytes => Shown::Number(ANY),
            "" | "scalar" if on_stack && !text.contains('(') => Shown::SomeNumber,
            "" | "scalar" => Shown::Number(number(details)),
            _ => match kind.strip_prefix("fp") {
                Some(offset) => Shown::Pointer {
                    kind: "fp",
                    frame_offset: offset.rsplit(']').next().and_then(|offset| offset.parse().ok()),
                },
                None => Shown::Pointer { kind, frame_offset: None },
            },
        }
    }
}

fn integer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse::<i128>().ok().map(|value| value as u64),
    }
}

/// From `id=2,smax=umax=255,var_off=(0x0; 0xff))`.
fn number(details: &str) -> Number<'_> {
    let mut number = ANY;
    for detail in details.trim_end_matches(')').split(',') {
        let Some((names, value)) = detail.rsplit_once('=') else { continue };
        for name in names.split('=') {
            match (name.trim_end_matches("_value"), integer(value)) {
                ("umin", Some(min)) => number.min = min,
                ("umax", Some(max)) => number.max = max,
                ("id", id) if id != Some(0) => number.id = Some(value),
                ("var_off", _) => {
                    let halves = value.trim_matches(['(', ')']).split_once("; ");
                    let tnum =
                        halves.and_then(|(ones, unknown)| integer(ones).zip(integer(unknown)));
                    (number.ones, number.unknown) = tnum.unwrap_or((0, u64::MAX));
                }
                _ => {}
            }
        }
    }
    // The newest kernels leave out the bounds that the `tnum` gives.
    Number {
        min: number.min.max(number.ones),
        max: number.max.min(number.ones | number.unknown),
        ..number
    }
}
