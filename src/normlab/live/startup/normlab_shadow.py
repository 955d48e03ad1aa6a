"""In a probe of `normlab check`, sends a process's writes to a scratch folder, and stops uploads.

The process reads back what it wrote, and sees the real files otherwise. The kernel refuses any
write that gets past this. It runs before the script's first line, and imports little.
"""

import builtins
import errno
import functools
import io
import itertools
import json
import os
import shutil
import stat
import sys

_SETTINGS = json.loads(os.environ["NORMLAB_SHADOW"])
_ROOT = _SETTINGS["root"]
_WRITABLE = tuple(os.path.join(folder, "") for folder in _SETTINGS["writable"])
_NAMES = "open stat lstat access readlink listdir scandir chdir getcwd mkdir unlink rmdir replace"
_real = {name: getattr(os, name) for name in [*_NAMES.split(), "symlink"]}
_real_open, _real_rmtree = io.open, shutil.rmtree
_moves = {}  # where the real content of a path is, after this process moved it; None if it is gone
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _kind(path):
    try:
        return stat.S_IFMT(_real["lstat"](path).st_mode)
    except (OSError, ValueError):
        return None


def _exists(path):
    return _kind(path) is not None


def _is_folder(path):
    return _kind(path) == stat.S_IFDIR


def _real_place(path):
    above = (each for each in _moves if (path + os.sep).startswith(each + os.sep))
    moved = max(above, default=None)
    return path if moved is None else _moves[moved] and _moves[moved] + path[len(moved) :]


def _move(path, real):
    for each in [each for each in _moves if each.startswith(path + os.sep)]:
        del _moves[each]
    _moves[path] = real


def _is_writable(path):
    """True where a probe may really write. Not in a user's own folder in shared memory."""
    is_in_memory = path.startswith("/dev/shm/") and path.count(os.sep) > 3
    return os.path.join(path, "").startswith(_WRITABLE) and (not is_in_memory or _ROOT in path)


def _without_links(path, follows):
    """Resolve links. One may be in the shadow and lead to a real file, or the other way round."""
    done, rest, links = "", path.split(os.sep)[1:], 0
    while rest and links < 40 and not _is_writable(done or os.sep):
        here = done + os.sep + rest.pop(0)
        place = _ROOT + here if _exists(_ROOT + here) else _real_place(here)
        if (rest or follows) and place and _kind(place) == stat.S_IFLNK:
            target = os.path.normpath(os.path.join(done or os.sep, _real["readlink"](place)))
            here, rest, links = "", target.split(os.sep)[1:] + rest, links + 1
        done = here
    return os.sep.join([done, *rest])


def _places(path, follows=True):
    """A path's real place, unless that is gone, and its shadow. None where writing is allowed."""
    if isinstance(path, int) or not (name := os.fsdecode(path)):
        return None
    seen = _without_links(os.path.abspath(name), follows)
    if seen.startswith(_ROOT):
        return None, seen
    return None if _is_writable(seen) else (_real_place(seen), _ROOT + seen)


def _to_read(path, follows=True):
    if not (places := _places(path, follows)):
        return path
    real, shadow = places
    if real is None or (_exists(shadow) and not (_is_folder(shadow) and _exists(real))):
        return shadow
    is_plain = real == os.path.abspath(os.fsdecode(path))
    return path if is_plain and not _real["getcwd"]().startswith(_ROOT) else real


def _to_write(path, keeps=False, follows=True):
    """The shadow to write to. With `keeps`, it starts as a copy of the real file."""
    if not (places := _places(path, follows)):
        return path
    real, shadow = places
    folder = os.path.dirname(shadow)
    if not _exists(folder) and os.path.isdir(folder.removeprefix(_ROOT) or os.sep):
        os.makedirs(folder, exist_ok=True)
    if keeps and real and not _exists(shadow) and _kind(real) == stat.S_IFREG:
        with _real_open(real, "rb") as source, _real_open(shadow, "wb") as copy:
            shutil.copyfileobj(source, copy)
    return shadow


def _link_to_read(path):
    return _to_read(path, follows=False)


def _link_to_write(path):
    return _to_write(path, follows=False)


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
        if kwargs.get("dir_fd") is not None or not (places := _places(path, follows=False)):
            return remove(path, *args, **kwargs)
        real, shadow = places
        is_real = real is not None and _exists(real)
        if remove is _real["rmdir"] and _listdir(path):
            _refuse(errno.ENOTEMPTY, path)
        if _exists(shadow) or not is_real:
            remove(shadow, *args, **kwargs)
        if is_real:
            _move(shadow.removeprefix(_ROOT), None)
        return None

    return removing


def _replace(src, dst, **folders):
    """Rename. What is real stays where it is, and is read from there under its new name."""
    if folders or not (places := _places(src, follows=False)):
        return _real["replace"](src, dst if folders else _link_to_write(dst), **folders)
    (real, shadow), end = places, _link_to_write(dst)
    is_real, is_inside = real is not None and _exists(real), str(end).startswith(_ROOT)
    if _exists(shadow) or not (is_real and is_inside):
        _real["replace"](_to_write(src, keeps=True, follows=False), end)
    elif _exists(end):
        _real["rmdir" if _is_folder(end) else "unlink"](end)
    if is_real and is_inside:
        _move(end.removeprefix(_ROOT), real)
    if is_real:
        _move(shadow.removeprefix(_ROOT), None)
    return None


