//! Which sections the linker treats specially, and how large a section is.

use ebpf_ir::{Contents, Object, Section};

/// libxdp's description of each program's place in a chain.
pub(crate) const RUN_CONFIG: &str = ".xdp_run_config";

/// Whether the merged object gets a section of this name that is made anew.
pub(super) fn is_rebuilt(section: &Section) -> bool {
    section.name == Object::LICENSE_SECTION || section.name == RUN_CONFIG
}

pub(super) fn is_struct_ops(section: &Section) -> bool {
    section.name.trim_start_matches('?').starts_with(".struct_ops")
}

pub(super) fn size(section: &Section) -> u64 {
    if let Contents::Zeros(size) = section.contents { size } else { section.bytes().len() as u64 }
}
