//! The licence that an object declares.

use super::Object;

/// The strings that the kernel's `license_is_gpl_compatible` takes.
const GPL_COMPATIBLE: [&str; 6] =
    ["GPL", "GPL v2", "GPL and additional rights", "Dual BSD/GPL", "Dual MIT/GPL", "Dual MPL/GPL"];

impl Object {
    /// The section that holds the licence.
    pub const LICENSE_SECTION: &str = "license";

    /// The licence, unless the loader is to supply it.
    pub fn license(&self) -> Option<String> {
        let bytes = self.sections[self.section_named(Object::LICENSE_SECTION)?].bytes();
        let text = bytes.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    /// Whether its licence lets it call kfuncs and read the kernel's structures.
    pub fn is_gpl_compatible(&self) -> bool {
        self.license().is_some_and(|license| GPL_COMPATIBLE.contains(&license.as_str()))
    }
}
