// Offers the operators to ONNX Runtime. It calls them without the GIL, and lends them its own threads.

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "operators.h"

#define EXPORT __attribute__((visibility("default")))

static const Api *api;

// The widest that this CPU has, or the widest up to the one that S1RT_KERNELS names.
static const InstructionSet *instruction_set(void) {
#ifdef __x86_64__
    const char *limit = getenv("S1RT_KERNELS");
    if (limit && !strcmp(limit, "plain")) return &plain;
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
    if (has_avx512 && !(limit && !strcmp(limit, "avx2"))) return &avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2;
#endif
    return &plain;
}

Status *refuse(const char *message) { return api->CreateStatus(INVALID_ARGUMENT, message); }
Status *out_of_memory(void) { return api->CreateStatus(FAILED, "It ran out of memory."); }

Status *make_output(const Call *call, size_t index, size_t rank, const int64_t *size, void *address_of_pointer) {
    Value *value;
    void *data;
    TRY(api->KernelContext_GetOutput(call->context, index, size, rank, &value));
    if (!value) return refuse("It needs all of its outputs.");
    TRY(api->GetTensorMutableData(value, &data));
    memcpy(address_of_pointer, &data, sizeof data);
    return NULL;
}

typedef struct {
    Kernel *kernel;
    const void *job;
    atomic_bool failed;
} Work;

static void run_unit(void *argument, size_t unit) {
    Work *work = argument;
    if (!work->kernel(work->job, unit)) work->failed = true;
}

Status *run_units(const Call *call, Kernel *kernel, const void *job, ptrdiff_t units) {
    Work work = {kernel, job, false};
    if (units) TRY(api->KernelContext_ParallelFor(call->context, run_unit, units, 0, &work));
    return work.failed ? out_of_memory() : NULL;
}

static CustomOp custom_ops[OPERATORS];

static const Operator *operator_of(const CustomOp *op) { return operators + (op - custom_ops); }
static const char *name(const CustomOp *op) { return operator_of(op)->name; }
static const char *provider(const CustomOp *op) { return "CPUExecutionProvider"; }
static Type input_type(const CustomOp *op, size_t index) { return operator_of(op)->inputs[index].type; }
static Type output_type(const CustomOp *op, size_t index) { return operator_of(op)->outputs[index]; }
static size_t output_count(const CustomOp *op) { return output_type(op, 1) ? 2 : 1; }
static int usual(const CustomOp *op, size_t index) { return 0; }  // required, and in ordinary memory

static size_t input_count(const CustomOp *op) {
    size_t count = 0;
    while (input_type(op, count)) count++;
    return count;
}

typedef struct {
    const Operator *operator;
    const InstructionSet *set;
    Attributes attributes;
} Instance;

static Status *create(const CustomOp *op, const Api *given, const Node *node, void **result) {
    Instance *instance = *result = calloc(1, sizeof *instance);
    if (!instance) return out_of_memory();
    instance->operator = operator_of(op), instance->set = instruction_set();
    // An attribute that the node lacks stays zero.
    api->ReleaseStatus(api->KernelInfoGetAttribute_int64(node, "key_heads", &instance->attributes.key_heads));
    api->ReleaseStatus(api->KernelInfoGetAttribute_int64(node, "window", &instance->attributes.window));
    api->ReleaseStatus(api->KernelInfoGetAttribute_float(node, "epsilon", &instance->attributes.epsilon));
    return NULL;
}

static Status *read_input(Context *context, size_t index, size_t rank, Tensor *tensor) {
    Value *value;
    Shape *shape;
    size_t actual;
    TRY(api->KernelContext_GetInput(context, index, &value));
    if (!value) return refuse("It needs all of its inputs.");
    TRY(api->GetTensorMutableData(value, &tensor->data));
    TRY(api->GetTensorTypeAndShape(value, &shape));
    Status *status = api->GetDimensionsCount(shape, &actual);
    if (!status) status = actual == rank ? api->GetDimensions(shape, tensor->size, rank) : refuse("An input has the wrong rank.");
    api->ReleaseTensorTypeAndShapeInfo(shape);
    return status;
}

static Status *compute(void *argument, Context *context) {
    const Instance *instance = argument;
    Call call = {.context = context, .set = instance->set, .attributes = instance->attributes};
    for (size_t index = 0; instance->operator->inputs[index].type; index++)
        TRY(read_input(context, index, instance->operator->inputs[index].rank, call.inputs + index));
    return instance->operator->run(&call);
}

static Status *make_domain(const ApiBase *base, Domain **made) {
    Domain *domain;
    api = base->GetApi(API_VERSION);
    TRY(api->CreateCustomOpDomain("s1rt.cpu", &domain));
    for (CustomOp *op = custom_ops; op < custom_ops + OPERATORS; op++) {
        *op = (CustomOp){
            .version = API_VERSION, .GetName = name, .GetExecutionProviderType = provider,
            .GetInputType = input_type, .GetInputTypeCount = input_count, .GetInputCharacteristic = usual,
            .GetOutputType = output_type, .GetOutputTypeCount = output_count, .GetOutputCharacteristic = usual,
            .GetInputMemoryType = usual, .CreateKernelV2 = create, .KernelComputeV2 = compute, .KernelDestroy = free,
        };
        TRY(api->CustomOpDomain_Add(domain, op));
    }
    *made = domain;
    return NULL;
}

// ONNX Runtime calls this for each session. They all share one domain, which lives as long as the process.
EXPORT Status *RegisterCustomOps(Options *options, const ApiBase *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static Domain *domain;
    pthread_mutex_lock(&lock);
    Status *status = domain ? NULL : make_domain(base, &domain);
    pthread_mutex_unlock(&lock);
    return status ? status : api->AddCustomOpDomain(options, domain);
}

static PyObject *set_name(PyObject *module, PyObject *unused) { return PyUnicode_FromString(instruction_set()->name); }

PyMODINIT_FUNC PyInit_library(void) {
    static PyMethodDef methods[] = {{"instruction_set", set_name, METH_NOARGS, "Name the instruction set in use."}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "library", .m_methods = methods};
    return PyModuleDef_Init(&module);
}
