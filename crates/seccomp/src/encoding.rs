//! The three forms in which filters are saved.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};

use crate::error::ReadError;
use crate::filter::Filter;
use crate::insn::Raw;
use crate::limits::FILE_BYTES;

/// How a filter is saved. Reading tells them apart by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// A little-endian `sock_filter` array, as libseccomp exports it and bubblewrap takes it.
    Raw,
    /// The same in base64, as crun takes it.
    Base64,
    /// A count and then four decimal numbers a line, as `tcpdump -ddd` prints.
    Text,
}

impl Filter {
    /// Reads a filter in any [`Encoding`].
    pub fn read(bytes: &[u8]) -> Result<Filter, ReadError> {
        if bytes.len() > FILE_BYTES {
            return Err(ReadError::FileSize);
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let has_content = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let first_line = text.split(['\n', '\r']).map(str::trim).find(has_content);
        // The high byte of every opcode is 0, and its base64 starts with a letter.
        if text.contains('\0') {
            read_raw(bytes)
        } else if first_line.is_some_and(|line| line.starts_with(['{', '['])) {
            // The one key that a profile must have, alone or within a bundle's `config.json`.
            let is_profile = text.contains("\"defaultAction\"");
            Err(if is_profile { ReadError::Profile } else { ReadError::Json })
        } else if first_line.is_none_or(|line| line.starts_with(|c: char| c.is_ascii_digit())) {
            Filter::new(&read_text(&text)?)
        } else {
            let packed: String = text.split_whitespace().collect();
            let decoded = STANDARD_PAD_INDIFFERENT.decode(packed);
            read_raw(&decoded.map_err(|error| ReadError::Base64(error.to_string()))?)
        }
    }

    /// The bytes of a file that holds it.
    pub fn write(&self, encoding: Encoding) -> Vec<u8> {
        let code = self.raw();
        let bytes = || code.iter().flat_map(|raw| raw.to_bytes()).collect::<Vec<_>>();
        match encoding {
            Encoding::Raw => bytes(),
            Encoding::Base64 => (STANDARD.encode(bytes()) + "\n").into_bytes(),
            Encoding::Text => {
                let line = |Raw { code, jt, jf, k }: &Raw| format!("{code} {jt} {jf} {k}\n");
                format!("{}\n{}", code.len(), code.iter().map(line).collect::<String>()).into()
            }
        }
    }
}

fn read_raw(bytes: &[u8]) -> Result<Filter, ReadError> {
    if bytes.starts_with(b"\x7fELF") {
        return Err(ReadError::Elf);
    }
    let (whole, []) = bytes.as_chunks() else { return Err(ReadError::Ragged(bytes.len())) };
    let code: Vec<_> = whole.iter().copied().map(Raw::from_bytes).collect();
    Filter::new(&code).map_err(|error| {
        let swap = |raw: &Raw| Raw { code: raw.code.swap_bytes(), k: raw.k.swap_bytes(), ..*raw };
        match Filter::new(&code.iter().map(swap).collect::<Vec<_>>()) {
            Ok(_) => ReadError::BigEndian,
            Err(_) => error,
        }
    })
}

/// Commas may stand for line breaks, as in what `bpf_asm` prints and iptables takes.
fn read_text(text: &str) -> Result<Vec<Raw>, ReadError> {
    let (mut announced, mut code) = (None, Vec::new());
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let at_line = |problem| ReadError::Text { line: index + 1, problem };
        let before_comment = line.split_once('#').map_or(line, |(before, _)| before);
        for record in before_comment.split(',') {
            match (announced, &record.split_whitespace().collect::<Vec<_>>()[..]) {
                (_, []) => {}
                (None, [count]) => announced = Some(field(count, "count").map_err(at_line)?),
                (None, _) => {
                    let problem = "`tcpdump -ddd` text begins with the number of instructions";
                    return Err(at_line(problem.to_owned()));
                }
                (Some(_), fields) => code.push(instruction(fields).map_err(at_line)?),
            }
        }
    }
    match announced {
        Some(announced) if announced as usize != code.len() => {
            Err(ReadError::Count { announced, found: code.len() })
        }
        _ => Ok(code),
    }
}

fn instruction(fields: &[&str]) -> Result<Raw, String> {
    let [code, jt, jf, k] = fields else {
        return Err(format!("an instruction is 4 numbers (code jt jf k), not {}", fields.len()));
    };
    // Some versions of libpcap print the constant as a signed number.
    let k = k.parse().map(i32::cast_unsigned).or_else(|_| field(k, "k"))?;
    Ok(Raw { code: field(code, "code")?, jt: field(jt, "jt")?, jf: field(jf, "jf")?, k })
}

fn field<T: std::str::FromStr>(text: &str, name: &str) -> Result<T, String> {
    let (shown, bits) = (text.chars().take(20).collect::<String>(), 8 * size_of::<T>());
    text.parse().map_err(|_| format!("{name} is {shown:?}, not a decimal number of {bits} bits"))
}
