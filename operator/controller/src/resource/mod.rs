//! The `ModelDeployment`: how it is read, checked and documented.

pub(crate) mod model;
pub(crate) mod reference;
#[cfg(test)]
pub(crate) mod released;
pub(crate) mod validate;
pub(crate) mod yaml;
