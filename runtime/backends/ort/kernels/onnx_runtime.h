// The part of ONNX Runtime's C interface that the operators use. Its wheel has no headers.
//
// The interface is a table of functions that only ever grows at its end, so each keeps its place.

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17 };
enum { FAILED = 1, INVALID_ARGUMENT = 2 };
typedef enum { FLOAT = 1, UINT8 = 2, INT32 = 6 } Type;

typedef struct Status Status;    // NULL means success
typedef struct Context Context;  // one run of one node
typedef struct Node Node;
typedef struct Value Value;
typedef struct Shape Shape;
typedef struct Domain Domain;
typedef struct Options Options;
typedef struct CustomOp CustomOp;

#define AT(place, result, name, ...) \
    struct { void *before_##name[place]; result (*name)(__VA_ARGS__); }

typedef union {
    Status *(*CreateStatus)(int code, const char *message);
    AT(26, Status *, CreateCustomOpDomain, const char *name, Domain **);
    AT(27, Status *, CustomOpDomain_Add, Domain *, const CustomOp *);
    AT(28, Status *, AddCustomOpDomain, Options *, Domain *);
    AT(51, Status *, GetTensorMutableData, Value *, void **);
    AT(61, Status *, GetDimensionsCount, const Shape *, size_t *);
    AT(62, Status *, GetDimensions, const Shape *, int64_t *, size_t);
    AT(65, Status *, GetTensorTypeAndShape, const Value *, Shape **);
    AT(85, Status *, KernelInfoGetAttribute_float, const Node *, const char *name, float *);
    AT(86, Status *, KernelInfoGetAttribute_int64, const Node *, const char *name, int64_t *);
    AT(90, Status *, KernelContext_GetInput, const Context *, size_t index, Value **);
    AT(91, Status *, KernelContext_GetOutput, Context *, size_t index, const int64_t *sizes, size_t rank, Value **);
    AT(93, void, ReleaseStatus, Status *);
    AT(99, void, ReleaseTensorTypeAndShapeInfo, Shape *);
    AT(274, Status *, KernelContext_ParallelFor, const Context *, void (*)(void *, size_t), size_t units, size_t batches, void *);
} Api;

typedef struct {
    const Api *(*GetApi)(uint32_t version);
} ApiBase;

struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    Type (*GetInputType)(const CustomOp *, size_t index);
    size_t (*GetInputTypeCount)(const CustomOp *);
    Type (*GetOutputType)(const CustomOp *, size_t index);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const CustomOp *, size_t index);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t index);
    int (*GetInputMemoryType)(const CustomOp *, size_t index);
    void *variadic[4];
    Status *(*CreateKernelV2)(const CustomOp *, const Api *, const Node *, void **kernel);
    Status *(*KernelComputeV2)(void *kernel, Context *);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
};
