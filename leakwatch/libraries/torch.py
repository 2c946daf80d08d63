from leakwatch.libraries.common_causes import KEPT_MODELS, RECOMPILING
from leakwatch.libraries.library import (
    Cause,
    ErrorText,
    Library,
    Models,
    OptimizerKind,
    Setting,
    StepMethod,
)
from leakwatch.libraries.torch_remedies import REMEDIES
from leakwatch.model.readings import MIB

_MODULE = "torch/nn/modules/module.py"

# The number of each element type, which saved models depend on, with its name and its bytes.
ELEMENT_TYPES = {
    0: ("uint8", 1), 1: ("int8", 1), 2: ("int16", 2), 3: ("int32", 4), 4: ("int64", 8),
    5: ("float16", 2), 6: ("float32", 4), 7: ("float64", 8), 8: ("complex32", 4),
    9: ("complex64", 8), 10: ("complex128", 16), 11: ("bool", 1), 15: ("bfloat16", 2),
    23: ("float8_e5m2", 1), 24: ("float8_e4m3fn", 1),
}  # fmt: skip

_DDP = "torch.nn.parallel.distributed.DistributedDataParallel"
_OPTIMIZERS = {
    "SGD": OptimizerKind(0, 0),
    "Adam": OptimizerKind(2, 1, can_fuse=True),
    "AdamW": OptimizerKind(2, 1, can_fuse=True),
    "Adagrad": OptimizerKind(1, 2),
    "RMSprop": OptimizerKind(1, 1),
    "Adadelta": OptimizerKind(2, 2),
    "Adamax": OptimizerKind(2, 1),
    "NAdam": OptimizerKind(2, 1),
    "RAdam": OptimizerKind(2, 1),
}

MODELS = Models(
    parameter_types=("torch.nn.parameter.Parameter",),
    module_types=("torch.nn.modules.module.Module",),
    stack_types=tuple(
        f"torch.nn.modules.container.{it}" for it in ("ModuleList", "ModuleDict", "Sequential")
    ),
    wrapped_names=("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
    float32_modules=("Norm", "Softmax"),
    training_flag="training",
    optimizer_types=("torch.optim.optimizer.Optimizer",),
    optimizers={f"torch.optim.{name.lower()}.{name}": kind for name, kind in _OPTIMIZERS.items()},
    defaults_attribute=".defaults",
    settings_with_state=("momentum", "amsgrad", "centered"),
    optimizer_files=("torch/optim/",),
    call_files=(f"{_MODULE}:_call_impl",),
    call_names=("_wrapped_call_impl", "_call_impl"),
    backward_files=("torch/autograd/__init__.py:backward", "torch/autograd/__init__.py:grad"),
    checkpoint_files=("torch/utils/checkpoint.py",),
    compiled_types=("torch.fx.graph_module.GraphModule",),
    compiled_training_files=("torch/_functorch/_aot_autograd/runtime_wrappers.py:forward",),
    loss_files=("torch/nn/functional.py:cross_entropy",),
    fused_attention_call="scaled_dot_product_attention",
    buffer_files=("torch/jit/_serialization.py",),
    bucket_files=("torch/nn/parallel/distributed.py",),
    buckets_name="DDP's buckets",
)

LIBRARY = Library(
    "torch",
    launchers=(
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("accelerate", "accelerate-launch"),
        *("accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
        *("deepspeed", "deepspeed.launcher.launch"),
    ),
    # Every optimizer calls this after its step, for the profiler's sake.
    step_methods=(StepMethod("torch.optim.optimizer", "Optimizer", "_optimizer_step_code"),),
    compiler_files=("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py"),
    compiler_binaries=("triton",),
    compile_seconds=900.0,
    compile_checks=(("torch.compiler", "is_compiling"),),
    wrapper_functions=(r"^c10::.*([aA]lloc|intrusive_ptr|make_storage)",),
    owned_binaries=("libc10",),
    generated_files=("torchinductor_",),
    model_types=MODELS.module_types,
    array_types=("torch._C.TensorBase", "torch._C._TensorBase"),
    graph_binaries=("libtorch_cpu", "libtorch_python", "libc10"),
    errors=(
        ErrorText(r"DefaultCPUAllocator: .*? allocate (?P<amount>\d+) bytes"),
        ErrorText(
            r"insufficient shared memory|out of shared memory|unable to allocate shared memory"
            r"|unable to write to file </torch_.*No space left",
            "shared_memory",
        ),
        ErrorText(r"Too many open files|received 0 items of ancdata", "descriptors"),
    ),
    loader_files=(
        *(f"{_MODULE}:{name}" for name in ("_apply", "load_state_dict")),
        *(
            f"torch/nn/modules/{name}.py:__init__"
            for name in ("linear", "conv", "sparse", "rnn", "activation")
        ),
        "torch/serialization.py",
    ),
    settings=(
        Setting("bucket view", _DDP, "gradient_as_bucket_view"),
        # Any attribute will do for these: having one is what counts.
        Setting("sharded", "torch.distributed.fsdp.FSDPModule", "_version"),
        Setting(
            "sharded",
            "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel",
            "_version",
        ),
    ),
    remedies=REMEDIES,
    causes=(
        KEPT_MODELS._replace(entries=("torch.nn.modules.module.Module",)),
        RECOMPILING._replace(
            cause="A function is compiled again and again by torch, and every version is cached.",
            fix="Have the model compiled once, outside the loop, and keep its inputs' shapes fixed.",
            calls=("torch/_dynamo/convert_frame.py:_compile",),
        ),
        Cause(
            "kernel cache",
            ("native",),
            "oneDNN caches a compiled kernel for each new input shape, up to 1,024 of them.",
            "Use fewer shapes, or set `ONEDNN_PRIMITIVE_CACHE_CAPACITY`.",
            native=("Xbyak::", "dnnl::impl::"),
            # Each has 256 KiB for its code. A full cache of small convolutions takes 360 MiB.
            ceiling_bytes=512 * MIB,
        ),
        Cause(
            "plan cache",
            ("native",),
            "torch caches a cuDNN plan on the host for each new input shape, up to 10,000 of them.",
            "Pad the inputs to fewer shapes, or lower `TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT`.",
            native=("cudnn::", "cudnn_frontend::", "cudnnBackend"),
            ceiling_bytes=2048 * MIB,  # as torch's documentation reckons
        ),
        Cause(
            "profiler",
            ("native",),
            "torch's profiler is on, and keeps a record of every operation until it is stopped.",
            "Turn the profiler off, or give it a `torch.profiler.schedule` with a `repeat`, so that it "
            "records only a few steps.",
            native=("torch::profiler::", "torch::autograd::profiler::"),
            package="torch",
        ),
        Cause(
            "pinned memory",
            ("shared",),
            "Tensors in pinned host memory are kept.",
            "Drop each batch once it is on the device, or keep a `.clone()` that is not pinned.",
            calls=("torch/utils/data/_utils/pin_memory.py",),
            native=("cudaHostAlloc", "cuMemHostAlloc"),
        ),
        Cause(
            "shared tensors",
            ("descriptors",),
            "Tensors from worker processes are kept, and each keeps its shared memory open.",
            "Keep `tensor.clone()` or `tensor.tolist()` in place of what the loader gives.",
            descriptors=("/dev/shm/torch_",),
        ),
    ),
)
