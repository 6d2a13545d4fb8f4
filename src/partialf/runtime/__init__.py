"""The execution runtime: JIT compilation, the thread pool and block sizes."""
