//! Names a setting in the terms of whoever reads the message.

use super::{Setting, SettingName};

/// How the reader gives settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// On a command line.
    Flags,
    /// In a ModelDeployment's spec.
    Fields,
}

impl Terms {
    /// What a sentence calls the setting.
    pub fn name(self, setting: SettingName) -> &'static str {
        match self {
            Self::Flags => setting.info().flag,
            Self::Fields => setting.info().field,
        }
    }
}

impl Setting {
    /// What the reader would write: `--gpus 2`, or `spec.gpu.count: 2`.
    pub fn describe(&self, terms: Terms) -> String {
        let (name, value) = self.parts();
        match (self, terms) {
            (Self::OtherCard(card), _) => format!("a larger card, such as the {card}"),
            (_, Terms::Flags) => format!("--{} {}", terms.name(name), value.rounded()),
            (_, Terms::Fields) => format!("{}: {}", terms.name(name), value.rounded()),
        }
    }

    /// One argument that gives an engine exactly this value.
    pub fn argument(&self) -> String {
        let (name, value) = self.parts();
        format!("--{}={}", name.info().flag, value.exact())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bytes, Sizing, Tokens};

    #[test]
    fn every_value_reads_back_from_its_argument() {
        for &name in SettingName::ALL {
            let info = name.info();
            let other = [if name == SettingName::GpuType { "l4" } else { "1234567" }];
            for text in if info.choices.is_empty() { &other } else { info.choices } {
                let mut sizing = Sizing::default();
                name.parse(&text.to_uppercase()).unwrap().into_iter().for_each(|setting| sizing.set(setting));
                let wanted = (*text != crate::AUTO).then(|| format!("--{}={text}", info.flag));
                assert_eq!(Vec::from_iter(sizing.given().map(|it| it.argument())), Vec::from_iter(wanted));
            }
        }
    }

    #[test]
    fn a_suggestion_can_be_pasted_in_either_terms() {
        let both = |setting: Setting| [Terms::Flags, Terms::Fields].map(|terms| setting.describe(terms));
        assert_eq!(both(Setting::MaxContext(Tokens(4096))), ["--max-context 4096", "spec.limits.maxContext: 4096"]);
        let size = Setting::DeviceMemory(Bytes::mib(767) + Bytes(1));
        assert_eq!(both(size), ["--device-memory 768Mi", "spec.gpu.memory: 768Mi"]);
    }
}
