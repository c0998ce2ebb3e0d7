//! The licence of a merged object.

use ebpf_ir::Remedy;

use super::part::Part;
use crate::Result;
use crate::error::refuse;

/// Equal licences stay, and GPL-compatible ones become GPL.
pub(super) fn merge(parts: &[Part]) -> Result<Option<String>> {
    let describe = |license: Option<String>| {
        license.map_or("no licence".to_owned(), |text| format!("the licence {text:?}"))
    };
    let first = parts[0].object.license();
    let mut merged = first.clone();
    for part in parts {
        let license = part.object.license();
        if license != first
            && part.object.is_gpl_compatible()
            && parts[0].object.is_gpl_compatible()
        {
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
