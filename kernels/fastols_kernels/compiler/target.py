"""What kernels are compiled for, and a fingerprint of all that their machine code depends on."""

import hashlib
import sys
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numba
from numba import config


def _cpu_features() -> str:
    if config.CPU_FEATURES is not None:
        return config.CPU_FEATURES
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems
        return ""
    return features if config.ENABLE_AVX else features.replace("+avx", "-avx")


CPU_FEATURES = _cpu_features()


def _fingerprint() -> str:
    """Hash every kernel's source, since Numba misses an edit to a callee in another file."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    tools = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), llvmlite.__version__
    cpu = llvm.get_process_triple(), config.CPU_NAME or llvm.get_host_cpu_name(), CPU_FEATURES
    options = numba.__version__, config.BOUNDSCHECK, int(config.OPT)
    digest.update(repr((tools, cpu, options)).encode())
    return digest.hexdigest()[:16]


FINGERPRINT = _fingerprint()
