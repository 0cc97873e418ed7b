"""Backbones from the Hub or a folder, and training on their stored features."""
