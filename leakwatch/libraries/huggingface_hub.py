from leakwatch.libraries.library import Library

LIBRARY = Library(
    "huggingface_hub",
    is_utility=True,
    upload_ignore_lists=(("huggingface_hub.utils._paths", "DEFAULT_IGNORE_PATTERNS"),),
)
