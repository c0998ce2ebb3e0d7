//! Numbers with their nouns.

/// "1 filter" or "2 filters".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
