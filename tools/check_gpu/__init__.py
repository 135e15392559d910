"""What tools/check_gpu.sh runs on a GPU host. It needs only Python's standard library."""
