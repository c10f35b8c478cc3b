// Methods that Ctrl-C cannot leave half done. `finishing` in _interpreter.py is the other side.
//
// Python runs a signal's handler as a function of its own begins, before that can enter a `try`.
// It runs none as a function in C begins.
#include <stddef.h>

// Of Python's stable ABI, but for PyInstanceMethod_New.
void *PyTuple_GetItem(void *, ptrdiff_t), *PyInstanceMethod_New(void *);
void *PyObject_Call(void *, void *, void *), *PyCFunction_NewEx(void *, void *, void *);
void *Py_BuildValue(const char *, ...);
void PyErr_Fetch(void **, void **, void **), PyErr_Restore(void *, void *, void *), Py_DecRef(void *);

// A PyMethodDef.
typedef struct {
    const char *name;
    void *(*call)(void *closure, void *arguments);
    int flags;
    const char *doc;
} Method;

enum { METH_VARARGS = 1 };

static void *call(void *functions, void *arguments) {
    void *keywords = Py_BuildValue("{s[]}", "progress");
    if (!keywords) return NULL;
    void *result = PyObject_Call(PyTuple_GetItem(functions, 0), arguments, keywords);
    if (!result) {
        void *kind, *error, *traceback;
        PyErr_Fetch(&kind, &error, &traceback);
        Py_DecRef(PyObject_Call(PyTuple_GetItem(functions, 1), arguments, keywords));
        PyErr_Restore(kind, error, traceback);
    }
    Py_DecRef(keywords);
    return result;
}

// `functions` is a pair: the work, and what finishes it after an exception.
void *make_finishing_method(void *functions) {
    static Method method = {"finishing", call, METH_VARARGS, NULL};
    void *function = PyCFunction_NewEx(&method, functions, NULL);
    if (!function) return NULL;
    void *bindable = PyInstanceMethod_New(function);
    Py_DecRef(function);
    return bindable;
}
