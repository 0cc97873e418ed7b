"""From a request to a finished run: planning a spec, and then the loop."""
