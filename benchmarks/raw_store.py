"""A benchmark's raw numbers: each is worked out once, and kept on a line of a JSON file."""

import json

from filelock import FileLock


class Stored:
    def __init__(self, path):
        self.path = path

    def read(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def once(self, key, work):
        if key not in (found := self.read()):
            found = self.keep(key, work())
        return found[key]

    def keep(self, key, value):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.parent / ".lock"):
            found = self.read() | {key: value}
            lines = (f'"{k}": {json.dumps(v, separators=(",", ":"))}' for k, v in found.items())
            self.path.with_suffix(".partial").write_text("{\n" + ",\n".join(lines) + "\n}\n")
            self.path.with_suffix(".partial").replace(self.path)
        return found
