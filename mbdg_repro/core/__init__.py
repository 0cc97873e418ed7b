"""The thin library: tensors in, tensors out. It imports nothing else of this package."""
