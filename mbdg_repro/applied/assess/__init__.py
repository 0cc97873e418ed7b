"""Which model to train, what it is still sensitive to, and the reports of both."""
