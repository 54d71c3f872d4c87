"""Changes a saved file, and gives it valid checksums again."""

import json
import zipfile


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, changed, compression=zipfile.ZIP_STORED):
    contents = members(path) | changed
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in contents.items():
            if data is not None:
                archive.writestr(name, data)


def manifest(path):
    return json.loads(members(path)["manifest.json"])


def edit_manifest(path, **fields):
    rewrite(path, {"manifest.json": json.dumps(manifest(path) | fields)})
