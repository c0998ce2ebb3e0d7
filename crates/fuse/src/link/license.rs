//! The licence of a merged object.

use ebpf_ir::{Object, Remedy};

use super::part::Part;
use crate::Result;
use crate::error::refuse;

/// The strings that the kernel's `license_is_gpl_compatible` takes.
const GPL_COMPATIBLE: [&str; 6] =
    ["GPL", "GPL v2", "GPL and additional rights", "Dual BSD/GPL", "Dual MIT/GPL", "Dual MPL/GPL"];

pub(super) const SECTION: &str = "license";

fn of(object: &Object) -> Option<String> {
    let bytes = object.sections[object.section_named(SECTION)?].bytes();
    let text = bytes.split(|&byte| byte == 0).next()?;
    Some(String::from_utf8_lossy(text).into_owned())
}

/// Equal licences stay, and GPL-compatible ones become GPL.
pub(super) fn merge(parts: &[Part]) -> Result<Option<String>> {
    let is_gpl = |license: &Option<String>| {
        license.as_deref().is_some_and(|license| GPL_COMPATIBLE.contains(&license))
    };
    let describe = |license: Option<String>| {
        license.map_or("no licence".to_owned(), |text| format!("the licence {text:?}"))
    };
    let first = of(parts[0].object);
    let mut merged = first.clone();
    for part in parts {
        let license = of(part.object);
        if license != first && is_gpl(&license) && is_gpl(&first) {
            merged = Some("GPL".to_owned());
        } else if license != first {
            return Err(refuse!(
                part.input,
                "it has {}, and {} has {}; say which the output has",
                describe(license),
                parts[0].name,
                describe(first),
            )
            .with(Remedy::ChooseLicense));
        }
    }
    Ok(merged)
}
