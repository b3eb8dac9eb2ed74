//! One step: from its records, through the launches of its operations, to its results.

pub(crate) mod attention;
pub(crate) mod backend;
pub(crate) mod batch;
pub(crate) mod decoder;
pub(crate) mod encoder;
pub(crate) mod experts;
pub(crate) mod launch;
pub(crate) mod lora;
pub(crate) mod pool;
pub(crate) mod projection;
pub(crate) mod records;
pub(crate) mod recur;
pub(crate) mod rows;
pub(crate) mod splits;
