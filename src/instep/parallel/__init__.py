"""What a worker holds, and how the workers agree: the strategies and the reducers."""
