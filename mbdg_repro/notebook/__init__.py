"""What the notebooks share: checked parameters, recorded results, and running in a batch."""
