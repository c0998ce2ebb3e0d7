//! Gives read-only variables their final values.

use std::collections::BTreeMap;

use ebpf_ir::analysis::Globals;
use ebpf_ir::setting::{Assignment, Misfit, Setting};
use ebpf_ir::{Contents, Object};

use crate::Error;

/// Writes the values into the object and tells the analyses. Says whether any byte changed.
///
/// A byte is frozen once all its bits are set: a loader may still change the bitfield next door.
pub(crate) fn freeze(
    object: &mut Object,
    globals: &mut Globals,
    settings: &[Setting],
) -> Result<bool, Error> {
    let mut changed = false;
    let mut given_bits = BTreeMap::new();
    for setting in settings {
        let Assignment { variable, offset, bytes, mask } = setting.resolve(object)?;
        let (section, start) = (variable.section, variable.offset.saturating_add(offset));
        if !globals.is_read_only(section) {
            return Err(Error::WritableVariable(variable.name.to_owned()));
        }
        let place = match &mut object.sections[section].contents {
            Contents::Data { bytes: data, .. } => {
                data.get_mut(start as usize..).and_then(|rest| rest.get_mut(..bytes.len()))
            }
            _ => None,
        };
        let place = place.ok_or_else(|| setting.error(Misfit::NoVariable))?;
        for (index, byte) in place.iter_mut().enumerate() {
            let (offset, value) = (start + index as u64, *byte & !mask[index] | bytes[index]);
            changed |= std::mem::replace(byte, value) != value;
            let given = given_bits.entry((section, offset)).or_insert(0);
            *given |= mask[index];
            if *given == u8::MAX {
                globals.freeze(section, offset, &[value]);
            }
        }
    }
    Ok(changed)
}
