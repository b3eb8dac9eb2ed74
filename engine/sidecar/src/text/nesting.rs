//! Follows JSON's brackets and strings a byte at a time, without parsing it.

#[derive(Clone, Debug, Default)]
pub(crate) struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Just after an object's first brace.
    pub(crate) fn in_object() -> Self {
        Self { depth: 1, ..Self::default() }
    }

    /// Takes the next byte, and returns whether it came outside any string.
    pub(crate) fn pass(&mut self, byte: u8) -> bool {
        let is_outside = !self.is_in_string;
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string = is_outside,
            b'\\' => self.is_escaped = !is_outside,
            b'[' | b'{' if is_outside => self.depth += 1,
            b']' | b'}' if is_outside => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        is_outside
    }

    /// How many brackets are open.
    pub(crate) fn depth(&self) -> usize {
        self.depth
    }
}
