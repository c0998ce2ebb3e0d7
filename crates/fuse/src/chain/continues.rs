//! The set of verdicts after which the next member runs.

use crate::hook::{Hook, Rule, Verdicts};

/// A set of verdicts that owns its list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Continues {
    listed: Vec<i32>,
    is_complement: bool,
}

impl Continues {
    pub fn new(verdicts: Verdicts) -> Continues {
        let (Verdicts::Only(listed) | Verdicts::AllBut(listed)) = verdicts;
        Continues {
            listed: listed.to_vec(),
            is_complement: matches!(verdicts, Verdicts::AllBut(_)),
        }
    }

    pub fn verdicts(&self) -> Verdicts<'_> {
        if self.is_complement {
            Verdicts::AllBut(&self.listed)
        } else {
            Verdicts::Only(&self.listed)
        }
    }

    /// Whether the kernel treats every verdict of such a member, in last place, as the chain's rule does.
    pub fn can_end_chain(&self, hook: Hook, rule: Rule) -> bool {
        match rule {
            Rule::UntilVerdict { continues, .. } => {
                self.verdicts() == continues && hook != Hook::Xdp
            }
            Rule::Ignored => true,
            Rule::All => false,
        }
    }

    pub fn set(&mut self, verdict: i32, continues: bool) {
        self.listed.retain(|&listed| listed != verdict);
        self.listed.extend((continues != self.is_complement).then_some(verdict));
        self.listed.sort_unstable();
    }
}
