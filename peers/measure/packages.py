"""Prints the folder and version of each named module that this Python has, as JSON, and imports none."""

import json
import sys
from importlib import metadata, util


def describe(module: str, versions: dict[str, str]) -> dict[str, str] | None:
    try:
        spec = util.find_spec(module)
    except ImportError:
        return None
    if spec is None or not spec.submodule_search_locations:
        return None
    # A distribution's name may go on to say which CUDA it is for, as in nvidia-nccl-cu13.
    stem = module.replace(".", "-")
    found = (version for name, version in versions.items() if name == stem or name.startswith(f"{stem}-cu"))
    return {"folder": next(iter(spec.submodule_search_locations)), "version": next(found, "unknown")}


if __name__ == "__main__":
    installed = reversed(list(metadata.distributions()))
    versions = {str(each.name).lower().replace("_", "-"): each.version for each in installed}
    print(json.dumps({module: found for module in sys.argv[1:] if (found := describe(module, versions))}))
