"""What only an accelerator has. These run on the stand-in, and under `make gpu` on a real one."""
