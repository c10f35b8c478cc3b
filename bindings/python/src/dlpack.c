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

// A DLManagedTensorVersioned, of version 1.0.
typedef struct Versioned {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct Versioned *);
    uint64_t flags, tensor[6];
} Versioned;

static void release(void *owner, void *managed) {
    if (Py_IsInitialized()) {
        const int state = PyGILState_Ensure();
        Py_DecRef(owner);
        PyGILState_Release(state);
    }
    free(managed);
}

static void delete_managed(Managed *it) { release(it->owner, it); }
static void delete_versioned(Versioned *it) { release(it->owner, it); }

static const char *const NAMES[] = {"dltensor", "dltensor_versioned"};

// A consumer renames the capsule, and calls the deleter itself.
static void delete_capsule(void *capsule) {
    if (PyCapsule_IsValid(capsule, NAMES[0])) {
        delete_managed(PyCapsule_GetPointer(capsule, NAMES[0]));
    } else if (PyCapsule_IsValid(capsule, NAMES[1])) {
        delete_versioned(PyCapsule_GetPointer(capsule, NAMES[1]));
    }
}

// A capsule with a copy of `tensor`. It keeps `owner` alive, which has its memory and its shape.
void *make_capsule(const void *tensor, void *owner, int is_versioned) {
    union {
        Managed plain;
        Versioned versioned;
    } *it = malloc(sizeof *it);
    if (!it) return PyErr_NoMemory();
    if (is_versioned) {
        it->versioned = (Versioned){.major = 1, .owner = owner, .deleter = delete_versioned};
    } else {
        it->plain = (Managed){.owner = owner, .deleter = delete_managed};
    }
    memcpy(is_versioned ? it->versioned.tensor : it->plain.tensor, tensor, sizeof it->plain.tensor);
    Py_IncRef(owner);
    void *capsule = PyCapsule_New(it, NAMES[is_versioned], delete_capsule);
    if (!capsule) release(owner, it);
    return capsule;
}
