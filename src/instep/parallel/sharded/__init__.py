"""A model of which each worker holds some rows of every parameter.

FSDP2 owns the parameters: it keeps them as shards, and gathers a unit around its forward and its
backward pass. The bytes travel through `exchange`, and the gradients are added by `reducer`.
"""
