// The arguments of the kernels. operators.c checks them, and a kernel trusts them.
//
// A kernel does one unit of its job. The units do not depend on the number of threads, so neither do the results.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK = 64,      // channels that are rotated together
    UNIT_ROWS = 8,   // rows in a unit of a kernel that treats each row alone
    MAX_TAPS = 64,
};

// A matrix whose rows are still to be multiplied by their scales, as an INT8 product leaves them.
typedef struct {
    const float *values, *scales;
    ptrdiff_t width;
    bool scale_per_row;  // or else one for all
} Scaled;

typedef struct {
    const float *rows, *factors;
    uint8_t *codes;
    float *scales;
    ptrdiff_t count, width, padded;
} Quantise;

typedef struct {
    Scaled gate, up;
    float *output;
    ptrdiff_t count;
} Swiglu;

// A row of the table `tiles`.
typedef struct { int32_t start, stop, resume, save; } Tile;
enum { ZERO, RUNNING, SAVED };

// A unit is one value head of one tree.
typedef struct {
    Scaled qkv, z;
    const float *taps, *log_decay, *beta, *norm;
    const int32_t *previous;
    const Tile *tiles;
    const ptrdiff_t *trees;  // each tree's first tile, and then the number of tiles
    float *output;
    ptrdiff_t heads, key_heads, key_size, value_size, conv_width;
    float epsilon;
} DeltaRule;

typedef struct { ptrdiff_t start, stop; } Range;

// A few consecutive queries. Each sees all of `past`, and those keys of `own` that are near enough.
typedef struct { Range queries, past, own; } Queries;

// A unit is one head of one group of queries.
typedef struct {
    const float *query, *key, *value;
    const Queries *groups;
    float *output;
    ptrdiff_t group_count, heads, key_heads, size;
    ptrdiff_t before, after;  // how far a query sees
} Attention;

// Returns false if it could not get its memory.
typedef bool Kernel(const void *job, ptrdiff_t unit);

typedef struct {
    const char *name;
    ptrdiff_t group_size;  // the most queries in a group
    Kernel *quantise, *swiglu, *delta_rule, *attention;
} InstructionSet;

extern const InstructionSet plain, avx2, avx512;
