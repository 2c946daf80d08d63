"""The watch inside one process."""
