"""Small problems that can be solved exactly, in float64, for the notebooks on the proofs."""
