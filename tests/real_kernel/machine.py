"""A throwaway QEMU machine with Debian's kernel, so that a test can set off a real OOM killer.

The guest has no network. It sees this machine's files read-only, and so runs the same Python and the
same checkout. It is emulated, which needs no privileges and leaves this machine's cgroups alone.

`python -m tests.real_kernel.machine` downloads the kernel and busybox, once.
"""

import lzma
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

CACHE = Path(sys.prefix) / "real-kernel"  # in the virtual environment
KERNEL, BASE_FILES = CACHE / "vmlinuz", CACHE / "files"
QEMU = "qemu-system-x86_64"
# With what they depend on, these let the guest mount folders of this machine.
MODULES = ("virtio_pci", "9pnet_virtio", "9p")
MEMORY_MIB = 768  # far above any cgroup's limit, so that the machine itself never runs out
PATIENCE_SECONDS = 1500


class Result(NamedTuple):
    status: int  # as a shell gives it: 137 after SIGKILL
    output: str  # standard output and error


def why_unavailable():
    if platform.machine() != "x86_64":
        return "the guest runs this machine's Python, and its kernel is for x86-64"
    if not shutil.which(QEMU):
        return "QEMU is not installed: apt-get install qemu-system-x86"
    if not KERNEL.exists():
        return "the guest's kernel has not been downloaded: python -m tests.real_kernel.machine"
    return None


def run_commands(folder, commands, cgroup, limit_mib):
    """Boots, runs the named shell commands one after another in `folder`, and gives their results.

    A command that begins with `limited` runs in a memory cgroup: `v1`, `v2`, or `v2_group`, whose
    processes are all killed at once. `folder` is all that the guest can write to.
    """
    script = "".join(
        f"({command}) >{name}.output 2>&1; echo $? >{name}.status\n"
        for name, command in commands.items()
    )
    (folder / "commands.sh").write_text(script)
    with tempfile.TemporaryDirectory() as scratch:
        # The kernel hands the options that it does not know to init, as variables.
        options = f"console=ttyS0 edd=off quiet panic=-1 CGROUP={cgroup} LIMIT_MIB={limit_mib}"
        arguments = f"""
            -accel tcg -cpu max -m {MEMORY_MIB} -nodefaults -nic none -display none -no-reboot
            -serial file:console.log -append {shlex.quote(options)}
            -kernel {shlex.quote(str(KERNEL))} -initrd {shlex.quote(str(_initramfs(Path(scratch))))}
            -virtfs local,mount_tag=host,path=/,readonly=on,security_model=none,multidevs=remap
            -virtfs local,mount_tag=work,path=.,security_model=none
        """
        command = [QEMU, *shlex.split(arguments)]
        # Linux shares the CPU among sessions, so with one of its own other tests cannot starve it.
        subprocess.run(
            command, cwd=folder, check=True, timeout=PATIENCE_SECONDS, start_new_session=True
        )
    return {name: _result(folder, name) for name in commands}


def _result(folder, name):
    status = folder / f"{name}.status"
    assert status.exists(), f"the guest did not run {name}:\n{(folder / 'console.log').read_text()}"
    return Result(int(status.read_text()), (folder / f"{name}.output").read_text())


def _initramfs(scratch):
    root = shutil.copytree(BASE_FILES, scratch / "root")
    for source, name in (("init.sh", "init"), ("limited.sh", "limited")):
        Path(shutil.copy(Path(__file__).with_name(source), root / name)).chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    pack = [root / "busybox", "cpio", "-o", "-H", "newc", "-F", scratch / "initramfs"]
    subprocess.run(pack, input=names, text=True, cwd=root, check=True, capture_output=True)
    return scratch / "initramfs"


def download():
    """The packages are only unpacked, so this machine's own kernel stays as it is."""
    needs = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    packages = [re.search(r"Depends: (linux-image-\S+)", needs)[1], "busybox-static"]
    shutil.rmtree(CACHE, ignore_errors=True)
    BASE_FILES.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        unpacked = Path(scratch)
        subprocess.run(["apt-get", "download", "-q", *packages], cwd=unpacked, check=True)
        for package in list(unpacked.glob("*.deb")):
            subprocess.run(["dpkg-deb", "--extract", package, unpacked], check=True)
        shutil.copy(next(unpacked.glob("**/bin/busybox")), BASE_FILES)
        for number, (name, code) in enumerate(_in_load_order(unpacked, MODULES).items()):
            (BASE_FILES / f"{number:02}-{name}.ko").write_bytes(code)
        next(unpacked.glob("boot/vmlinuz-*")).rename(KERNEL)  # last, since it marks the cache whole


def _in_load_order(unpacked, names):
    """Each module's code by name, after those that it needs. One that has no file is built in."""
    modules = {}
    for name in names:
        for path in unpacked.rglob(f"{name}.ko*"):
            code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            needed = re.findall(r"[\w-]+", re.search(rb"\0depends=([^\0]*)", code)[1].decode())
            modules |= _in_load_order(unpacked, needed) | {name: code}
    return modules


if __name__ == "__main__" and not KERNEL.exists():
    download()
