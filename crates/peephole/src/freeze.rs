//! Gives read-only variables their final values.

use ebpf_ir::analysis::Globals;
use ebpf_ir::{Contents, Object, Place, Size, SymbolKind};

use crate::Error;

/// Writes the values into the object and tells the analyses. Says whether any byte changed.
pub(crate) fn freeze(
    object: &mut Object,
    globals: &mut Globals,
    values: &[(String, i128)],
) -> Result<bool, Error> {
    let mut changed = false;
    for (name, value) in values {
        let unknown = || Error::UnknownVariable(name.clone());
        let symbol = object
            .symbols
            .values()
            .find(|symbol| symbol.name == *name && symbol.kind == SymbolKind::Object);
        let Some(&ebpf_ir::Symbol { place: Place::Section { section, offset }, size, .. }) = symbol
        else {
            return Err(unknown());
        };
        if !globals.is_read_only(section) {
            return Err(Error::WritableVariable(name.clone()));
        }
        let fits = |size: &Size| (-(1 << (size.bits() - 1))..1 << size.bits()).contains(value);
        let size = (Size::from_bytes(size as usize).filter(fits))
            .ok_or_else(|| Error::ValueDoesNotFit { name: name.clone(), value: *value, size })?;
        let Contents::Data { bytes, .. } = &mut object.sections[section].contents else {
            return Err(unknown());
        };
        let bytes = bytes
            .get_mut(offset as usize..)
            .and_then(|rest| rest.get_mut(..size.bytes()))
            .ok_or_else(unknown)?;
        changed |= object.endian.read(bytes) != *value as u64 & size.mask();
        object.endian.write(*value as u64, bytes);
        globals.freeze(section, offset, bytes);
    }
    Ok(changed)
}
