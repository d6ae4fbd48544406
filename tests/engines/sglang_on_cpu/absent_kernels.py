"""Stands in for SGLang's GPU kernels, which it imports everywhere and calls none of on a CPU."""

import sys
from importlib.machinery import ModuleSpec

# SGLang does without this one if it is missing, and cannot use a false one.
MISSING = "scalar_type"


class Kernels:
    @staticmethod
    def find_spec(name, *_):
        package, *modules = name.split(".")
        if package == "sgl_kernel" and modules != [MISSING]:
            return ModuleSpec(name, Kernels, is_package=True)
        return None

    @staticmethod
    def create_module(_):
        return None

    @staticmethod
    def exec_module(module):
        def kernel(name):
            if name == MISSING or name.startswith("__"):
                raise AttributeError(name)
            return lambda *_, **__: sys.exit(f"{module.__name__}.{name} needs a GPU")

        module.__getattr__ = kernel


sys.meta_path.append(Kernels)
