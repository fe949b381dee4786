// Attention for a group of queries, over a few keys at a time, with a running softmax.
//
// Each query has a lane. So keys and values are read where they lie, and the softmax never crosses lanes.

enum { KEYS = 64 };

// sums[row] = sums[row] * kept + the sum over i of matrix[row * row_stride + i * stride] * pairs[i]
INLINE void multiply_rows(
    int rows, Pair *sums, const Floats *kept, const float *matrix, ptrdiff_t row_stride, ptrdiff_t stride,
    const Pair *pairs, ptrdiff_t count
) {
    Pair held[ROWS];
    UNROLLED EACH(row, rows) EACH(half, 2) held[row][half] = kept ? sums[row][half] * kept[half] : splat(0);
    EACH(i, count) {
        UNROLLED EACH(row, rows) {
            EACH(half, 2) held[row][half] += matrix[row * row_stride + i * stride] * pairs[i][half];
        }
    }
    UNROLLED EACH(row, rows) EACH(half, 2) sums[row][half] = held[row][half];
}

// The same for any number of rows. ROWS of them fit the registers.
INLINE void multiply(
    ptrdiff_t rows, Pair *sums, const Floats *kept, const float *matrix, ptrdiff_t row_stride, ptrdiff_t stride,
    const Pair *pairs, ptrdiff_t count
) {
    ptrdiff_t row = 0;
    for (; row + ROWS <= rows; row += ROWS)
        multiply_rows(ROWS, sums + row, kept, matrix + row * row_stride, row_stride, stride, pairs, count);
    for (; row < rows; row++)
        multiply_rows(1, sums + row, kept, matrix + row * row_stride, row_stride, stride, pairs, count);
}

// Hides the keys, from `start`, that are too far from a query.
INLINE void hide_far_keys(const Attention *job, Range queries, Pair *scores, ptrdiff_t start, ptrdiff_t count) {
    if (start + count - 1 - queries.start <= job->after && queries.stop - 1 - start <= job->before) return;
    EACH(j, count) EACH(half, 2) {
        Mask ahead = (int32_t)(start + j - queries.start - half * LANES) - lanes();
        Mask far = (ahead > (int32_t)job->after) | (-ahead > (int32_t)job->before);
        scores[j][half] = choose(far, splat(-INFINITY), scores[j][half]);
    }
}

static TARGET bool attention(const void *argument, ptrdiff_t unit) {
    const Attention own = *(const Attention *)argument, *job = &own;
    const ptrdiff_t size = job->size, head = unit / job->group_count;
    const Queries group = job->groups[unit % job->group_count];
    const ptrdiff_t used = group.queries.stop - group.queries.start;
    const ptrdiff_t query_stride = job->heads * size, query_at = group.queries.start * query_stride + head * size;
    const ptrdiff_t key_stride = job->key_heads * size, key_at = head / (job->heads / job->key_heads) * size;

    Pair *queries = allocate((2 * size + KEYS) * PAIR);
    if (!queries) return false;
    Pair *outputs = queries + size, *scores = outputs + size;
    memset(queries, 0, 2 * size * sizeof(Pair));
    const float scale = 1 / sqrtf(size);
    EACH(lane, used) EACH(c, size) ((float *)queries)[c * PAIR + lane] = job->query[query_at + lane * query_stride + c] * scale;

    Pair largest = {splat(-1e30f), splat(-1e30f)}, weight = {0};
    EACH(part, 2) {
        const Range keys = part ? group.own : group.past;
        for (ptrdiff_t start = keys.start; start < keys.stop; start += KEYS) {
            const ptrdiff_t count = least(KEYS, keys.stop - start), at = start * key_stride + key_at;
            multiply(count, scores, NULL, job->key + at, key_stride, 1, queries, size);
            if (part) hide_far_keys(job, group.queries, scores, start, count);
            Pair kept;
            EACH(half, 2) {
                Floats top = largest[half], sum = {0};
                EACH(j, count) top = larger(top, scores[j][half]);
                EACH(j, count) sum += scores[j][half] = exponential(scores[j][half] - top);
                kept[half] = exponential(largest[half] - top);
                largest[half] = top, weight[half] = weight[half] * kept[half] + sum;
            }
            multiply(size, outputs, kept, job->value + at, 1, key_stride, scores, count);
        }
    }
    EACH(half, 2) EACH(c, size) outputs[c][half] /= weight[half];
    EACH(lane, used) EACH(c, size) job->output[query_at + lane * query_stride + c] = ((float *)outputs)[c * PAIR + lane];
    free(queries);
    return true;
}
