// A delta-rule mixer: the convolution, the L2 norms, the recurrence, and the gated norm of its output.
//
// For each token, with the state S [key size, value size] and the decay a:
//
//     S = a S + kᵀ β (v - a k S),  output = q S
//
// The columns of S do not mix. So a run of tokens goes through one slice of them at a time, which stays in the
// first-level cache.

enum { RUN = 32 };

// Convolves `count` channels, from `first`, along a token's own path, and applies SiLU.
INLINE void convolve(const DeltaRule *job, ptrdiff_t token, ptrdiff_t first, ptrdiff_t count, float *to) {
    const float *rows[MAX_TAPS], *taps[MAX_TAPS];
    float scales[MAX_TAPS];
    ptrdiff_t used = 0, last = job->conv_width - 1;
    EACH(tap, job->conv_width) {
        ptrdiff_t row = tap == last ? token : job->previous[token * last + tap] - 1;
        if (row < 0) continue;
        rows[used] = row_of(&job->qkv, row) + first, taps[used] = job->taps + tap * job->qkv.width + first;
        scales[used++] = scale_of(&job->qkv, row);
    }
    EACH_VECTOR(c, count) {
        Floats sum = {0};
        EACH(n, used) sum += load(rows[n] + c, count - c) * scales[n] * load(taps[n] + c, count - c);
        store(to + c, silu(sum), LANES);
    }
}

INLINE void set_length(float *row, ptrdiff_t width, float length) {
    float factor = length / sqrtf(sum_of_squares(row, width) + 1e-6f);
    EACH_VECTOR(c, width) store(row + c, load(row + c, LANES) * factor, LANES);
}

// A head's part of one row lies far from that of the next, so the CPU does not see it coming.
INLINE void prefetch(const float *row, ptrdiff_t width) {
    for (ptrdiff_t c = 0; c < width; c += 16) __builtin_prefetch(row + c, 0, 2);
}

typedef struct {
    float *queries, *keys, *values;  // of a run; the outputs take the values' place
    ptrdiff_t key_stride, value_stride, count;
    float decay[RUN], beta[RUN];
} Run;

// One sweep over the slice updates it, reads the token's output, and reads what the next key recalls.
INLINE void recur(const Run *run, Pair *restrict slice, ptrdiff_t key_size, ptrdiff_t column) {
    Pair recalled = {0};
    EACH(i, key_size) EACH(half, 2) recalled[half] += run->keys[i] * slice[i][half];
    EACH(t, run->count) {
        const float *query = run->queries + t * run->key_stride, *key = run->keys + t * run->key_stride;
        const float *next = t + 1 < run->count ? key + run->key_stride : key, decay = run->decay[t];
        Floats *value = (Floats *)(run->values + t * run->value_stride + column);
        Pair update, output = {0};
        EACH(half, 2) update[half] = run->beta[t] * (value[half] - decay * recalled[half]), recalled[half] = splat(0);
        _Pragma("GCC unroll 2") EACH(i, key_size) {
            const float k = key[i], q = query[i], k_next = next[i];
            EACH(half, 2) {
                Floats state = slice[i][half] = decay * slice[i][half] + k * update[half];
                output[half] += q * state, recalled[half] += k_next * state;
            }
        }
        EACH(half, 2) value[half] = output[half];
    }
}

static TARGET bool delta_rule(const void *argument, ptrdiff_t unit) {
    const DeltaRule own = *(const DeltaRule *)argument, *job = &own;
    const ptrdiff_t tree = unit / job->heads, head = unit % job->heads;
    const ptrdiff_t keys = job->key_size, values = job->value_size;
    const ptrdiff_t query_at = head / (job->heads / job->key_heads) * keys, key_at = query_at + job->key_heads * keys;
    const ptrdiff_t value_at = 2 * job->key_heads * keys + head * values;

    Run run = {.key_stride = round_up(keys, LANES), .value_stride = round_up(values, PAIR)};
    const ptrdiff_t state_size = keys * run.value_stride;
    float *state = allocate(2 * state_size + RUN * (2 * run.key_stride + run.value_stride));
    if (!state) return false;
    float *saved = state + state_size;
    run.queries = saved + state_size, run.keys = run.queries + RUN * run.key_stride;
    run.values = run.keys + RUN * run.key_stride;
    memset(run.values, 0, RUN * run.value_stride * sizeof(float));

    for (const Tile *tile = job->tiles + job->trees[tree]; tile < job->tiles + job->trees[tree + 1]; tile++) {
        if (tile->resume == ZERO) memset(state, 0, state_size * sizeof(float));
        if (tile->resume == SAVED) memcpy(state, saved, state_size * sizeof(float));
        for (ptrdiff_t start = tile->start; start < tile->stop; start += RUN) {
            run.count = least(RUN, tile->stop - start);
            EACH(t, run.count) {
                const ptrdiff_t token = start + t;
                const float *ahead = row_of(&job->qkv, least(token + 4, tile->stop - 1));
                prefetch(ahead + query_at, keys), prefetch(ahead + key_at, keys), prefetch(ahead + value_at, values);
                prefetch(row_of(&job->z, token) + head * values, values);
                float *query = run.queries + t * run.key_stride, *key = run.keys + t * run.key_stride;
                convolve(job, token, query_at, keys, query), set_length(query, keys, 1 / sqrtf(keys));
                convolve(job, token, key_at, keys, key), set_length(key, keys, 1);
                convolve(job, token, value_at, values, run.values + t * run.value_stride);
                const float log_decay = job->log_decay[token * job->heads + head];
                run.decay[t] = expf(log_decay < -30 ? -30 : log_decay);  // which keeps clear of subnormal numbers
                run.beta[t] = job->beta[token * job->heads + head];
            }
            for (ptrdiff_t column = 0; column < values; column += PAIR)
                recur(&run, (Pair *)(state + column * keys), keys, column);
            EACH(t, run.count) {
                const ptrdiff_t token = start + t;
                const float *mixed = run.values + t * run.value_stride, *z = row_of(&job->z, token) + head * values;
                const float factor = 1 / sqrtf(sum_of_squares(mixed, values) / values + job->epsilon);
                EACH_VECTOR(c, values) {
                    Floats gate = silu(load(z + c, values - c) * scale_of(&job->z, token));
                    Floats normed = load(mixed + c, LANES) * factor * load(job->norm + c, values - c);
                    store(job->output + (token * job->heads + head) * values + c, normed * gate, values - c);
                }
            }
        }
        if (tile->save) memcpy(saved, state, state_size * sizeof(float));
    }
    free(state);
    return true;
}
