"""Takes Debian's Linux 6.12 apart: the selftests' source, their tools, and a kernel to run them."""

import lzma
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

Word = str | Path

NEED = Path(__file__).resolve().parents[2] / "scripts/need"
BUILD_TOOLS = [
    "gcc", "libc6-dev", "make", "pkg-config", "libelf-dev", "zlib1g-dev", "clang-19", "pahole",
    "xz-utils", "iproute2", "iputils-ping",
]  # fmt: skip
MODULES = [
    "veth", "dummy", "tun", "vrf", "sch_ingress", "sch_fq", "sch_fq_codel", "cls_bpf", "tcp_dctcp",
    "tls",
]  # fmt: skip

# Each is a file of the suite, a piece of it, and what that becomes.
EDITS = [
    # A test that crashes or hangs must not take the others with it.
    (
        "test_progs.c",
        "run_one_test(i);\n\t}\n\n\tif (env.get_test_cnt)",
        "if (fork_for_test(test->test_name)) { run_one_test(i); exit(0); }}if (env.get_test_cnt)",
    ),
    # Nothing is promised of a program that does not load, nor of a loader without capabilities.
    (
        "test_loader.c",
        "!test__start_subtest(subspec->name)",
        "unpriv || subspec->expect_failure || !test__start_subtest(subspec->name)",
    ),
]
# These spell out instructions or the verifier's log. Without them a case still loads and runs.
IGNORED_ANNOTATIONS = ["__msg", "__xlated", "__jited", "__log_level"]


def call(*command: Word, cwd: Path | None = None) -> str:
    """What the command prints. If it fails, so does this program."""
    ended = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if ended.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{ended.stdout[-4000:]}{ended.stderr[-4000:]}")
    return ended.stdout


class Linux:
    """Where the parts lie."""

    def __init__(self, folder: Path) -> None:
        self.root, self.source = folder / "packages", folder / "linux"
        self.tools = self.source / "tools"
        self.selftests = self.tools / "testing/selftests/bpf"
        self.bootstrap = folder / "bpftool/bootstrap"
        self.bpftool, self.include = self.bootstrap / "bpftool", self.bootstrap / "libbpf/include"
        self.guest_files = folder / "guest-files"

    @property
    def headers(self) -> Path:
        return next(self.root.glob("usr/src/linux-headers-*-amd64"))

    @property
    def generated(self) -> Path:
        return self.headers / "include/generated"

    @property
    def image(self) -> Path:
        return next(self.root.glob("boot/vmlinuz-*"))

    def libbpf_objects(self) -> list[Path]:
        """One for each source: in the archive they are joined, and calls cannot be wrapped."""
        objects = self.bootstrap.glob("libbpf/staticobjs/*.o")
        return sorted(path for path in objects if path.name != "libbpf-in.o")

    def download(self) -> None:
        depends = call("apt-cache", "depends", "linux-image-6.12-cloud-amd64")
        release = re.findall(r"linux-image-(6\.12\.\S+)-cloud-amd64", depends)[0]
        names = [
            "linux-source-6.12",
            f"linux-image-{release}-cloud-amd64",
            f"linux-headers-{release}-cloud-amd64",
            f"linux-headers-{release}-common",
            f"linux-kbuild-{release}",
        ]
        call("apt-get", "download", "-qq", *names, cwd=self.root)
        for package in self.root.glob("*.deb"):
            call("dpkg-deb", "-x", package, self.root)
            package.unlink()

    def unpack_source(self) -> None:
        parts = ["tools", "include", "scripts", "kernel/bpf", "arch/x86/include"]
        call(
            "tar", "-xf", self.root / "usr/src/linux-source-6.12.tar.xz", "-C", self.source,
            "--strip-components=1", *(f"linux-source-6.12/{part}" for part in parts),
        )  # fmt: skip
        for name, old, new in EDITS:
            text = (self.selftests / name).read_text()
            if text.count(old) != 1:
                sys.exit(f"{name} has changed: it does not hold `{old.strip()}` once")
            (self.selftests / name).write_text(text.replace(old, new))
        with (self.selftests / "progs/bpf_misc.h").open("a") as header:
            header.writelines(f"#undef {it}\n#define {it}(...)\n" for it in IGNORED_ANNOTATIONS)

    def build_tools(self) -> None:
        call(
            "make", f"-j{os.cpu_count()}", "-C", self.tools / "bpf/bpftool", "bootstrap",
            f"OUTPUT={self.bootstrap.parent}/", "EXTRA_CFLAGS=-O1", "FEATURE_TESTS=",
        )  # fmt: skip
        types = call(self.bpftool, "btf", "dump", "file", self.headers / "vmlinux", "format", "c")
        (self.include / "vmlinux.h").write_text(types)

    def collect_guest_files(self) -> None:
        common = next(self.root.glob("usr/src/linux-headers-*-common"))
        # The package's Makefile includes this one by the path at which it would be installed.
        (self.headers / "Makefile").write_text(f"include {common}/Makefile\n")
        module = self.selftests / "bpf_testmod"
        call("make", "-C", self.headers, f"M={module}", "modules")
        call("strip", "-g", module / "bpf_testmod.ko", "-o", self.guest_files / "bpf_testmod.ko")
        # libbpf reads the kernel's configuration for `__kconfig` variables.
        shutil.copy(next(self.root.glob("boot/config-*")), self.guest_files / "config")

        packed = {
            path.name.removesuffix(".ko.xz").replace("-", "_"): path
            for path in self.root.glob("**/modules/*/kernel/**/*.ko.xz")
        }
        order: list[str] = []

        def add(name: str) -> None:
            if name in packed and name not in order:
                code = lzma.decompress(packed[name].read_bytes())
                for needed in re.findall(rb"\0depends=([^\0]*)", code)[0].decode().split(","):
                    add(needed.replace("-", "_"))
                (self.guest_files / f"{name}.ko").write_bytes(code)
                order.append(name)

        for name in MODULES:
            add(name)
        (self.guest_files / "modules").write_text("".join(f"{name}.ko\n" for name in order))


def prepare(folder: Path) -> Linux:
    """Takes each step that has not yet run to its end in `folder`."""
    linux = Linux(folder)
    call(NEED, *BUILD_TOOLS)
    steps: list[tuple[Path, Callable[[], None]]] = [
        (linux.root, linux.download),
        (linux.source, linux.unpack_source),
        (linux.bootstrap.parent, linux.build_tools),
        (linux.guest_files, linux.collect_guest_files),
    ]
    for output, step in steps:
        done = output.with_suffix(".done")
        if not done.exists():
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir(parents=True)
            step()
            done.touch()
    return linux
