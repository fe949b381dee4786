// Checks each operator's arguments, and cuts its work into units. export/lowering/cpu.py says what each computes.

#include <stdlib.h>

#include "operators.h"

#define REQUIRE(condition) do { if (!(condition)) return refuse("Its inputs must meet " #condition "."); } while (0)

enum { MAX_HEAD_SIZE = 1 << 12, EVERYTHING = 1 << 30 };

static ptrdiff_t parts(ptrdiff_t count, ptrdiff_t size) { return (count + size - 1) / size; }

static Status *read_scaled(const Tensor *values, const Tensor *scales, Scaled *scaled) {
    REQUIRE((scales->size[0] == 1 || scales->size[0] == values->size[0]) && scales->size[1] == 1);
    *scaled = (Scaled){values->data, scales->data, values->size[1], scales->size[0] != 1};
    return NULL;
}

static bool is_matrix(const Tensor *tensor, int64_t rows, int64_t columns) {
    return tensor->size[0] == rows && tensor->size[1] == columns;
}

static Status *quantise(const Call *call) {
    const Tensor *rows = call->inputs, *factors = rows + 1;
    const int64_t count = rows->size[0], width = rows->size[1];
    REQUIRE(width > 0 && factors->size[0] == width);
    Quantise job = {rows->data, factors->data, .count = count, .width = width, .padded = parts(width, BLOCK) * BLOCK};
    TRY(make_output(call, 0, 2, (int64_t[]){count, job.padded}, &job.codes));
    TRY(make_output(call, 1, 2, (int64_t[]){count, 1}, &job.scales));
    return run_units(call, call->set->quantise, &job, parts(count, UNIT_ROWS));
}

static Status *swiglu(const Call *call) {
    const Tensor *gate = call->inputs, *up = gate + 2;
    REQUIRE(is_matrix(up, gate->size[0], gate->size[1]));
    Swiglu job = {.count = gate->size[0]};
    TRY(read_scaled(gate, gate + 1, &job.gate));
    TRY(read_scaled(up, up + 1, &job.up));
    TRY(make_output(call, 0, 2, gate->size, &job.output));
    return run_units(call, call->set->swiglu, &job, parts(job.count, UNIT_ROWS));
}

// The tiles must cover the tokens in order, and resume only a state that exists.
static Status *check_tiles(const Tile *tiles, ptrdiff_t count, ptrdiff_t tokens) {
    ptrdiff_t covered = 0;
    bool saved = false;
    for (const Tile *tile = tiles; tile < tiles + count; covered = tile++->stop) {
        REQUIRE(tile->start == covered && tile->stop > tile->start);
        REQUIRE(tile->resume == ZERO || (tile->resume == RUNNING && covered) || (tile->resume == SAVED && saved));
        saved = tile->save || (saved && tile->resume != ZERO);
    }
    REQUIRE(covered == tokens);
    return NULL;
}

static Status *delta_rule(const Call *call) {
    const Tensor *qkv = call->inputs, *z = qkv + 2, *taps = qkv + 4, *log_decay = qkv + 5, *beta = qkv + 6;
    const Tensor *norm = qkv + 7, *tiles = qkv + 8, *previous = qkv + 9;
    const int64_t tokens = qkv->size[0], channels = qkv->size[1], width = taps->size[0];
    const int64_t heads = beta->size[1], value_size = norm->size[0], key_heads = call->attributes.key_heads;
    REQUIRE(key_heads > 0 && heads >= key_heads && heads % key_heads == 0 && heads <= channels);
    REQUIRE(value_size > 0 && value_size <= MAX_HEAD_SIZE);
    const int64_t key_size = (channels - heads * value_size) / (2 * key_heads);
    REQUIRE(key_size > 0 && key_size <= MAX_HEAD_SIZE && channels == 2 * key_heads * key_size + heads * value_size);
    REQUIRE(is_matrix(z, tokens, heads * value_size));
    REQUIRE(is_matrix(log_decay, tokens, heads) && is_matrix(beta, tokens, heads));
    REQUIRE(width <= MAX_TAPS && is_matrix(taps, width, channels) && is_matrix(previous, tokens, width - 1));
    REQUIRE(tiles->size[1] == 4);

    DeltaRule job = {
        .taps = taps->data, .log_decay = log_decay->data, .beta = beta->data, .norm = norm->data,
        .previous = previous->data, .tiles = tiles->data, .heads = heads, .key_heads = key_heads,
        .key_size = key_size, .value_size = value_size, .conv_width = width, .epsilon = call->attributes.epsilon,
    };
    TRY(read_scaled(qkv, qkv + 1, &job.qkv));
    TRY(read_scaled(z, z + 1, &job.z));
    TRY(check_tiles(job.tiles, tiles->size[0], tokens));
    for (ptrdiff_t i = 0; i < tokens * (width - 1); i++) REQUIRE(job.previous[i] >= 0 && job.previous[i] <= tokens);
    TRY(make_output(call, 0, 2, z->size, &job.output));

    ptrdiff_t *trees = calloc(tiles->size[0] + 1, sizeof *trees), count = 0;
    if (!trees) return out_of_memory();
    for (ptrdiff_t tile = 0; tile < tiles->size[0]; tile++)
        if (job.tiles[tile].resume == ZERO) trees[count++] = tile;
    trees[count] = tiles->size[0];
    job.trees = trees;
    Status *status = run_units(call, call->set->delta_rule, &job, count * heads);
    free(trees);
    return status;
}

