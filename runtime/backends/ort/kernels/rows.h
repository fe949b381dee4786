// The kernels that treat each row alone.

#define EACH_ROW(row, job, unit) \
    for (ptrdiff_t row = (unit) * UNIT_ROWS; row < least(((unit) + 1) * UNIT_ROWS, (job)->count); row++)

// Multiplies a block by Sylvester's Hadamard matrix, which leaves it 8 times as long.
INLINE void rotate(Floats block[BLOCK / LANES]) {
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        const Floats signs = choose((lanes() & bit) != 0, splat(-1), splat(1));
        UNROLLED EACH(v, BLOCK / LANES) block[v] = block[v] * signs + exchanged(block[v], bit);
    }
    UNROLLED for (int bit = 1; bit < BLOCK / LANES; bit *= 2) {
        UNROLLED EACH(v, BLOCK / LANES) {
            if (v & bit) continue;
            Floats first = block[v], second = block[v + bit];
            block[v] = first + second, block[v + bit] = first - second;
        }
    }
}

// Smooths and rotates each row, and codes it from 1 to 255, with 128 for zero.
static TARGET bool quantise(const void *argument, ptrdiff_t unit) {
    const Quantise job = *(const Quantise *)argument;
    Floats *rotated = allocate(job.padded);
    if (!rotated) return false;
    EACH_ROW(row, &job, unit) {
        Floats largest = {0}, poison = {0};  // which is NaN after any value that is not finite
        for (ptrdiff_t start = 0; start < job.padded; start += BLOCK) {
            Floats block[BLOCK / LANES];
            UNROLLED EACH(v, BLOCK / LANES) {
                ptrdiff_t c = least(start + v * LANES, job.width), left = job.width - c;
                block[v] = load(job.rows + row * job.width + c, left) * load(job.factors + c, left);
            }
            rotate(block);
            poison += block[0] * 0.0f;
            UNROLLED EACH(v, BLOCK / LANES) {
                largest = larger(largest, (Floats)((Bits)block[v] & 0x7fffffff));
                rotated[start / LANES + v] = block[v];
            }
        }
        UNROLLED for (int bit = 1; bit < LANES; bit *= 2) largest = larger(largest, exchanged(largest, bit));
        // A row of zeros gets any codes, but its scale of zero takes their products back to zero.
        job.scales[row] = largest[0] / (8 * 127) + total(poison);
        Floats inverse = 127.0f / largest;
        EACH_VECTOR(c, job.padded) store_bytes(job.codes + row * job.padded + c, (Bits)(rotated[c / LANES] * inverse + (ROUNDER + 128)));
    }
    free(rotated);
    return true;
}

static TARGET bool swiglu(const void *argument, ptrdiff_t unit) {
    const Swiglu job = *(const Swiglu *)argument;
    const ptrdiff_t width = job.gate.width;
    EACH_ROW(row, &job, unit) {
        const float *gate = row_of(&job.gate, row), *up = row_of(&job.up, row);
        const float gate_scale = scale_of(&job.gate, row), up_scale = scale_of(&job.up, row);
        EACH_VECTOR(c, width) {
            Floats inner = silu(load(gate + c, width - c) * gate_scale) * (load(up + c, width - c) * up_scale);
            store(job.output + row * width + c, inner, width - c);
        }
    }
    return true;
}
