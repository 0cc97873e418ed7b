"""Tables and plots. Records and data frames go in; nothing here imports torch."""
