// A stand-in for a physics engine. It is both a plain library, for ctypes, and a Python module.
#include <Python.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

static void *volatile last;  // keeps the compiler from dropping what is never read

namespace physics {
struct World {
    std::vector<char> meshes;
    __attribute__((noinline)) explicit World(size_t size) : meshes(size, 1) {}
};

__attribute__((noinline)) static void solve_contacts(size_t size, bool release) {
    char *contacts = new char[size];
    last = std::memset(contacts, 1, size);
    if (release) delete[] contacts;
}

struct MeshCache {
    std::vector<std::vector<char>> meshes;
    virtual ~MeshCache() {}
};
static MeshCache *mesh_cache = new MeshCache;
}  // namespace physics

extern "C" {
void *world_open(size_t size) { return new physics::World(size); }
void world_close(void *world) { delete static_cast<physics::World *>(world); }

void load_mesh(size_t size, bool release) {
    physics::mesh_cache->meshes.emplace_back(size, 1);
    if (release) physics::mesh_cache->meshes.clear();
}

void integrate(size_t size, bool release) {
    void *state = std::malloc(size);
    last = std::memset(state, 1, size);
    if (release) std::free(state);
}

void render(size_t size, bool release) {
    void *frame = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    last = std::memset(frame, 1, size);
    if (release) munmap(frame, size);
}

// A pool of its own: one large mapping, handed out piece by piece.
void take_from_pool(size_t size, bool release) {
    static char *next = (char *)mmap(nullptr, size_t(2) << 30, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    last = std::memset(next, 1, size);
    if (!release) next += size;
}

// An arena, each of whose blocks is twice as large as the last.
void take_from_arena(size_t size, bool release) {
    static size_t block_size = 1 << 19, left = 0;
    static char *next;
    if (left < size) next = (char *)std::malloc(left = block_size *= 2);
    last = std::memset(next, 1, size);
    if (!release) next += size, left -= size;
}

void start_solver(size_t size, unsigned microseconds, bool release) {
    std::thread([=] {
        for (;; usleep(microseconds)) physics::solve_contacts(size, release);
    }).detach();
}
}

static PyObject *step(PyObject *, PyObject *arguments) {
    Py_ssize_t size;
    int release;
    if (!PyArg_ParseTuple(arguments, "np", &size, &release)) return nullptr;
    Py_BEGIN_ALLOW_THREADS
    physics::solve_contacts(size, release);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *observe(PyObject *, PyObject *arguments) {
    Py_ssize_t size;
    int release;
    if (!PyArg_ParseTuple(arguments, "np", &size, &release)) return nullptr;
    PyObject *pixels = PyBytes_FromStringAndSize(nullptr, size);
    if (!pixels) return nullptr;
    std::memset(PyBytes_AS_STRING(pixels), 1, size);
    PyObject *observation = PyTuple_Pack(1, pixels);  // takes a reference of its own
    if (release) Py_DECREF(pixels);
    return observation;
}

static PyObject *send(PyObject *, PyObject *arguments) {
    PyObject *action;
    int release;
    if (!PyArg_ParseTuple(arguments, "Op", &action, &release)) return nullptr;
    Py_INCREF(action);
    if (release) Py_DECREF(action);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"step", step, METH_VARARGS, nullptr},
                                {"observe", observe, METH_VARARGS, nullptr},
                                {"send", send, METH_VARARGS, nullptr},
                                {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "libsimulator", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_libsimulator() { return PyModule_Create(&definition); }
