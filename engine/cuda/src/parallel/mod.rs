//! Tensor parallelism: a thread for each GPU, and what they exchange.

pub(crate) mod exchange;
pub(crate) mod nccl;
pub(crate) mod peers;
pub(crate) mod ranks;