class _Entry:
    """Stands for os.DirEntry, of which none can be made."""

    def __init__(self, path):
        self.path, self.name = path, os.path.basename(path)

    def __fspath__(self):
        return self.path

    def stat(self, *, follow_symlinks=True):
        return os.stat(self.path) if follow_symlinks else os.lstat(self.path)

    def is_dir(self, *, follow_symlinks=True):
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks=True):
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self):
        return os.path.islink(self.path)

    def is_junction(self):
        return False


class _Entries(itertools.chain):
    """What os.scandir gives, for a folder that has a shadow."""

    def __enter__(self):
        return self

    def close(self, *_):
        """There is nothing to close."""

    __exit__ = close


def _scandir(path="."):
    places = None if path is None else _places(path)
    if not places or (places[0] and not _exists(places[1]) and not _moves):
        return _real["scandir"](_to_read(path) if places else path)
    real, shadow = places
    folders = [each for each in (real, shadow) if each and _exists(each)] or [shadow]
    names = {name for folder in folders for name in _real["listdir"](folder)}
    names |= {os.path.basename(each) for each in _moves if _ROOT + os.path.dirname(each) == shadow}
    paths = (os.path.join(os.fsdecode(path), name) for name in sorted(names))
    return _Entries([_Entry(each) for each in paths if os.path.lexists(each)])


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
    return _to_write(path, keeps=True)


def _to_connect(address):
    if not str(address).startswith("file:"):
        return address if address == ":memory:" else _to_edit(address)
    path, mark, options = address.removeprefix("file:").partition("?")
    is_passing = path == ":memory:" or "mode=memory" in options
    move = _to_read if "mode=ro" in options else _to_edit
    return address if is_passing else f"file:{move(path)}{mark}{options}"


def _to_touch(path):
    """The shadow for a change of mode or time. A real folder gets an empty shadow."""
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
        names = [os.path.basename(part) for word in words for part in os.fsdecode(word).split()]
        is_shell = event == "os.system" or {"sh", "bash", "env"}.intersection(names[:1])
        if found := set(names if is_shell else names[:1]).intersection(_SETTINGS["outside"]):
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


def _in_numpy(module):
    new = module.memmap.__new__

    def mapping(kind, filename, dtype=module.uint8, mode="r+", *args, **kwargs):
        """Map a real file copy-on-write. By default it is writable, and would be copied whole."""
        is_real = isinstance(filename, str | os.PathLike) and _ROOT not in str(_to_read(filename))
        return new(
            kind, filename, dtype, "c" if mode == "r+" and is_real else mode, *args, **kwargs
        )

    module.memmap.__new__ = mapping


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
    "safetensors": _patcher(
        ("serialize_file", 1, "filename", _to_write), ("safe_open", 0, "filename", _to_read)
    ),
    "torch.jit._script": _patcher(("RecursiveScriptModule.save", 1, "f", _to_write)),
    "subprocess": _patcher(("Popen.__init__", 10, "cwd", _to_read)),
    "numpy": _in_numpy,
    "bz2": lambda module: setattr(module, "_builtin_open", _open),
    "tokenizers": _patcher(("Tokenizer.save", 1, "path", _to_write)),
    "sqlite3.dbapi2": _patcher(("connect", 0, "database", _to_connect)),
    "http.client": _in_http_client,
    "httpx": _in_httpx,
    "httpx2": _in_httpx,
    "wandb": _in_wandb,
}


def install():
    builtins.open = io.open = _open
    os.open, os.mkdir, os.scandir, os.listdir = _os_open, _mkdir, _scandir, _listdir
    os.rename = os.replace = _replace
    os.remove = os.unlink = _remover(_real["unlink"])
    os.rmdir, shutil.rmtree = _remover(_real["rmdir"]), _remover(_real_rmtree)
    os.getcwd = lambda: _real["getcwd"]().removeprefix(_ROOT)
    moves = dict.fromkeys(["access", "chdir", "statvfs", "listxattr", "getxattr"], _to_read)
    moves |= dict.fromkeys(["chmod", "utime", "truncate", "setxattr"], _to_touch)
    for name, move in (moves | dict.fromkeys(["lstat", "readlink"], _link_to_read)).items():
        if hasattr(os, name):
            setattr(os, name, _moved(getattr(os, name), 0, "path", move))
    following = _moved(_real["stat"], 0, "path", _to_read)
    os.stat = lambda path, *, dir_fd=None, follow_symlinks=True: (
        following if follow_symlinks else os.lstat
    )(path, dir_fd=dir_fd)
    os.symlink = _moved(_real["symlink"], 1, "dst", _link_to_write)
    os.link = lambda src, dst, **_: shutil.copyfile(src, dst)
    sys.addaudithook(_check_command)
