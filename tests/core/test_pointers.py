"""Lost, or kept? The scan for pointers, on real blocks in real processes."""

import json
import platform
import subprocess
import textwrap

import pytest

from tests.programs import run

# No sampler runs, so each block is asked about. The library lists their addresses inverted.
STORE = """
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { COUNT = 200, SIZE = 1000 };
static uintptr_t made[COUNT];
static size_t made_count, next_slot;
void *slots[COUNT], *head;
static volatile size_t rounds;

/* Stale pointers of the interpreter's lead into the memory that it has freed, so that is used up first. */
static void use_up_holes(void) {
    for (size_t left = mallinfo().fordblks / SIZE + 4000; left; left--) calloc(1, SIZE);
}
void *make(void) {
    if (!made_count) use_up_holes();
    void *block = calloc(1, SIZE);
    made[made_count++] = ~(uintptr_t)block;
    return block;
}
uintptr_t inverted(size_t at) { return made[at]; }
void lose(void) { make(); }
void keep_at(size_t offset) { slots[next_slot++] = (char *)make() + offset; }
void keep_large(size_t at) { slots[at] = calloc(1, 64 << 10); }
void keep_in(void **place) { *place = make(); }
void release(size_t at) { free((void *)~made[at]); }

void *open_model(void) {
    void **model = calloc(1, sizeof *model);
    *model = calloc(1, 64 << 10);
    return model;
}

static void push(void **link) { *link = head, head = link; }
void add_link(void) { push(make()); }
void drop_head(void) { head = NULL; }

/* Its pointers are in none of the places where a large block is first looked at. */
void keep_in_large_block(void) {
    if (!head) head = calloc(1, 32 << 20);
    ((void **)head)[(1 << 20) + next_slot++] = make();
}

/* Its links are made in a hole, which is one free chunk when a scan first walks the heap. */
static void *push_links(void *unused) {
    void *hole[256];
    for (int at = 0; at < 256; at++) hole[at] = malloc(100000);
    for (int at = 0; at < 255; at++) free(hole[at]), hole[at] = NULL;
    for (;; rounds++, usleep(200)) push(calloc(1, SIZE));
}
static void *churn(void *unused) {
    void *blocks[64] = {0};
    for (unsigned seed = 1;; rounds++) {
        size_t at = rand_r(&seed) % 64, size = 16 << rand_r(&seed) % 16;
        free(blocks[at]);
        blocks[at] = memset(malloc(size), 2, size);
        char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(memset(pages, 2, size), 4096, PROT_NONE);
        munmap(pages, size);
        if (rounds % 64 == 0) malloc_trim(0);
    }
}
static void start(void *(*work)(void *)) {
    pthread_create(&(pthread_t){0}, NULL, work, NULL);
    while (!rounds) usleep(100);
}
void start_pushing(void) { start(push_links); }
void start_churning(void) { start(churn); }
"""

PRELUDE = """
import collections, ctypes, itertools, json, mmap, os, sys, threading, warnings
from dataclasses import replace
from leakwatch.probes import pointers, symbols
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.probes.sampler import Sampler

def list_libraries():
    sampler = Sampler()
    sampler.arm(), sampler.disarm()

def load():
    store = ctypes.CDLL(sys.argv[1])
    store.make.restype, store.inverted.restype = ctypes.c_void_p, ctypes.c_size_t
    return store

def scan(copy=None, most_bytes=sys.maxsize, sizes=None):
    copy = copy or copy_heap()[0]
    sizes = sizes or {store.inverted(at) ^ (2**64 - 1): 1000 for at in range(COUNT)}
    handles = zip(copy.handles[::2], copy.handles[1::2])
    return copy, pointers.find_keepers(copy, most_bytes, sizes, handles)

def tell(*arguments, **more):
    copy, keepers = scan(*arguments, **more)
    def name(keeper):
        if keeper.kind.name == "PYTHON_OBJECT":
            return copy.object_types[copy.types[keeper.node]].name
        return symbols.variable_at(keeper.variable) if keeper.variable else keeper.kind.name
    print(json.dumps(collections.Counter(map(name, keepers.values()))), flush=True)

def times(make):
    return [make() for _ in range(COUNT)]

COUNT = 200
"""
COUNT = 200
LOST, UNKNOWN = "NOTHING", "OTHER_MEMORY"
# A stale pointer, on a stack or in a block that was never cleared, makes a few lost blocks look kept.
NEARLY_ALL = 0.9 * COUNT


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("store") / "libstore.so"
    command = ["cc", "-shared", "-fPIC", "-pthread", "-w", "-xc", "-", "-o", built]
    subprocess.run(command, input=STORE, text=True, check=True)
    return built


