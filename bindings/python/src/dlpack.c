// DLPack capsules. Their destructors run on any thread, in the middle of an exception and while the
// interpreter exits, where a ctypes callback cannot.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Of Python's stable ABI.
int Py_IsInitialized(void), PyGILState_Ensure(void), PyCapsule_IsValid(void *, const char *);
void PyGILState_Release(int), Py_IncRef(void *), Py_DecRef(void *);
void *PyCapsule_New(void *, const char *, void (*)(void *));
void *PyCapsule_GetPointer(void *, const char *), *PyErr_NoMemory(void);

// A DLManagedTensor. _dlpack.py describes the fields of its DLTensor.
typedef struct Managed {
    uint64_t tensor[6];
    void *owner;
    void (*deleter)(struct Managed *);
} Managed;

static void delete_tensor(Managed *managed) {
    if (Py_IsInitialized()) {
        const int state = PyGILState_Ensure();
        Py_DecRef(managed->owner);
        PyGILState_Release(state);
    }
    free(managed);
}

// A consumer renames the capsule, and calls the deleter itself.
static void delete_capsule(void *capsule) {
    if (!PyCapsule_IsValid(capsule, "dltensor")) return;
    delete_tensor(PyCapsule_GetPointer(capsule, "dltensor"));
}

// A capsule with a copy of `tensor`. It keeps `owner` alive, which has its memory and its shape.
void *make_capsule(const void *tensor, void *owner) {
    Managed *managed = malloc(sizeof *managed);
    if (!managed) return PyErr_NoMemory();
    *managed = (Managed){.owner = owner, .deleter = delete_tensor};
    memcpy(managed->tensor, tensor, sizeof managed->tensor);
    Py_IncRef(owner);
    void *capsule = PyCapsule_New(managed, "dltensor", delete_capsule);
    if (!capsule) delete_tensor(managed);
    return capsule;
}
