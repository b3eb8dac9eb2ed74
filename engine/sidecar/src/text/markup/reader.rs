//! What the stages of a [`super::Splitter`] have in common.

use super::pattern::Wait;
use crate::text::Delta;

pub(super) trait Reader {
    /// The text that it has yet to give out.
    fn held(&mut self) -> &mut String;

    /// Decides about the start of that, and adds to `delta`. With nothing left to do, it waits.
    fn step(&mut self, is_last: bool, delta: &mut Delta) -> Result<(), Wait>;

    /// Reads the delta's text a character at a time, so that the result does not depend on how it is cut into tokens.
    fn pass(&mut self, delta: &mut Delta) {
        for character in std::mem::take(&mut delta.text).chars() {
            self.held().push(character);
            while self.step(false, delta).is_ok() {}
        }
        while delta.finish.is_some() && self.step(true, delta).is_ok() {}
    }
}
