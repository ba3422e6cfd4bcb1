"""Profiles a window of steps with torch.profiler, Nsight Systems or a memory profiler."""
