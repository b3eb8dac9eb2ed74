// Where a step's rows go in a mixture of experts. src/step/records.rs has the same structures.
//
// A row has a route to each of its experts. Sorted by expert, each route has a slot: a row of the experts' activations.
#pragma once

struct alignas(16) Route {
    int expert;  // NONE for an idle row
    float weight;
    int slot;
    int row_of_slot;  // not of this route, but of the slot that has its index
};

// Some slots of one expert, which one thread block multiplies. One that only fills up the grid has no rows.
struct alignas(16) ExpertTile {
    int expert;
    int first_slot;
    int rows;
};
