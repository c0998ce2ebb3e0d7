//! Reads what was written with a second ELF parser, so that a fault in the writer never reaches a loader.

use goblin::elf::Elf;
use goblin::elf::section_header::{SHN_LORESERVE, SHN_UNDEF};
use goblin::elf::sym::STB_LOCAL;

/// Checks that symbols and relocations lie where they claim to.
pub(super) fn audit(bytes: &[u8]) -> Result<(), String> {
    let elf = Elf::parse(bytes).map_err(|error| error.to_string())?;
    let section =
        |index: usize| elf.section_headers.get(index).ok_or(format!("there is no section {index}"));
    let mut seen_global = false;
    for (index, symbol) in elf.syms.iter().enumerate() {
        if seen_global && symbol.st_bind() == STB_LOCAL {
            return Err(format!("local symbol {index} follows a global one"));
        }
        seen_global |= symbol.st_bind() != STB_LOCAL;
        elf.strtab.get_at(symbol.st_name).ok_or_else(|| format!("symbol {index} has no name"))?;
        if (SHN_UNDEF as usize + 1..SHN_LORESERVE as usize).contains(&symbol.st_shndx) {
            let home = section(symbol.st_shndx)?;
            let fits = symbol.st_value.saturating_add(symbol.st_size) <= home.sh_size
                && symbol.st_value % 8 == 0;
            if symbol.is_function() && home.is_executable() && !fits {
                return Err(format!("function symbol {index} does not cover whole instructions"));
            }
        }
    }
    for (table, relocations) in &elf.shdr_relocs {
        let target = section(section(*table)?.sh_info as usize)?;
        for relocation in relocations {
            let aligned = !target.is_executable() || relocation.r_offset % 8 == 0;
            let has_symbol = (1..elf.syms.len()).contains(&relocation.r_sym);
            if relocation.r_offset >= target.sh_size || !aligned || !has_symbol {
                return Err(format!(
                    "the relocation at {:#x} in section {table} is astray",
                    relocation.r_offset
                ));
            }
        }
    }
    Ok(())
}
