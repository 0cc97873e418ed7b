"""What is kept on disk: runs, their checkpoints, cached features, and older formats."""
