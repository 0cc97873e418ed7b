"""The user's own images: their layouts, their splits, and what they show."""
