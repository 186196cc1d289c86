"""Live monitors of what pauses a process: the collector, the event loop, a slow forward."""
