"""Starting workers. Nothing that runs in the launcher of a fixed-size job imports torch."""
