"""What is in neither paper: your own images, foundation backbones, and shipping a model."""
