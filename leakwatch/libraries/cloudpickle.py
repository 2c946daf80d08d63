from leakwatch.libraries.library import Library

# Since cloudpickle 3.1.3, the code of a function that it sends by value has this file name.
BY_VALUE_FILE = "<dynamic-code>"

LIBRARY = Library("cloudpickle", is_utility=True, user_code_files=(BY_VALUE_FILE,))
