"""Generated source as a JAX operation: on a GPU through jax-triton, or in Triton's interpreter."""

import functools
import hashlib
import importlib.util
import linecache
from typing import Any, NamedTuple

import jax

# Triton's default PTX version can be newer than JAX's ptxas. Left to choose, ptxas spills long before 255 registers.
_OPTIONS = {"ptx_version": 88, "maxnreg": 255, "num_stages": 1, "enable_fp_fusion": True, "sanitize_overflow": False}


class LaunchConfig(NamedTuple):
    block_size: int  # lanes in one program
    warp_count: int
    worker_count: int = 1


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def get_compute_capability() -> int:
    """Of the default device: 90 for 9.0, and 0 if it is not NVIDIA's."""
    device = jax.config.values["jax_default_device"]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device
    version = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(version) if version.isdigit() else 0


def find_missing_requirement(allow_interpreter: bool) -> str | None:
    """Why kernels cannot run on the default device, or None."""
    if allow_interpreter and importlib.util.find_spec("triton") and is_interpreted():
        return None
    if not (capability := get_compute_capability()):
        return "there is no NVIDIA GPU" + ", and Triton's interpreter is off (TRITON_INTERPRET=1)" * allow_interpreter
    if capability < 80:
        return f"the GPU's compute capability is {capability / 10}, below 8.0"
    if not importlib.util.find_spec("jax_triton"):
        return 'jax-triton is not installed (pip install "reinforce-jax[cuda]")'
    return "TRITON_INTERPRET is set" if is_interpreted() else None


@functools.lru_cache(maxsize=64)
def _load_kernel(source: str, libdevice: Any) -> Any:
    from reinforce_jax.compiler.triton import device_functions

    # Triton reads source with `inspect`. The name enters the PTX, so it must be the same in every process.
    text, name = f"@triton.jit\n{source}\n", f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), namespace := vars(device_functions) | {"libdevice": libdevice})
    return namespace[source.removeprefix("def ").partition("(")[0]]


def launch_kernel(
    source: str, inputs: list[jax.Array], scalars: list[int], outputs: list, program_count: int, config: LaunchConfig
) -> list[jax.Array]:
    """The `outputs`, given as shapes, of the kernel whose parameters are `inputs`, `scalars` and those."""
    if is_interpreted():
        from reinforce_jax.compiler.triton import interpreter

        kernel = _load_kernel(source, interpreter.Libdevice)
        run = functools.partial(interpreter.run_kernel, kernel, scalars, outputs, program_count, config.block_size)
        return jax.pure_callback(run, outputs, *inputs)
    import jax_triton
    from triton.language.extra import libdevice

    options = {"backend_options": _OPTIONS, "num_warps": config.warp_count, "BLOCK": config.block_size}
    kernel = _load_kernel(source, libdevice)
    return jax_triton.triton_call(*inputs, *scalars, kernel=kernel, out_type=outputs, grid=program_count, **options)
