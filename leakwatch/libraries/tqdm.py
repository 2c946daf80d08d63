from leakwatch.libraries.library import Library

LIBRARY = Library("tqdm", is_utility=True, progress_bar_modules=("tqdm",))
