"""Exchanging objects and tensors among a group of workers."""
