from leakwatch.libraries.library import Library

LIBRARY = Library("tqdm", progress_bar_modules=("tqdm",))
