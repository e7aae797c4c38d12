"""`instep verify`: whether splitting a script, or resuming it, changes what it computes."""