@pytest.fixture
def told(library):
    """Runs a program, and gives what it prints: mostly, how many blocks each keeper has."""

    def told(source, setup="store = load(); list_libraries()"):
        program = run(f"{PRELUDE}\n{setup}\n{textwrap.dedent(source)}", library)
        return [json.loads(line) for line in program.output.splitlines()]

    return told


def is_kept_by(keepers, name):
    return LOST not in keepers and keepers.get(name, 0) >= NEARLY_ALL


def is_lost(keepers):
    return keepers.get(LOST, 0) >= NEARLY_ALL


def test_blocks_that_nothing_points_to_are_lost(told):
    (keepers,) = told("times(store.lose); tell()")
    assert is_lost(keepers), keepers


def test_blocks_that_have_been_freed_are_not_lost(told):
    (keepers,) = told(
        """
        times(store.lose)
        copy = copy_heap()[0]
        for at in range(COUNT):
            store.release(at)
        tell(copy)
        """
    )
    assert keepers.get(LOST, 0) < COUNT - NEARLY_ALL  # those in malloc's cache look as if in use


@pytest.mark.parametrize("offset", [0, 500, 992], ids=["start", "middle", "last word"])
def test_a_librarys_variable_keeps_a_block_wherever_it_points_into_it(told, offset):
    (keepers,) = told(f"times(lambda: store.keep_at({offset})); tell()")
    # The last block's last word is where malloc's own pointer to the free chunk after it leads.
    assert keepers.get("libstore.so: slots", 0) >= NEARLY_ALL, keepers


def test_a_library_that_is_not_listed_yet_keeps_its_blocks(told):
    source = """
        store.keep_in.argtypes = [ctypes.c_void_p]
        places = (ctypes.c_void_p * COUNT).in_dll(store, "slots")
        for at in range(COUNT):
            store.keep_in(ctypes.addressof(places) + 8 * at)
        tell()
    """
    (keepers,) = told(source, setup="list_libraries(); store = load()")
    assert is_kept_by(keepers, UNKNOWN), keepers


def test_the_path_from_a_variable_has_its_cpp_classes(told):
    source = """
        from simulator import library
        from leakwatch.process.inspector import inspect
        sampler = Sampler()
        sampler.arm()
        for _ in range(400): library.load_mesh(32768, False)
        for _ in range(400): library.integrate(32768, False)
        sizes = sampler.by_source(sampler.capture())
        lines = sorted({it.line for it in sizes if sizes[it] > 2**22})
        found = inspect(sampler, lines).look(conclusive=True)
        for line in lines:
            blocks, holder = found.blocks[line], found.native_holders.get(line)
            print(json.dumps([blocks.is_lost, blocks.is_kept_by_a_variable, holder and holder[:2]]))
    """
    cached, leaked = told(source)
    assert cached == [False, True, [["physics::MeshCache"], "libsimulator.so: physics::mesh_cache"]]
    assert leaked[:2] == [True, False]


@pytest.mark.parametrize(
    ("kept", "keeper"),
    [
        ("times(lambda: ctypes.c_void_p(store.make()))", "c_void_p"),
        ("times(store.make)", "list"),
        ("set(times(store.make))", "set"),
        ("dict.fromkeys(times(store.make))", "dict"),
    ],
)
def test_a_python_object_keeps_blocks_until_it_is_dropped(told, kept, keeper):
    before, after = told(f"kept = {kept}\ntell()\ndel kept\ntell()")
    assert is_kept_by(before, keeper), before
    assert keeper not in after or after[keeper] < COUNT - NEARLY_ALL, after


def test_a_chain_is_kept_by_what_has_its_head_and_lost_without_that(told):
    """A stale pointer to one link keeps all that follow it. So the head may not be the nearest keeper
    of every link, and each lost chain is short."""
    (kept,) = told("times(store.add_link); tell()")
    assert "libstore.so: head" in kept and LOST not in kept, kept
    (lost,) = told(
        """
        for _ in range(COUNT // 2):
            store.add_link(), store.add_link(), store.drop_head()
        tell()
        """
    )
    assert is_lost(lost), lost


def test_a_chain_that_gains_a_new_head_during_the_scan_is_not_lost(told):
    (keepers,) = told("times(store.add_link); store.start_pushing(); tell()")
    assert LOST not in keepers, keepers


