"""The outside truth is plain Python: each piece of a script must print the same in a probe."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import posix_only, saved

from normlab.studies.script.sandbox import Sandbox

OPENING = """
import bz2, glob, os, shutil, sqlite3, subprocess, tempfile
from pathlib import Path
def show():
    for path in sorted(map(Path, glob.glob("**", recursive=True))):
        print(path, path.is_file() and path.read_bytes()[:20])
    print(sorted((top, sorted(files)) for top, _, files in os.walk(".")))
    print(sorted(Path().rglob("*")))
"""
PIECES = {
    "append": "open('out/old', 'a').write('more')",
    "copy": "Path('out/a').touch(), shutil.copy2('out/a', 'b'), shutil.copytree('out', 'best')",
    "rotate": "os.rename('out/old', 'out/older'), Path('out/old').write_text('new')",
    "folder moved": "os.rename('out', 'kept'), os.mkdir('out'), open('kept/old', 'a').write('!')",
    "move": "Path('a').write_text('a'), shutil.move('a', 'out'), shutil.move('out', 'elsewhere')",
    "start anew": "shutil.rmtree('out'), os.makedirs('out/deep'), Path('out/new').touch()",
    "not empty": "try: os.rmdir('out')\nexcept OSError as error: print(error.errno)",
    "exists": "try: open('out/old', 'x')\nexcept OSError as error: print(error.errno)",
    "no folder": "try: open('none/a', 'w')\nexcept OSError as error: print(error.errno)",
    "new link": "os.symlink(os.path.abspath('out'), 'last'), Path('last/old').write_text('new')",
    "real link": "Path('link/a').write_text('a'), print(Path('link/a').resolve().read_text())",
    "link to a real file": "os.symlink('old', 'out/last'), print(os.readlink('out/last'))",
    "atomic": "os.replace(tempfile.NamedTemporaryFile(dir='out', delete=False).name, 'out/old')",
    "chdir": "os.mkdir('run'), os.chdir('run'), shutil.copy('../out/old', '.'), os.chdir('..')",
    "child": "os.mkdir('a'), shutil.disk_usage('a'), subprocess.run(['true', '/aws'], cwd='a')",
    "compressed": "with bz2.open('out/old', 'wb') as file: file.write(b'x')",
    "database": "sqlite3.connect('file:out/db?mode=rwc', uri=True).execute('create table a (b)')",
    "mapped": "import numpy\nprint(numpy.memmap('out/old')[:2]), numpy.save('a', [1])",
}


def project():
    saved("old", "project/out/old")
    Path("project/link").symlink_to("out")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("project").rglob("*")}


@posix_only
@pytest.mark.parametrize("name", PIECES)
def test_a_script_sees_what_it_would_and_its_files_stay_as_they_were(name, tmp_path):
    command = [sys.executable, "-c", f"{OPENING}\n{PIECES[name]}\nshow()"]
    options = {"cwd": "project", "capture_output": True, "text": True}
    project()
    expected = subprocess.run(command, check=True, **options).stdout
    shutil.rmtree("project"), project(), Path("scratch").mkdir()
    before = contents()
    environment = Sandbox(command, True)._order({}, tmp_path / "scratch")["environment"]
    done = subprocess.run(command, env=environment, **options)
    assert (done.stdout, done.stderr) == (expected, "") and contents() == before
