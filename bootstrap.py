"""Set up .venv, and run the demo or the tests in it. It needs only Python.

python bootstrap.py play | demo | test | quick | lint | install
"""

# Nothing here needs a recent Python, so that an old one gets a message and no syntax error.
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / os.environ.get("VENV", ".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP = ["-m", "pip", "install", "--disable-pip-version-check", "--only-binary", ":all:"]
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"

LINT = [
    ["-m", "ruff", "check", "."],
    ["-m", "ruff", "format", "--check", "."],
    ["-m", "mypy"],
    ["-c", "from importlinter.cli import lint_imports_command as lint; lint()"],
]
PYTEST = ["-m", "pytest", "--numprocesses", "2", "--dist", "loadfile"]
COMMANDS = {
    "demo": (".", [["-m", "normlab", "run", "--open"]]),
    "install": (".", []),
    "lint": (".[dev]", LINT),
    "play": (".", [["-m", "normlab", "play"]]),
    "quick": (".[dev]", [[*PYTEST, "-m", "not slow"]]),
    "test": (".[dev]", [*LINT, PYTEST]),
}


def say(text):
    print(f"==> {text}", flush=True)


def succeeds(arguments, quietly=False):
    """Runs the environment's Python."""
    output = subprocess.DEVNULL if quietly else None
    try:
        return not subprocess.call([PYTHON, *arguments], cwd=ROOT, stdout=output, stderr=output)
    except OSError:
        return False


def obstacle():
    """Why nothing can be installed for this Python, if that is known beforehand."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"normlab needs Python 3.11 or newer, and this is {platform.python_version()}."
    if sys.maxsize < 2**32:
        return "torch has no build for a 32-bit Python. Install a 64-bit one."
    if platform.system() == "Darwin" and platform.machine() == "x86_64":
        return (
            "torch 2.4 and later have no build for Intel Macs. If this Mac has Apple silicon, "
            "install a Python for arm64."
        )
    return ""


def make_environment():
    if VENV.is_dir() and any(VENV.iterdir()) and not (VENV / "pyvenv.cfg").exists():
        sys.exit(f"{VENV} holds something other than a virtual environment. Move it away.")
    say(f"{'Repairing' if VENV.exists() else 'Making'} {VENV}")
    if subprocess.call([sys.executable, "-m", "venv", "--clear", VENV]):
        sys.exit("Python could not make an environment. On Debian or Ubuntu, install python3-venv.")


def install(requirement):
    pinned = ["--constraint", "constraints.txt"]
    if platform.system() == "Linux" and not shutil.which("nvidia-smi"):
        say("There is no NVIDIA driver, so looking for torch's small CPU build")
        impatient = ["--retries", "0", "--timeout", "15"]
        if not succeeds([*PIP, *pinned, *impatient, "--no-deps", "-i", CPU_BUILDS, "torch"]):
            say("Taking torch from the usual index, where it comes with some GB of CUDA")
    say("Installing the versions that the tests pass with")
    if succeeds([*PIP, *pinned, "--editable", requirement]):
        return
    say("Those could not be installed here. Trying the newest versions that can")
    if not succeeds([*PIP, "--editable", requirement]):
        sys.exit(
            f"The install failed for Python {platform.python_version()} on {platform.platform()}. "
            "If pip found no matching distribution, that package has no build for them: try "
            "Python 3.12. Otherwise check the network and the free disk space."
        )


def set_up(requirement):
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    name = hashlib.sha256(recipe + bytes(ROOT)).hexdigest()[:12]
    stamp = VENV / f".installed-{name}{re.sub('[^a-z]', '', requirement)}"
    if stamp.exists() and succeeds(["-c", "import normlab.api.studies, torch"], quietly=True):
        return
    if stamp.exists() or not succeeds(["-m", "pip", "--version"], quietly=True):
        make_environment()
    install(requirement)
    stamp.touch()


def main():
    if len(sys.argv) != 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    if obstacle():
        sys.exit(obstacle())
    requirement, steps = COMMANDS[sys.argv[1]]
    set_up(requirement)
    say(f"The command is {PYTHON.with_name('normlab')}")
    sys.exit(not all(map(succeeds, steps)))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
