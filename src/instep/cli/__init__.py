"""The command line. It imports torch only in a worker."""