def test_a_few_pointers_in_a_large_block_keep_their_blocks(told):
    (keepers,) = told("times(store.keep_in_large_block); tell()")
    assert is_kept_by(keepers, "libstore.so: head"), keepers


@pytest.mark.parametrize("build", ["set", "dict.fromkeys"])
def test_the_hash_of_an_int_is_no_pointer(told, build):
    """Our own tables have each sample's address as a key. This one is newer than the copy, so it has no handles."""
    source = f"""
        times(store.lose)
        copy = copy_heap()[0]
        table = {build}(store.inverted(at) ^ (2**64 - 1) for at in range(COUNT))
        tell(copy)
    """
    (keepers,) = told(source)
    assert is_lost(keepers), keepers


def test_a_thread_may_map_unmap_allocate_and_free_meanwhile(told):
    source = """
        for _ in range(COUNT // 2):
            store.lose(), store.keep_at(0)
        copy = copy_heap()[0]
        store.start_churning()
        for _ in range(4):
            tell(copy)
    """
    for keepers in told(source):
        assert 0 < keepers[LOST] <= COUNT / 2, keepers
        assert keepers["libstore.so: slots"] >= NEARLY_ALL / 2, keepers


def test_a_forked_child_gains_no_pages_from_a_scan(told):
    source = """
        def kib(name):
            return sum(int(it.split()[1]) for it in open("/proc/self/smaps_rollup") if it.startswith(name))
        inherited = [bytearray(b"x") * 4000 for _ in range(16_000)]
        untouched, shared = mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE), mmap.mmap(-1, 2**26)
        shared.write(bytes(2**26))
        times(store.lose)
        copy = copy_heap()[0]
        if not os.fork():
            before = kib("Private_Dirty"), kib("Rss")
            tell(copy)
            print(json.dumps([kib("Private_Dirty") - before[0], kib("Rss") - before[1]]), flush=True)
            os._exit(0)
        os.wait()
    """
    keepers, gained_kib = told(source)
    assert is_lost(keepers), keepers
    assert max(gained_kib) < 16 * 1024  # each of the three has 64 MiB


def test_a_mapped_file_is_not_read_even_if_a_word_beside_a_pointer_leads_into_it(told):
    source = """
        def resident_kib():
            return int(open("/proc/self/smaps").read().partition("/data.bin")[2].split("Rss:")[1].split()[0])
        with open("data.bin", "w+b") as file:
            file.write(bytes(2**20)), file.flush()
            data = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(data))
        pairs = times(lambda: (ctypes.c_void_p * 2)(store.make(), start))
        tell()
        scan(sizes={start: 4096})
        print(resident_kib())
    """
    keepers, resident_kib = told(source)
    assert is_kept_by(keepers, "c_void_p_Array_2"), keepers
    assert resident_kib == 0


@pytest.mark.parametrize(
    "scan",
    [
        "pointers.SCAN_SECONDS = 0; tell()",
        "tell(most_bytes=1000)",
        "tell(replace(copy_heap()[0], is_whole=False))",
        "many = [2**40 + 16 * at for at in range(pointers.MOST_HANDLES)]; tell()",
        "pointers.read_bytes = lambda _: b'\\nVmSwap:\\t       4 kB'; tell()",
    ],
    ids=["no time", "no memory", "a part of the heap", "too many handles", "swapped pages"],
)
def test_a_scan_that_has_not_seen_everything_calls_nothing_lost(told, scan):
    whole, partial = told(f"times(store.lose); tell(); {scan}")
    assert is_lost(whole), whole
    assert LOST not in partial, partial


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the calls' numbers are x86-64's")
@pytest.mark.parametrize("call", [311, 27], ids=["process_vm_writev", "mincore"])
def test_a_sandbox_that_refuses_a_call_has_nothing_called_lost(told, call):
    source = f"""
        import errno, struct
        times(store.lose)
        tell()
        # Load the call's number. If it is this one, fail with EPERM, and otherwise allow it.
        steps = (0x20, 0, 0, 0), (0x15, 0, 1, {call}), (6, 0, 0, 0x50000 + errno.EPERM), (6, 0, 0, 0x7FFF0000)
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
        prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
        assert not prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        assert not prctl(set_seccomp, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code)))
        tell()
    """
    allowed, refused = told(source)
    assert is_lost(allowed), allowed
    assert refused == {UNKNOWN: COUNT}


