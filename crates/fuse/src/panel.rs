//! The two maps through which a loaded chain is watched and steered. Objects hold this layout, so later
//! versions must go on reading it.
//!
//! The panel is a section of variables that describes itself in rows of 64 bytes. The first holds the
//! magic bytes with the version, and the hook's name. Each other holds a member's
//! switch, which is one byte that is zero while the member is on, and its name.

use crate::hook::{Hook, Rule, Verdicts, chaining, describe};

/// The section of the panel of a chain with switches.
pub const SECTION: &str = ".data.chain_switches";
/// That of a chain without. So no loader can reuse one for the other, and show a switch that does nothing.
pub const READ_ONLY_SECTION: &str = ".rodata.chain_names";
/// The per-CPU array of one element that holds [`COUNTS_PER_MEMBER`] counts of 8 bytes for each member.
pub const COUNTS_MAP: &str = "chain_counts";
/// The verdicts that are counted apart. One more count takes all others.
pub(crate) const COUNTED: std::ops::RangeInclusive<i32> = -1..=8;
/// How many counts each member has.
pub const COUNTS_PER_MEMBER: usize = 11;

const MAGIC: &[u8] = b"fused:\0\x01";
const ROW: usize = 64;

/// What the panel says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Panel {
    /// The hook whose rule the chain follows.
    pub hook: Hook,
    /// Each member's name, and whether it is on.
    pub members: Vec<(String, bool)>,
}

impl Panel {
    /// The section's contents. A long name is cut.
    pub fn to_bytes(&self) -> Vec<u8> {
        let row = |start: &[u8], name: &str| {
            let mut row = [start, Panel::shortened(name).as_bytes()].concat();
            row.resize(ROW, 0);
            row
        };
        let members = self.members.iter().flat_map(|(name, is_on)| row(&[u8::from(!is_on)], name));
        row(MAGIC, self.hook.name()).into_iter().chain(members).collect()
    }

    /// Reads the section's contents, if they are a panel's.
    pub fn parse(bytes: &[u8]) -> Option<Panel> {
        let name = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        let mut rows = bytes.chunks_exact(ROW);
        let hook = rows.next()?.strip_prefix(MAGIC)?;
        Some(Panel {
            hook: Hook::from_name(&name(hook))?,
            members: rows.map(|row| (name(&row[1..]), row[0] == 0)).collect(),
        })
    }

    /// As much of a member's name as the panel keeps.
    pub fn shortened(name: &str) -> &str {
        &name[..name.floor_char_boundary(ROW - 2)]
    }

    /// The offset of a member's switch.
    pub fn switch(member: usize) -> usize {
        ROW * (member + 1)
    }

    /// The verdict of each of a member's counts, in words.
    pub fn verdicts(&self) -> impl Iterator<Item = String> {
        let others = if chaining(self.hook).0 == Rule::Ignored { "ignored" } else { "other" };
        let named = COUNTED.map(|verdict| describe(self.hook, Verdicts::Only(&[verdict])));
        named.chain([others.to_owned()])
    }
}

/// The offset of the count of a member's `verdict`, or of all that are not counted apart.
pub(crate) fn count(member: usize, verdict: Option<i32>) -> usize {
    let position = COUNTED.into_iter().position(|counted| Some(counted) == verdict);
    8 * (member * COUNTS_PER_MEMBER + position.unwrap_or(COUNTS_PER_MEMBER - 1))
}
