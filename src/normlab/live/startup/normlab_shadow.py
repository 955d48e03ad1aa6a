"""In a probe of `normlab check`, sends a process's writes to a scratch folder, and stops uploads.

The process reads back what it wrote, and sees the real files otherwise. The kernel refuses any
write that gets past this. It runs before the script's first line, and imports little.
"""

import builtins
import errno
import functools
import io
import json
import os
import shutil
import sys

_SETTINGS = json.loads(os.environ["NORMLAB_SHADOW"])
_ROOT = _SETTINGS["root"]
_WRITABLE = tuple(os.path.join(folder, "") for folder in _SETTINGS["writable"])
_NAMES = "open stat lstat access readlink listdir scandir chdir getcwd mkdir unlink rmdir replace"
_real = {name: getattr(os, name) for name in [*_NAMES.split(), "symlink"]}
_real_open, _real_rmtree = io.open, shutil.rmtree
_removed = set()  # real paths that this process takes to be gone
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _exists(path):
    try:
        _real["lstat"](path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path):
    return _exists(path) and _real["lstat"](path).st_mode & 0o170000 == 0o040000


def _places(path):
    """A path's real place, unless that is gone, and its shadow. None where writing is allowed."""
    if isinstance(path, int) or not (name := os.fsdecode(path)):
        return None
    real = os.path.abspath(name)
    if os.path.join(real, "").startswith(_WRITABLE):
        return None
    is_gone = any(real == each or real.startswith(each + os.sep) for each in _removed)
    return None if is_gone else real, _ROOT + real


def _to_read(path):
    if not (places := _places(path)):
        return path
    real, shadow = places
    if real is None or (_exists(shadow) and not (_is_folder(shadow) and _exists(real))):
        return shadow
    return real if _real["getcwd"]().startswith(_ROOT) else path


def _to_write(path, keeps=False):
    """With `keeps`, the shadow starts as a copy of the real file."""
    if not (places := _places(path)):
        return path
    real, shadow = places
    if os.path.isdir(os.path.dirname(shadow.removeprefix(_ROOT))):
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
    if os.path.islink(shadow):  # which the script has made, and which may lead to a real file
        target = os.path.join(os.path.dirname(shadow.removeprefix(_ROOT)), os.readlink(shadow))
        return _to_write(target, keeps)
    if keeps and real and not _exists(shadow) and os.path.isfile(real):
        with _real_open(real, "rb") as source, _real_open(shadow, "wb") as copy:
            shutil.copyfileobj(source, copy)
    return shadow


def _refuse(kind, path):
    raise OSError(kind, os.strerror(kind), os.fspath(path))


def _open(file, mode="r", *args, **kwargs):
    if "x" in mode and os.path.lexists(file):
        _refuse(errno.EEXIST, file)
    if kwargs.get("opener") is None:  # which calls os.open itself
        is_writing = not set("wax+").isdisjoint(mode)
        place = _to_write(file, "w" not in mode) if is_writing else _to_read(file)
    else:
        place = file
    opened = _real_open(place, mode, *args, **kwargs)
    if place is not file:  # a script may open it again by its name
        raw = getattr(opened, "buffer", opened)
        getattr(raw, "raw", raw).name = os.fspath(file)
    return opened


def _os_open(path, flags, mode=0o777, *, dir_fd=None):
    if dir_fd is None and flags & os.O_EXCL and flags & os.O_CREAT and os.path.lexists(path):
        _refuse(errno.EEXIST, path)
    if dir_fd is None:
        path = _to_write(path, not flags & os.O_TRUNC) if flags & _WRITING else _to_read(path)
    return _real["open"](path, flags, mode, dir_fd=dir_fd)


def _mkdir(path, mode=0o777, *, dir_fd=None):
    if dir_fd is None and os.path.lexists(path):
        _refuse(errno.EEXIST, path)
    _real["mkdir"](path if dir_fd is not None else _to_write(path), mode, dir_fd=dir_fd)


def _remover(remove):
    def removing(path, *args, **kwargs):
        if kwargs.get("dir_fd") is not None or not (places := _places(path)):
            return remove(path, *args, **kwargs)
        real, shadow = places
        is_real = real is not None and _exists(real)
        if _exists(shadow) or not is_real:
            remove(shadow, *args, **kwargs)
        _removed.update([real] * is_real)
        return None

    return removing


def _replace(source, target, **folders):
    """A real folder is moved without its content, which may be vast."""
    if folders or not (places := _places(source)):
        return _real["replace"](source, target if folders else _to_write(target), **folders)
    real, shadow = places
    if real and _is_folder(real):
        os.makedirs(shadow, exist_ok=True)
    elif not _exists(shadow):
        _to_write(source, keeps=True)
    if ends := _places(target):
        _to_write(os.path.join(os.path.dirname(ends[1]).removeprefix(_ROOT), "_"))
    _real["replace"](shadow, ends[1] if ends else target)
    _removed.update([real] * (real is not None and _exists(real)))
    return None


