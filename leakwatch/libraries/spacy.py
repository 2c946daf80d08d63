from leakwatch.libraries.library import Cause, Library

LIBRARY = Library(
    "spacy",
    causes=(
        Cause(
            "vocabulary",
            ("retained",),
            "spaCy's vocabulary keeps every token that it has seen, and new ones keep coming.",
            "Process texts inside `with nlp.memory_zone():`, from spaCy 3.8, and keep no `Doc` past "
            "its end; or load the pipeline again now and then.",
            owner=r"<(Vocab|StringStore)>",
            package="spacy",
        ),
    ),
)
