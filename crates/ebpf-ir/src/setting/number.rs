//! Reads the numbers in paths and values.

/// A decimal, `0x` hexadecimal or `0b` binary number.
pub(super) fn integer(text: &str) -> Option<i128> {
    let text = text.trim().to_lowercase();
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['-', '+'])));
    let prefixed = |(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix));
    let (digits, radix) =
        [("0x", 16), ("0b", 2)].into_iter().find_map(prefixed).unwrap_or((digits, 10));
    i128::from_str_radix(&format!("{sign}{digits}"), radix).ok()
}
