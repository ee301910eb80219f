"""rankwire's hooks in PyTorch, which calls `register` as it is imported.

An exception here would break every `import torch`. So this is outside the `rankwire` package, whose import loads
native code, and each hook imports that only when it is used.
"""

import difflib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

# Where torchrun's agents have their store. They set it for their workers.
AGENTS_VARIABLE = "RANKWIRE_TORCH_AGENTS"

# What a shell or an editor may leave around a value.
_WRAPPING = " \t\r\n'\"“”‘’"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_logger = logging.getLogger("rankwire")


@functools.cache
def register() -> None:
    """Installs the hooks, once."""
    try:
        locate_nccl_plugins()
        import torch.distributed as dist

        if not dist.is_available():
            return
        dist.register_rendezvous_handler("rankwire", _rendezvous)  # type: ignore[no-untyped-call]
        if _is_switched_on() or AGENTS_VARIABLE in os.environ:
            _wrap_store_creation()
        if any(word.endswith("rankwire") for word in [*sys.argv[1:], os.environ.get("PET_RDZV_BACKEND", "")]):
            _register_torchrun_backend()
    except Exception as error:
        _logger.warning("rankwire cannot hook into this PyTorch, which goes on without it: %r", error)


def locate_nccl_plugins() -> None:
    """NCCL looks for a plugin's name on the loader's path, where a wheel's files are not. So it is given the path."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    library = os.path.join(packages, "rankwire", "librankwire_nccl.so")
    for variable in "NCCL_ENV_PLUGIN", "NCCL_NET_PLUGIN":
        names = [name.strip(_WRAPPING) for name in os.environ.get(variable, "").split(",")]
        if "rankwire" in names and os.path.exists(library):
            os.environ[variable] = ",".join(library if name == "rankwire" else name for name in names)


def torchrun_backend() -> Callable[[Any], Any]:
    """The entry point for `--rdzv-backend=rankwire`."""
    return _create_handler


def _is_switched_on() -> bool:
    given = os.environ.get("RANKWIRE_TORCH", "")
    if not given:
        _warn_of_misspellings()
    value = given.strip(_WRAPPING).lower()
    if value not in _ON + _OFF:
        _logger.warning("RANKWIRE_TORCH=%r is neither 1 nor 0, so PyTorch goes on without rankwire", given)
    return value in _ON


def _warn_of_misspellings() -> None:
    """With the switch off, no settings are loaded, so nothing else would notice."""
    for name in os.environ:
        prefix, _, rest = name.upper().partition("_")
        is_near = prefix == "RANKWIRE" and difflib.get_close_matches(rest, ["TORCH"], cutoff=0.75)
        if is_near and name != "RANKWIRE_TORCH":
            _logger.warning("%r is not a setting, so PyTorch goes on without rankwire: write RANKWIRE_TORCH", name)


def _wrap_store_creation() -> None:
    """`env://` and `tcp://` both end in this function, with their arguments parsed and checked."""
    module: Any = sys.modules["torch.distributed.rendezvous"]
    create = module._create_c10d_store

    @functools.wraps(create)
    def create_with_rankwire(*args: Any, **options: Any) -> Any:
        try:
            from rankwire.torch._switch import create_store
        except Exception as error:
            _logger.warning("rankwire cannot be loaded, so PyTorch goes on without it: %r", error)
            return create(*args, **options)
        return create_store(functools.partial(create, *args, **options), *args, **options)

    module._create_c10d_store = create_with_rankwire


def _register_torchrun_backend() -> None:
    """PyTorch 2.5 reads no entry points for torchrun. This import is slow, so it is only for whoever names us."""
    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    rendezvous_handler_registry.register("rankwire", _create_handler)


def _create_handler(parameters: Any) -> Any:
    from rankwire.torch._torchrun import create_handler

    return create_handler(parameters)


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    from rankwire.torch import rendezvous

    return rendezvous(url, **options)
