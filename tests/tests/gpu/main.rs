//! `plimsoll serve --device cuda`, from outside, on the simulated GPU. `scripts/gpu-check` runs `accuracy`,
//! `kept_weights::on_any_card`, `real_size` and `sharing` on real ones.
#![allow(clippy::unwrap_used)]

mod accuracy;
mod capacity;
mod devices;
mod harness;
mod kept_weights;
mod ranks;
mod real_size;
mod sharing;
mod tenants;
