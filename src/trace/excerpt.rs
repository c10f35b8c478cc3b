//! A user's text, shortened and quoted for an error message.

/// The start of `text`, quoted.
pub(super) fn excerpt(text: &str) -> String {
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(80).collect();
    format!("{start:?}{}", if chars.next().is_some() { "…" } else { "" })
}
