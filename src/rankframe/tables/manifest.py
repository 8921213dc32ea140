"""The `.rankframe` manifest, which lists the files that rankframe wrote to a directory.

It is a stored format with one tab-separated line for each entry:

    version 1:  path, writer            The path may be a directory of result files.
    version 2:  path, writer, SHA-256   The path is a file.

Both versions are read, and version 2 is written.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

MANIFEST_NAME = ".rankframe"
# The files that a directory entry of version 1 stands for.
_VERSION_1_FILE_PATTERN = re.compile(
    r"draws/imputed_\d+\.csv|(draws/)?\w+\.parquet/part\.\d+\.parquet|species/\d+(_\w+)?/"
    r"(report\.html|(totals|index|slope|imputed|departures|effects|region_(totals|slopes))\.csv)"
)
# This is the timestamp resolution of FAT. Copying a directory also renews timestamps in any order.
_MTIME_TOLERANCE_SECONDS = 2
# Stored as the digest of a modified version 1 file. It matches no content.
_MODIFIED_DIGEST = "edited"


class ManifestEntry(NamedTuple):
    writer: str
    """The command that wrote the file."""
    digest: str


type Manifest = dict[str, ManifestEntry]
"""Entries by POSIX path, relative to the directory."""


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of all files under `directory`."""
    return sorted(
        Path(parent, name).relative_to(directory).as_posix()
        for parent, _, names in os.walk(directory)
        for name in names
    )


def is_safe_relative_path(name: str) -> bool:
    """Return whether `name` is a relative path that cannot lead out of its directory."""
    path = Path(name)
    return bool(name) and not path.anchor and ".." not in path.parts


def read_manifest(directory: Path) -> Manifest:
    """Read a manifest of either version. A directory without one has no entries."""
    manifest: Manifest = {}
    path = directory / MANIFEST_NAME
    if not path.is_file():
        return manifest
    manifest_mtime = path.stat().st_mtime
    for line in path.read_text("utf-8", "replace").splitlines():
        name, writer, digest, *_ = [*line.split("\t"), "", ""]
        if not is_safe_relative_path(name):
            continue
        if digest:
            manifest[name] = ManifestEntry(writer, digest)
        else:
            manifest |= _convert_version_1_entry(directory, name, writer, manifest_mtime)
    return manifest


def _convert_version_1_entry(
    directory: Path, name: str, writer: str, manifest_mtime: float
) -> Manifest:
    """Without a digest, a file counts as modified if it is newer than the manifest."""
    nested_names = [f"{name}/{nested_name}" for nested_name in list_files(directory / name)]
    entries = {}
    for file_name in (name, *filter(_VERSION_1_FILE_PATTERN.fullmatch, nested_names)):
        path = directory / file_name
        if path.is_file():
            is_modified = path.stat().st_mtime > manifest_mtime + _MTIME_TOLERANCE_SECONDS
            digest = _MODIFIED_DIGEST if is_modified else compute_digest(path)
            entries[file_name] = ManifestEntry(writer, digest)
    return entries


def format_manifest(manifest: Manifest) -> str:
    return "".join(
        f"{name}\t{entry.writer}\t{entry.digest}\n" for name, entry in sorted(manifest.items())
    )
