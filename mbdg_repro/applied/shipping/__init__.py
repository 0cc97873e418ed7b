"""Using a finished classifier: on files, on a dataset, and outside this package."""
