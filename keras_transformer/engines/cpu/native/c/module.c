/* The extension `_kernels`. Only network.py calls it, and that checks every argument first. */
#include <Python.h>
#include <string.h>

#include "batch.h"

static const Kernels *const INSTRUCTION_SETS[] = {
#if defined(__x86_64__)
    &avx512_kernels, &avx2_kernels,
#elif defined(__aarch64__)
    &neon_kernels,
#endif
    &portable_kernels, NULL};

/* A converter from a contiguous array, or None, to its address. The call's arguments keep it alive. */
static int array(PyObject *object, void *address) {
    Py_buffer view = {0};
    if (object != Py_None && PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0) return 0;
    memcpy(address, &view.buf, sizeof view.buf);
    PyBuffer_Release(&view);
    return 1;
}

static int handle(PyObject *capsule, void *batch) {
    return (*(Batch **)batch = PyCapsule_GetPointer(capsule, "batch")) != NULL;
}

static void destroy(PyObject *capsule) { batch_free(PyCapsule_GetPointer(capsule, "batch")); }

static PyThreadState *leave_python(Batch *batch) {
    PyThreadState *state = PyEval_SaveThread();
    team_start(&batch->team, batch->threads);
    return state;
}

/* It gives Python the `result`, which is negative if memory ran out. */
static PyObject *return_to_python(Batch *batch, PyThreadState *state, int result) {
    team_stop(&batch->team);
    PyEval_RestoreThread(state);
    return result < 0 ? PyErr_NoMemory() : PyLong_FromLong(result);
}

static PyObject *start(PyObject *module, PyObject *arguments) {
    const Model *model;
    const char *name;
    const int64_t *lengths;
    int threads, sentences, most_hypotheses;
    if (!PyArg_ParseTuple(arguments, "O&siiO&i", array, &model, &name, &threads, &sentences, array, &lengths,
                          &most_hypotheses))
        return NULL;
    const Kernels *const *kernels = INSTRUCTION_SETS;
    while (*kernels && (strcmp((*kernels)->name, name) || !(*kernels)->is_supported())) kernels++;
    if (!*kernels) return PyErr_Format(PyExc_ValueError, "This processor has no %s.", name);
    Batch *batch = batch_new(model, *kernels, threads, sentences, lengths, most_hypotheses);
    if (!batch) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(batch, "batch", destroy);
    if (!capsule) batch_free(batch);
    return capsule;
}

static PyObject *encode(PyObject *module, PyObject *arguments) {
    Batch *batch;
    const int64_t *ids;
    int first, end;
    if (!PyArg_ParseTuple(arguments, "O&iiO&", handle, &batch, &first, &end, array, &ids)) return NULL;
    PyThreadState *state = leave_python(batch);
    return return_to_python(batch, state, batch_encode(batch, first, end, ids) ? 0 : -1);
}

static PyObject *read_targets(PyObject *module, PyObject *arguments) {
    Batch *batch;
    const int64_t *lengths, *ids, *wanted;
    float *log_probs, *states, *weights;
    int weights_stride;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&O&i", handle, &batch, array, &lengths, array, &ids, array,
                          &wanted, array, &log_probs, array, &states, array, &weights, &weights_stride))
        return NULL;
    PyThreadState *state = leave_python(batch);
    batch->weights = weights;
    batch->weights_stride = weights_stride;
    const bool done = batch_read(batch, lengths, ids, wanted, log_probs, states);
    batch->weights = NULL;
    return return_to_python(batch, state, done ? 0 : -1);
}

static PyObject *step(PyObject *module, PyObject *arguments) {
    Batch *batch;
    const int64_t *ids;
    float *log_probs, *states;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&", handle, &batch, array, &ids, array, &log_probs, array,
                          &states))
        return NULL;
    PyThreadState *state = leave_python(batch);
    return return_to_python(batch, state, batch_step(batch, ids, log_probs, states) ? 0 : -1);
}

static PyObject *advance(PyObject *module, PyObject *arguments) {
    Batch *batch;
    const int64_t *ids;
    Choice choice;
    int most_unseen;
    if (!PyArg_ParseTuple(arguments, "O&O&iiiiO&O&O&O&O&O&", handle, &batch, array, &ids, &most_unseen,
                          &choice.width, &choice.beam_size, &choice.end_id, array, &choice.forbidden, array,
                          &choice.so_far, array, &choice.endings, array, &choice.best, array, &choice.parents,
                          array, &choice.ids))
        return NULL;
    PyThreadState *state = leave_python(batch);
    return return_to_python(batch, state, batch_advance(batch, ids, &choice, most_unseen));
}

static PyObject *reorder(PyObject *module, PyObject *arguments) {
    Batch *batch;
    const int64_t *parents;
    int count;
    if (!PyArg_ParseTuple(arguments, "O&O&i", handle, &batch, array, &parents, &count)) return NULL;
    batch_reorder(batch, parents, count);
    Py_RETURN_NONE;
}

static PyObject *history(PyObject *module, PyObject *arguments) {
    Batch *batch;
    int64_t *ids;
    int length;
    if (!PyArg_ParseTuple(arguments, "O&O&i", handle, &batch, array, &ids, &length)) return NULL;
    batch_history(batch, ids, length);
    Py_RETURN_NONE;
}

static PyMethodDef FUNCTIONS[] = {
    {"start", start, METH_VARARGS, NULL},       {"encode", encode, METH_VARARGS, NULL},
    {"read", read_targets, METH_VARARGS, NULL}, {"step", step, METH_VARARGS, NULL},
    {"advance", advance, METH_VARARGS, NULL},   {"reorder", reorder, METH_VARARGS, NULL},
    {"history", history, METH_VARARGS, NULL},   {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = FUNCTIONS};

#define AS_WORD(name) #name " "

/* Python learns the constants from here, so that it need not repeat their values. */
PyMODINIT_FUNC PyInit__kernels(void) {
    char supported[64] = "";
    for (const Kernels *const *kernels = INSTRUCTION_SETS; *kernels; kernels++)
        if ((*kernels)->is_supported()) strcat(strcat(supported, (*kernels)->name), " ");
    PyObject *module = PyModule_Create(&MODULE);
    if (module && (PyModule_AddStringConstant(module, "INSTRUCTION_SETS", supported) ||
                   PyModule_AddStringConstant(module, "OPERATIONS", OPERATIONS(AS_WORD)) ||
                   PyModule_AddStringConstant(module, "ACTIVATIONS", ACTIVATIONS(AS_WORD)) ||
                   PyModule_AddIntMacro(module, MAX_POSITIONS) || PyModule_AddIntMacro(module, SOURCES_CRC)))
        Py_CLEAR(module);
    return module;
}