def test_the_program_may_run_fork_and_exit_during_a_scan(told):
    source = """
        times(store.lose)
        blocks = [bytearray(600) for _ in range(100_000)]
        copy, scan_pointers, is_scanning = copy_heap()[0], pointers.native.scan_pointers, threading.Event()
        def scan_for_ever(*arguments):
            is_scanning.set()
            collections.deque(map(scan_pointers, *map(itertools.repeat, arguments)), 0)
        # That loop runs no bytecode, so only the scan itself can let the main thread go on.
        pointers.native.scan_pointers = scan_for_ever
        threading.Thread(target=scan, args=[copy], daemon=True).start()
        is_scanning.wait()
        warnings.simplefilter("ignore")  # of a fork beside a thread
        if not os.fork():
            pointers.native.scan_pointers = scan_pointers
            tell(copy)
            os._exit(0)
        print(os.wait()[1])
    """
    in_child, status = told(source)
    assert is_lost(in_child), in_child
    assert status == 0


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_pointer_in_garbage_has_its_block_only_if_it_is_an_objects_handle(told, is_dropped):
    """Each model's handle leads to its data. A cast leaves a pointer straight to that, in a cycle."""
    source = f"""
        import gc
        from leakwatch.process.inspector import inspect
        store.open_model.restype = ctypes.c_void_p
        class Model:
            def __init__(self):
                self.itself, self.handle = self, ctypes.c_void_p(store.open_model())
                data = ctypes.c_void_p(ctypes.c_void_p.from_address(self.handle.value).value)
                ctypes.cast(data, ctypes.POINTER(ctypes.c_float))
        gc.disable()
        sampler = Sampler()
        sampler.arm()
        models = times(Model)
        if {is_dropped}:
            models.clear()
        sizes = sampler.by_source(sampler.capture())
        line = max(sizes, key=sizes.get).line
        found = inspect(sampler, [line]).look(conclusive=True)
        held = sum(it.shares.get(line, 0) for it in found.holders if it.name == "models[*]")
        print([it / found.blocks[line].bytes for it in (held, found.blocks[line].garbage_bytes)])
    """
    (held_and_garbage,) = told(source)
    assert held_and_garbage == pytest.approx([0, 1] if is_dropped else [1, 0], abs=0.1)


@pytest.mark.parametrize(("spoiled", "scans", "kept"), [(0, 1, True), (1, 2, True), (9, 2, False)])
def test_a_scan_that_cannot_tell_is_repeated_once(told, spoiled, scans, kept):
    """A spoiled scan answers as one does under which a vector has moved its entries."""
    source = f"""
        from leakwatch.model.readings import Keeper, KeeperKind
        from leakwatch.process.inspector import inspect
        real_scan, scans = pointers.find_keepers, []
        def scan(*arguments):
            scans.append(real_scan(*arguments))
            unknown = dict.fromkeys(scans[-1], Keeper(KeeperKind.OTHER_MEMORY))
            return unknown if len(scans) <= {spoiled} else scans[-1]
        pointers.find_keepers = scan
        sampler = Sampler()
        sampler.arm()
        for at in range(COUNT):
            store.keep_large(at)
        sizes = sampler.by_source(sampler.capture())
        line = max(sizes, key=sizes.get).line
        found = inspect(sampler, [line]).look(conclusive=True)
        print(json.dumps([len(scans), found.blocks[line].is_kept_by_a_variable]))
    """
    assert told(source) == [[scans, kept]]


@pytest.mark.parametrize("is_kept", [False, True])
def test_lost_objects_that_refer_to_each_other_are_lost(is_kept):
    """Each has a reference too many. In the twin, native memory points to the outer one."""
    program = run(f"""
        import ctypes, os
        from leakwatch.probes.sampler import Sampler
        from leakwatch.process.inspector import inspect
        slots = (ctypes.c_void_p * 3000)()
        def leak(at):
            inner = [os.urandom(200) for _ in range(20)]
            for each in (inner, outer := [inner]):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
            slots[at] = id(outer) * {is_kept}
        sampler = Sampler()
        sampler.arm()
        for at in range(len(slots)):
            leak(at)
        lines = {{source.line for source in sampler.by_source(sampler.capture())}}
        found = inspect(sampler, lines).look(conclusive=True)
        print("lost:", max(found.blocks.values(), key=lambda blocks: blocks.bytes).is_lost)
    """)
    assert f"lost: {not is_kept}" in program.output
