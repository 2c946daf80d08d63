from leakwatch.libraries.device_errors import SIZE, DeviceError, PoolAdvice
from leakwatch.libraries.library import ALLOCATED, Cause, ErrorText, Library

_TRACING = "tensorflow/python/eager/polymorphic_function/tracing_compilation.py"
_OPS = "tensorflow/python/framework/ops.py"

ADVICE = PoolAdvice(
    "TensorFlow",
    smaller_step="Lower the batch size, in `fit(batch_size=...)` or `Dataset.batch`, and keep its total "
    "with the optimizer's `gradient_accumulation_steps`. Or wrap large layers in `tf.recompute_grad`.",
    keep_less="Keep less on the device: call `.numpy()` on results that you store, and "
    "`keras.backend.clear_session()` between models.",
    join_pieces="Set `TF_GPU_ALLOCATOR=cuda_malloc_async`, which does not need one free piece.",
    share_device="Set `TF_FORCE_GPU_ALLOW_GROWTH=true`, so that TensorFlow takes only what it uses.",
)
GROWTH_VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"
_TENSOR = r"OOM when allocating tensor with shape\[(?P<shape>[\d,]*)\] and type (?P<dtype>\w+)"
_REQUESTS = (
    rf"{_TENSOR} on \S*device:GPU:(?P<device>\d+)",
    r"device:GPU:(?P<device>\d+)}} failed to allocate memory",
    rf"Out of memory while trying to allocate {SIZE}",  # with `jit_compile`
    r"failed to allocate memory\s+\[\[{{node",
)
DEVICE_ERRORS = tuple(
    DeviceError(ADVICE.name, rf"ResourceExhaustedError[\s\S]*?{request}", "pool")
    for request in _REQUESTS
)
# The types that its errors name as C++ does.
TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64"}

_SHUFFLE = Cause(
    "shuffle buffer",
    ("native",),
    "A tf.data shuffle buffer is filling up to its size.",
    "Lower the size of the shuffle buffer where the dataset is made.",
    native_holders=("ShuffleDataset",),
    kind="filling",
    has_an_end=True,
)

LIBRARY = Library(
    "tensorflow",
    compiler_files=(_TRACING, "tensorflow/python/framework/func_graph.py"),
    compiler_binaries=("tensorflow",),
    generated_files=("__autograph_generated_",),
    model_types=("tensorflow.python.module.module.Module",),
    array_types=("tensorflow.python.framework.ops.EagerTensor",),
    array_binaries=("tensorflow",),
    errors=(ErrorText(rf"{_TENSOR} on \S*device:CPU"),),
    causes=(
        _SHUFFLE._replace(
            fix="Lower the buffer size that `shuffle` is given, or shuffle names or indexes before "
            "the examples are loaded.",
            users_code=r"(?<!random)(?<!rng)\.shuffle\(",
        ),
        _SHUFFLE,
        Cause(
            "cached dataset",
            ("native",),
            "A tf.data cache keeps every example in memory, until the first epoch has ended.",
            "Give `cache` the name of a file, or leave it out.",
            native_holders=("CacheDatasetOp::MemoryDataset", "data::MemoryCache"),
            kind="filling",
            has_an_end=True,
            users_code=r"\.cache\(\)",
        ),
        Cause(
            "retracing",
            ALLOCATED,
            "A `tf.function` is traced again and again, and every trace is kept.",
            "Define it once, outside the loop, and pass tensors of one shape, not Python values.",
            calls=(f"{_TRACING}:_create_concrete_function",),
            kind="retained",
            users_code=r"\b(tf|tensorflow)\.function\b|@function\b",
        ),
        Cause(
            "retracing in a library",
            ALLOCATED,
            "What this line calls is traced again and again by TensorFlow, which keeps every trace.",
            "Make the object that it uses once, outside the loop, and give it inputs of one shape.",
            calls=(f"{_TRACING}:_create_concrete_function",),
            kind="retained",
        ),
        Cause(
            "graph growth",
            ALLOCATED,
            "The TensorFlow graph grows: ops are added to it inside the loop.",
            "Build every op before the loop, and call `graph.finalize()` to catch the next one.",
            calls=(f"{_OPS}:_create_op_internal", f"{_OPS}:_create_c_op"),
            kind="retained",
        ),
    ),
)
