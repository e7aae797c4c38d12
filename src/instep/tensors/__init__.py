"""Plain functions of tensors, shards and state dicts. None of them knows of a job."""
