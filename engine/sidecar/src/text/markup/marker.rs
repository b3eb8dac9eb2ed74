//! Finds a marker in text that comes a character at a time.

/// Holds back text that may be the start of `marker`, and the white space before it.
///
/// Adds `character` to `held`, and moves what is certain to `output`. Returns whether the marker is complete, and then
/// `held` has the marker and that space.
pub(super) fn seek(marker: &str, held: &mut String, character: char, output: &mut String) -> bool {
    held.push(character);
    if held.ends_with(marker) {
        return true;
    }
    // No marker has white space, or its first character twice.
    let partial = (1..marker.len()).rev().find(|&length| held.ends_with(&marker[..length])).unwrap_or(0);
    let before = &held[..held.len() - partial];
    // A long run of white space is not read again for each of its characters.
    let is_more_space = character.is_whitespace() && before.chars().rev().nth(1).is_none_or(char::is_whitespace);
    let certain = if is_more_space { 0 } else { before.trim_end().len() };
    output.extend(held.drain(..certain));
    false
}
