"""One run, from a request to its stored result. docs/architecture.md follows its path."""
