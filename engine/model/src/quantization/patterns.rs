//! The lists of modules in a `quantization_config`.

use std::collections::HashSet;

use regex::RegexSet;
use serde_json::Value;

use crate::spellings;

/// Each tool has its own rules for them, but what checkpoints list means the same under these: a name matches any whole
/// components of a module's, `*` stands for anything, and `re:` begins a regular expression for a name's start.
#[derive(Default)]
pub(super) struct Patterns {
    names: HashSet<String>,
    expressions: RegexSet,
    /// Whether a name says nothing of the modules within its own.
    pub spares_children: bool,
}

impl Patterns {
    /// Every matrix. Few checkpoints quantise the head, and those name it.
    pub(super) fn all_layers() -> Self {
        Self { names: ["layers".into()].into(), ..Self::default() }
    }

    /// From a list of them, or one, or null.
    pub(super) fn of(listed: &Value) -> Result<Self, String> {
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        let (mut names, mut expressions) = (HashSet::new(), Vec::new());
        for pattern in listed.iter().filter(|it| !it.is_null()) {
            let pattern = pattern.as_str().ok_or_else(|| format!("{pattern} is not the name of a module"))?;
            match pattern.strip_prefix("re:") {
                Some(expression) => expressions.push(format!("^(?:{expression})")),
                None if pattern.contains('*') => {
                    expressions.push(format!(r"(^|\.){}(\.|$)", regex::escape(pattern).replace(r"\*", ".*")));
                }
                None => _ = names.insert(if pattern == "Linear" { "layers".into() } else { pattern.into() }),
            }
        }
        let expressions =
            RegexSet::new(expressions).map_err(|error| format!("a pattern of modules is not supported: {error}"))?;
        Ok(Self { names, expressions, spares_children: false })
    }

    pub(super) fn matches(&self, module: &str) -> bool {
        spellings(module).iter().any(|name| {
            let dots = || name.match_indices('.').map(|(at, _)| at);
            let has_name = |start: usize| {
                dots()
                    .filter(|_| !self.spares_children)
                    .chain([name.len()])
                    .any(|end| start < end && self.names.contains(&name[start..end]))
            };
            dots().map(|at| at + 1).chain([0]).any(has_name) || self.expressions.is_match(name)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_components_under_any_prefix() {
        let matches = |pattern: &str| Patterns::of(&pattern.into()).unwrap().matches("model.layers.12.mlp.gate_proj");
        let matching =
            ["mlp", "Linear", "model.language_model.layers.12.mlp*", "model.layers.*.mlp", r"re:.*\d\.mlp\.gate"];
        assert_eq!(matching.map(matches), [true; 5]);
        assert_eq!(
            ["gate", "model.layers.12.mlp.gate", "model.layers.1", "mtp*", "re:.*gate$", "re:mlp"].map(matches),
            [false; 6]
        );
    }
}
