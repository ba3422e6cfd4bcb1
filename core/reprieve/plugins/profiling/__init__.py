"""Profiles a window of steps with torch.profiler, Nsight Systems or a memory profiler.

`window.py` has the checks of the window and the save at its end. Each profiler is a `tool.Tool`:
see `torch_profiler.py`, `nsys.py` and `memory.py`. The launcher and `reprieve doctor` import those
modules too, so they import torch, and the modules that need torch, only inside their functions.
"""