class _Entries:
    """What os.scandir gives, for a folder that has a shadow."""

    def __init__(self, entries):
        self._entries = iter(entries)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._entries)

    def __enter__(self):
        return self

    def close(self, *_):
        self._entries = iter(())

    __exit__ = close


def _scandir(path="."):
    places = None if path is None else _places(path)
    if not places or (places[0] and not _exists(places[1]) and not _removed):
        return _real["scandir"](_to_read(path) if places else path)
    real, shadow = places
    entries = {}
    if real and ((os.path.isdir(real) and _exists(real)) or not _exists(shadow)):
        found = _real["scandir"](_to_read(path))
        entries = {e.name: e for e in found if os.path.join(real, e.name) not in _removed}
    if _exists(shadow) or not real:
        own = (e for e in _real["scandir"](shadow) if not (e.name in entries and e.is_dir()))
        entries |= {entry.name: entry for entry in own}
    return _Entries(entries.values())


def _listdir(path="."):
    with _scandir(path) as entries:
        return [entry.name for entry in entries]


def _moved(function, index, name, move):
    """The function, with one of its arguments moved if that is a path."""

    @functools.wraps(function)
    def moving(*args, **kwargs):
        args, kinds = list(args), (str, bytes, os.PathLike)
        if kwargs.get("dir_fd") is None and len(args) > index and isinstance(args[index], kinds):
            args[index] = move(args[index])
        elif isinstance(kwargs.get(name), kinds):
            kwargs[name] = move(kwargs[name])
        return function(*args, **kwargs)

    return moving


def _to_edit(path):
    return path if str(path).startswith((":memory:", "file:")) else _to_write(path, keeps=True)


def _to_touch(path):
    """For a change of mode or time. A real folder gets an empty shadow."""
    place = _to_edit(path)
    if os.path.isdir(path):
        os.makedirs(place, exist_ok=True)
    return place


def _check_request(method, address):
    # The Hugging Face Hub answers a question about files to a POST.
    if str(method).upper() not in ("GET", "HEAD", "OPTIONS") and "/paths-info" not in str(address):
        raise PermissionError(f"normlab check sends no {method} request: turn the upload off")


def _check_command(event, arguments):
    if event in ("subprocess.Popen", "os.system"):
        command = arguments[1 if event == "subprocess.Popen" else 0]
        words = command if isinstance(command, list | tuple) else [command]
        names = {os.path.basename(part) for word in words for part in os.fsdecode(word).split()}
        if found := names.intersection(_SETTINGS["outside"]):
            raise PermissionError(f"normlab check does not run {min(found)}, which it cannot undo")


def _in_http_client(module):
    put = module.HTTPConnection.putrequest

    def putrequest(connection, method, url, *args, **kwargs):
        _check_request(method, url)
        return put(connection, method, url, *args, **kwargs)

    module.HTTPConnection.putrequest = putrequest


def _in_httpx(module):
    for client in (module.Client, module.AsyncClient):

        def send(self, request, *args, _send=client.send, **kwargs):
            _check_request(request.method, request.url)
            return _send(self, request, *args, **kwargs)

        client.send = send


def _in_wandb(module):
    init = module.init
    module.init = functools.wraps(init)(
        lambda *args, **kw: init(*args, **kw | {"mode": "disabled"})
    )


def _patcher(*patches):
    def patch(module):
        for path, *how in patches:
            *owners, name = path.split(".")
            owner = functools.reduce(getattr, owners, module)
            setattr(owner, name, _moved(getattr(owner, name), *how))

    return patch


# Libraries that reach files or the network without Python's own calls, by their module.
AFTER_IMPORT = {
    "torch.serialization": _patcher(("save", 1, "f", _to_write), ("load", 0, "f", _to_read)),
    "safetensors": _patcher(("serialize_file", 1, "filename", _to_write)),
    "safetensors.torch": _patcher(("load_file", 0, "filename", _to_read)),
    "tokenizers": _patcher(("Tokenizer.save", 1, "path", _to_write)),
    "sqlite3.dbapi2": _patcher(("connect", 0, "database", _to_edit)),
    "http.client": _in_http_client,
    "httpx": _in_httpx,
    "wandb": _in_wandb,
}


def install():
    builtins.open = io.open = _open
    os.open, os.mkdir, os.scandir, os.listdir = _os_open, _mkdir, _scandir, _listdir
    os.rename = os.replace = _replace
    os.remove = os.unlink = _remover(_real["unlink"])
    os.rmdir, shutil.rmtree = _remover(_real["rmdir"]), _remover(_real_rmtree)
    os.getcwd = lambda: _real["getcwd"]().removeprefix(_ROOT)
    for name in ("stat", "lstat", "access", "readlink", "chdir"):
        setattr(os, name, _moved(_real[name], 0, "path", _to_read))
    for name in ("chmod", "utime", "truncate"):
        setattr(os, name, _moved(getattr(os, name), 0, "path", _to_touch))
    os.symlink = _moved(_real["symlink"], 1, "dst", _to_write)
    os.link = lambda source, target, **_: shutil.copyfile(source, target)
    sys.addaudithook(_check_command)
