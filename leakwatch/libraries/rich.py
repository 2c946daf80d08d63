from leakwatch.libraries.library import Library

LIBRARY = Library(
    "rich",
    is_utility=True,
    redrawing_modules=("rich.live",),
    stream_proxy_attributes=("rich_proxied_file",),
)
