//! Load-time values of global variables, for rewriting, verifying and comparing alike.

use ebpf_ir::Object;
use ebpf_ir::setting::{Setting, SettingError};

use crate::{Error, ErrorKind, Result};

/// A value for a global variable, or for an element or field of one. The variable's type in BTF
/// decides how it is read, and whether it fits.
///
/// It is made from an integer, a `bool`, or text:
///
/// | Type | Text |
/// |---|---|
/// | Integer | `80`, `-1`, `0x50`, `0b101`, `'a'`, `true`, or an enumerator |
/// | `bool` | `true`, `false`, `1` or `0` |
/// | Enum | `STRICT`, `LOG\|COUNT`, or an enumerator's number |
/// | Array of characters | `eth0`, or in quotes and with C's escapes, `"12\n"` |
/// | Any array | `[80, 443]`; the other elements become zero |
///
/// ```
/// let options = ebpf_opt::Options::new()
///     .set("verbose", false)
///     .set("ports[1]", 80)
///     .set("range.low", 1024)
///     .set("mode", "STRICT");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value(String);

macro_rules! values_from {
    ($($source:ty),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Value {
                Value(value.to_string())
            }
        }
    )*};
}

values_from!(bool, i8, i16, i32, i64, i128, u8, u16, u32, u64, usize, &str, String, &String);

pub(crate) fn new(path: impl Into<String>, value: impl Into<Value>) -> Setting {
    Setting { path: path.into(), value: value.into().0 }
}

/// Those of `settings` whose variable `object` has.
pub(crate) fn of<'a>(
    object: &'a Object,
    settings: &'a [Setting],
) -> impl Iterator<Item = &'a Setting> {
    settings.iter().filter(|setting| setting.variable(object).is_some())
}

/// Refuses a setting whose variable is in none of the objects.
pub(crate) fn check_names<'a>(
    objects: impl Iterator<Item = &'a Object> + Clone,
    settings: &[Setting],
) -> Result<()> {
    let is_unknown =
        |setting: &&Setting| objects.clone().all(|object| setting.variable(object).is_none());
    settings.iter().find(is_unknown).map_or(Ok(()), |setting| Err(no_variable(setting)))
}

pub(crate) fn no_variable(Setting { path, .. }: &Setting) -> Error {
    Error::new(
        ErrorKind::Usage,
        format!("there is no variable {path:?} to set; check its spelling"),
    )
}

pub(crate) fn misfit(cause: SettingError) -> Error {
    Error::new(ErrorKind::Usage, cause)
}

/// The variables that are set, although nothing in `object` uses them.
pub(crate) fn unread(object: &Object, settings: &[Setting]) -> Vec<String> {
    let mut variables = Vec::from_iter(settings.iter().filter_map(|one| one.variable(object)));
    variables.sort_by_key(|variable| variable.name);
    variables.dedup();
    variables.retain(|variable| !variable.is_used(object));
    variables.iter().map(|variable| variable.name.to_owned()).collect()
}

/// Has a kernel load `object` with those of `settings` that are for it.
#[cfg(feature = "verify")]
pub(crate) fn supply(
    options: ebpf_opt_verify::Options,
    object: &Object,
    settings: &[Setting],
) -> Result<ebpf_opt_verify::Options> {
    of(object, settings).try_fold(options, |options, setting| {
        let given = setting.resolve(object).map_err(misfit)?;
        Ok(options.set_bits(given.variable.name, given.offset as usize, given.bytes, given.mask))
    })
}
