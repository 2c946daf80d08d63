from leakwatch.libraries.library import Library

LIBRARY = Library(
    "rich", redrawing_modules=("rich.live",), stream_proxy_attributes=("rich_proxied_file",)
)
