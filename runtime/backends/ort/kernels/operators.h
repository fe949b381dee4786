// What the operators and their registration know of each other.

#include "jobs.h"
#include "onnx_runtime.h"

enum { MAX_INPUTS = 10, MAX_RANK = 3 };

typedef struct {
    void *data;
    int64_t size[MAX_RANK];
} Tensor;

typedef struct {
    int64_t key_heads, window;
    float epsilon;
} Attributes;

// One run of a node. Its inputs have the types and ranks that the operator declares.
typedef struct {
    Context *context;
    const InstructionSet *set;
    Attributes attributes;
    Tensor inputs[MAX_INPUTS];
} Call;

typedef struct {
    const char *name;
    Status *(*run)(const Call *);
    struct { Type type; size_t rank; } inputs[MAX_INPUTS + 1];
    Type outputs[3];  // both lists end in zero
} Operator;

enum { OPERATORS = 5 };
extern const Operator operators[OPERATORS];

Status *refuse(const char *message);
Status *out_of_memory(void);
Status *make_output(const Call *, size_t index, size_t rank, const int64_t *size, void *address_of_pointer);
Status *run_units(const Call *, Kernel *, const void *job, ptrdiff_t units);

#define TRY(call) do { Status *failure = (call); if (failure) return failure; } while (0)
