"""`Engine`: the passes, the reduction and the update. It owns no loop, loader or folder."""