// A row of the table has a range of queries, and then their prefix if they are `causal`, or else their segment.
static Status *attention(const Call *call, bool causal) {
    const Tensor *query = call->inputs, *key = query + 1, *value = query + 2, *table = query + 3;
    const int64_t tokens = query->size[0], heads = query->size[1], size = query->size[2], key_heads = key->size[1];
    const int64_t window = call->attributes.window;
    REQUIRE(key_heads > 0 && heads % key_heads == 0 && size > 0 && size <= MAX_HEAD_SIZE && tokens < EVERYTHING);
    REQUIRE(key->size[0] == tokens && key->size[2] == size);
    REQUIRE(is_matrix(value, tokens, key_heads) && value->size[2] == size);
    REQUIRE(table->size[1] == 4 && window >= 0 && window < EVERYTHING);

    const struct { int32_t start, stop, first, end; } *rows = table->data;
    ptrdiff_t covered = 0;
    for (ptrdiff_t n = 0; n < table->size[0]; covered = rows[n++].stop) {
        REQUIRE(rows[n].start == covered && rows[n].stop > rows[n].start);
        REQUIRE(0 <= rows[n].first && rows[n].first <= rows[n].end && rows[n].end <= tokens);
        REQUIRE(causal || (rows[n].first <= rows[n].start && rows[n].stop <= rows[n].end));
    }
    REQUIRE(covered == tokens);

    Attention job = {query->data, key->data, value->data, .heads = heads, .key_heads = key_heads, .size = size};
    job.before = window ? window : EVERYTHING, job.after = causal ? 0 : job.before;
    TRY(make_output(call, 0, 3, query->size, &job.output));
    const ptrdiff_t step = call->set->group_size;
    Queries *groups = calloc(tokens / step + table->size[0] + 1, sizeof *groups);
    if (!groups) return out_of_memory();
    for (ptrdiff_t n = 0; n < table->size[0]; n++) {
        for (ptrdiff_t start = rows[n].start; start < rows[n].stop; start += step) {
            const ptrdiff_t stop = start + step < rows[n].stop ? start + step : rows[n].stop;
            const Range other = {rows[n].first, rows[n].end};
            Range own = causal ? (Range){rows[n].start, stop} : other;
            if (own.start < start - job.before) own.start = start - job.before;
            if (own.stop > stop + job.after) own.stop = stop + job.after;
            groups[job.group_count++] = (Queries){{start, stop}, causal ? other : (Range){0, 0}, own};
        }
    }
    job.groups = groups;
    Status *status = run_units(call, call->set->attention, &job, job.group_count * heads);
    free(groups);
    return status;
}

static Status *tree_attention(const Call *call) { return attention(call, true); }
static Status *segment_attention(const Call *call) { return attention(call, false); }

#define VECTOR {FLOAT, 1}
#define MATRIX {FLOAT, 2}
#define SCALED MATRIX, MATRIX
#define BY_HEAD {FLOAT, 3}
#define TABLE {INT32, 2}

const Operator operators[OPERATORS] = {
    {"Quantise", quantise, {MATRIX, VECTOR}, {UINT8, FLOAT}},
    {"Swiglu", swiglu, {SCALED, SCALED}, {FLOAT}},
    {"DeltaRule", delta_rule, {SCALED, SCALED, MATRIX, MATRIX, MATRIX, VECTOR, TABLE, TABLE}, {FLOAT}},
    {"TreeAttention", tree_attention, {BY_HEAD, BY_HEAD, BY_HEAD, TABLE}, {FLOAT}},
    {"SegmentAttention", segment_attention, {BY_HEAD, BY_HEAD, BY_HEAD, TABLE}, {FLOAT}},
};
