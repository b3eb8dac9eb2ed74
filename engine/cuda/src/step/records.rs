//! The structures of `kernels/step.cuh` and `kernels/routes.cuh`, byte for byte. Their fields are explained there.

use bytemuck::{Pod, Zeroable};

/// In place of an index or a position.
pub(crate) const NONE: i32 = -1;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Row {
    pub token: i32,
    pub position: i32,
    pub tables: [i32; 2],
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Decode {
    pub row: i32,
    pub position: i32,
    pub tables: [i32; 2],
    pub fresh: i32,
    pub split: i32,
    pub splits: i32,
    pub partials: i32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tile {
    pub first_row: i32,
    pub first_position: i32,
    pub tables: [i32; 2],
    pub first_query: i32,
    pub last_query: i32,
    pub rows: i32,
    pub padding: i32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AdapterTile {
    pub slots: u64,
    pub count: i32,
    pub padding: i32,
    pub rows: [u32; plimsoll_plan::LORA_TILE],
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Recurrence {
    pub first_row: i32,
    pub rows: i32,
    pub from: i32,
    pub to: i32,
    pub copy_rows: [i32; 2],
    pub copies: [i32; 2],
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampleRequest {
    pub row: i32,
    pub given: i32,
    pub alternatives: i32,
    pub prompt_length: i32,
    pub uniform: u64,
    pub inverse_temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition: f32,
    pub frequency: f32,
    pub presence: f32,
    pub additions: i32,
    pub addition_count: i32,
    pub mask: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Addition {
    pub token: u32,
    pub value: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Scored {
    pub token: i32,
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Route {
    pub expert: i32,
    pub weight: f32,
    pub slot: i32,
    pub row_of_slot: i32,
}
