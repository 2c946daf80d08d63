from leakwatch.libraries.library import Library, Remedy

_TRAINING = ("transformers/trainer.py:train",)
_EVALUATING = ("transformers/trainer.py:evaluation_loop",)

LIBRARY = Library(
    "transformers",
    loader_files=("transformers/core_model_loading.py",),
    remedies=(
        Remedy(
            "gathering",
            "Set `eval_accumulation_steps`, so that they move to the host, or pass "
            "`preprocess_logits_for_metrics` to keep only what `compute_metrics` needs. "
            "That frees about {freed}.",
            ("transformers/trainer_pt_utils.py:nested_concat",),
        ),
        Remedy(
            "other phase",
            "Lower `per_device_eval_batch_size`: half of it frees {freed} or more.",
            _EVALUATING,
        ),
        Remedy(
            "batch",
            "Halve `per_device_train_batch_size` and double `gradient_accumulation_steps`, which "
            "frees {freed} or more. Or set `gradient_checkpointing=True`.",
            _TRAINING,
        ),
        Remedy(
            "optimizer",
            'Use an optimizer with less state: `optim="adamw_bnb_8bit"` frees about {freed}, and '
            '`optim="adafactor"` more. Or train fewer parameters, as LoRA does.',
            _TRAINING,
        ),
    ),
)
