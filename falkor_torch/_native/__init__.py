"""Finds, builds and loads the native libraries: one for the CPU and one for CUDA."""

from falkor_torch._native.loader import load, locate
from falkor_torch._native.recipe import CPU, CUDA, PREBUILT_FOLDER, Recipe
from falkor_torch._native.toolchain import find_cuda_home

__all__ = ["CPU", "CUDA", "PREBUILT_FOLDER", "Recipe", "find_cuda_home", "load", "locate"]
