"""Reads the entries of --lora-paths."""

import os

import msgspec

from ferrule.config.flags import quoted
from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError

MAX_NAME_CHARACTERS = 256


class AdapterSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    lora_name: str
    lora_path: str  # a folder, or a name on the hub
    pinned: bool = False

    def check(self) -> None:
        """Raises StartError."""
        if not (0 < len(self.lora_name) <= MAX_NAME_CHARACTERS and self.lora_name.isprintable()):
            raise StartError(
                f"{quoted(self.lora_name)} cannot name an adapter. "
                f"Use 1 to {MAX_NAME_CHARACTERS} printable characters."
            )
        if not (self.lora_path and self.lora_path.isprintable()):
            raise StartError(f"{quoted(self.lora_path)} is no path of an adapter.")


def uses_lora(settings: Settings) -> bool:
    return settings.enable_lora or bool(settings.lora_paths)


def adapter_specs(settings: Settings) -> list[AdapterSpec]:
    """Raises StartError."""
    specs: dict[str, AdapterSpec] = {}
    for spec in map(_parse, settings.lora_paths):
        spec.check()
        if specs.setdefault(spec.lora_name, spec) is not spec:
            raise StartError(f"--lora-paths has two adapters named {quoted(spec.lora_name)}.")
    if len(specs) > (settings.max_host_loras or len(specs)):
        raise StartError(
            f"--lora-paths has {len(specs)} adapters, and --max-host-loras is "
            f"{settings.max_host_loras}; raise it, or leave it out."
        )
    return list(specs.values())


def _parse(entry: str) -> AdapterSpec:
    if entry.lstrip().startswith("{"):
        try:
            return msgspec.json.decode(entry, type=AdapterSpec)
        except msgspec.MsgspecError as error:
            raise StartError(f"--lora-paths cannot take {quoted(entry)}: {error}.") from None
    name, equals, path = entry.partition("=")
    # Trainers put "=" into folders' names, as in lr=0.001.
    is_named = equals and not os.path.isdir(entry)  # noqa: PTH112
    return AdapterSpec(name, path) if is_named else AdapterSpec(entry, entry)
