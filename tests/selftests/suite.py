"""Builds Linux's BPF selftests from Debian's packages, in a folder that serves as a cache.

The suite's own Makefile builds everything in four flavours and puts each object's bytes into the
runner. Here only what the chosen tests use is built, and skeletons read their object from a file,
so that another optimizer costs little more than a link.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import packages
from packages import Word, call

HERE = Path(__file__).resolve().parent
RUNNER_SOURCES = [
    "btf_helpers", "cap_helpers", "cgroup_helpers", "disasm", "disasm_helpers",
    "jit_disasm_helpers", "json_writer", "netlink_helpers", "network_helpers", "test_loader",
    "testing_helpers", "trace_helpers", "unpriv_helpers", "xsk",
]  # fmt: skip


def read_list(name: str) -> dict[str, str]:
    """A file's patterns, each with its reason: the comment that heads its paragraph."""
    reasons = {}
    for paragraph in (HERE / name).read_text().split("\n\n"):
        lines = paragraph.splitlines()
        reason = " ".join(line[1:].strip() for line in lines if line.startswith("#"))
        for pattern in (line for line in lines if not line.startswith("#")):
            if not reason:
                sys.exit(f"{name}: {pattern} is listed without a reason")
            reasons[pattern] = reason
    return reasons


def is_listed(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def in_parallel(work: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(work, sorted(names)))


def compile_once(output: Path, *command: Word) -> bool:
    """Whether `output` could be built. A compiler's complaint is kept beside it, as `.log`."""
    log, partial = output.with_suffix(".log"), output.with_suffix(".partial")
    if not output.exists() and not log.exists():
        ended = subprocess.run([*command, "-o", partial], capture_output=True, check=False)
        if ended.returncode == 0:
            partial.rename(output)
        elif ended.returncode == 1:
            log.write_bytes(ended.stderr)
        else:
            sys.exit(f"{command[0]} ended with {ended.returncode} on {output.name}")
    return output.exists()


class Suite:
    """The chosen files of `prog_tests/`, and the objects that they load."""

    def __init__(self, folder: Path, chosen: list[str]) -> None:
        self.folder = folder
        self.linux = packages.prepare(folder)
        self.source = self.linux.selftests
        self.compiled, self.host = folder / "compiled", folder / "host"
        makefile = (self.source / "Makefile").read_text()
        self.linked = {
            name: [part.removesuffix(".bpf.o") for part in parts.split()]
            for name, parts in re.findall(r"^(\w+)\.skel\.h-deps := (.*)", makefile, re.MULTILINE)
        }
        self.aliasing = re.findall(r"^progs/(\w+)\.c-CFLAGS := -fno-strict", makefile, re.MULTILINE)

        left_out = read_list("left-out.txt")
        texts = {path.stem: path.read_text() for path in self.source.glob("prog_tests/*.c")}
        if unknown := set(chosen) - set(texts):
            sys.exit(f"prog_tests/ has no {', '.join(sorted(unknown))}")
        self.files = {
            name: texts[name]
            for name in chosen or texts
            if re.search(r"skel\.h|\.bpf\.o", texts[name])
            and (chosen or not is_listed(f"prog_tests/{name}.c", left_out))
        }
        # A few files lend a function to others.
        borrowed = re.findall(r"int (\w+\(void\));", "".join(self.files.values()))
        for name, text in texts.items():
            if any(f"\nint {function}\n" in text for function in borrowed):
                self.files[name] = text
        programs = {path.stem for path in self.source.glob("progs/*.c")}
        self.objects = {
            name
            for name in programs & self.mentioned_objects(programs)
            if not is_listed(f"progs/{name}.c", left_out)
        }

    def mentioned_objects(self, programs: set[str]) -> set[str]:
        text = "".join(self.files.values())
        names = set(re.findall(r"([\w-]+)\.(?:l|sub)?skel\.h", text))
        names |= {part for name in names for part in self.linked.get(name, [])}
        names |= set(re.findall(r"([\w-]+)\.bpf\.o", text))
        # Some names are pasted together by a macro.
        for prefix in re.findall(r'"(\w+_)"\s*#', text):
            names |= {name for name in programs if name.startswith(prefix)}
        return names

    def skeletons(self, kind: str, files: Iterable[str]) -> set[str]:
        text = "".join(self.files[name] for name in files)
        return set(re.findall(rf"([\w-]+)\.{kind}\.h", text))

    def build(self) -> None:
        """Compiles all that does not depend on the optimizer, and drops what does not compile."""
        self.compiled.mkdir(exist_ok=True)
        self.host.mkdir(exist_ok=True)
        in_parallel(self.compile_object, self.objects)
        self.objects = {name for name in self.objects if self.bpf_object(name).exists()}
        original = self.folder / "original"
        self.install(original, shutil.copyfile)
        for kind in ["skel", "subskel"]:
            self.write_skeletons(kind, original, self.host)
        in_parallel(self.compile_helper, RUNNER_SOURCES)
        if broken := self.compile_tests(original):
            print(f"Left out, since they do not compile: {' '.join(broken)}")
        self.files = {name: text for name, text in self.files.items() if name not in broken}

    def tests(self) -> list[str]:
        text, left_out = "".join(self.files.values()), read_list("left-out.txt")
        names = re.findall(r"^void (?:serial_)?test_(\w+)\((?:void)?\)", text, re.MULTILINE)
        return sorted(name for name in set(names) if not is_listed(name, left_out))

    def bpf_object(self, name: str) -> Path:
        return self.compiled / f"{name}.bpf.o"

    def compile_object(self, name: str) -> None:
        compile_once(
            self.bpf_object(name),
            "clang-19", "--target=bpfel", "-mcpu=v3", "-O2", "-g", "-w",
            "-D__TARGET_ARCH_x86", "-DENABLE_ATOMICS_TESTS",
            *(["-fno-strict-aliasing"] if name in self.aliasing else []),
            f"-I{self.linux.include}", f"-I{self.source}", f"-I{self.linux.tools}/include/uapi",
            "-idirafter", "/usr/include/x86_64-linux-gnu",
            "-c", self.source / f"progs/{name}.c",
        )  # fmt: skip

    def gcc(self, *headers: Path) -> list[Word]:
        tools = self.linux.tools
        folders = [*headers, self.host, self.source, self.linux.include, self.linux.generated]
        folders += [tools / name for name in ["lib", "include", "arch/x86/include", "include/uapi"]]
        flags = ["-w", "-D_GNU_SOURCE", "-DHAVE_GENHDR", "-include", str(HERE / "harness.h")]
        return ["gcc", *flags, *(f"-I{folder}" for folder in folders)]

    def compile_helper(self, name: str) -> None:
        output = self.host / f"{name}.o"
        if not compile_once(output, *self.gcc(), "-O1", "-c", self.source / f"{name}.c"):
            sys.exit(output.with_suffix(".log").read_text())

    def test_object(self, name: str, side: Path) -> Path:
        # A light skeleton holds a program that loads the object, so each side compiles its own.
        return (side / "host" if self.skeletons("lskel", [name]) else self.host) / f"{name}.test.o"

    def compile_tests(self, side: Path) -> list[str]:
        """Returns the files that do not compile."""

        def compile_test(name: str) -> None:
            source = self.source / f"prog_tests/{name}.c"
            compile_once(self.test_object(name, side), *self.gcc(side / "host"), "-c", source)

        in_parallel(compile_test, self.files)
        return sorted(name for name in self.files if not self.test_object(name, side).exists())

    def write_skeletons(self, kind: str, side: Path, headers: Path) -> None:
        def write(name: str) -> None:
            header, source = headers / f"{name}.{kind}.h", side / f"guest/{name}.bpf.o"
            if name in self.linked:
                source = side / f"guest/{name}.linked.o"
            if header.exists() or not source.exists():
                return
            words: list[Word] = ["subskeleton" if kind == "subskel" else "skeleton", source, "name"]
            words += [f"{name}_lskel", "-L"] if kind == "lskel" else [name]
            command: list[Word] = [self.linux.bpftool, "gen", *words]
            ended = subprocess.run(command, capture_output=True, text=True, check=False)
            if ended.returncode != 0:
                # The tests that include it will not compile, and are dealt with as such.
                print(f"No skeleton for the {side.name} {source.name}: {ended.stderr.strip()}")
                return
            text = ended.stdout
            if kind == "skel":
                start = text.index("\tstatic const char data[]")
                end = text.index("\n}\n", start)
                text = f'{text[:start]}\treturn read_object("{source.name}", sz);{text[end:]}'
            header.write_text(text)

        in_parallel(write, self.skeletons(kind, self.files))

    def install(self, side: Path, convert: Callable[[Path, Path], object]) -> None:
        """Fills `side` with the objects, each put through `convert`."""
        guest = side / "guest"
        shutil.rmtree(guest, ignore_errors=True)
        shutil.copytree(self.linux.guest_files, guest)
        (side / "host").mkdir(exist_ok=True)
        files = (self.bpf_object(name).name for name in self.objects)
        in_parallel(lambda file: convert(self.compiled / file, guest / file), files)
        for name, parts in self.linked.items():
            if self.objects.issuperset(parts):
                inputs = [guest / f"{part}.bpf.o" for part in parts]
                call(self.linux.bpftool, "gen", "object", guest / f"{name}.linked.o", *inputs)
        self.write_skeletons("lskel", side, side / "host")

    def link(self, side: Path) -> None:
        """Puts the runner beside the objects of `side`."""
        if broken := self.compile_tests(side):
            sys.exit(f"With the {side.name} skeletons, these do not compile: {' '.join(broken)}")
        (side / "host/prog_tests").mkdir(exist_ok=True)
        table = "".join(f"DEFINE_TEST({name})\n" for name in self.tests())
        (side / "host/prog_tests/tests.h").write_text(table)
        call(
            *self.gcc(side / "host"), "-rdynamic", "-o", side / "guest/test_progs",
            self.source / "test_progs.c", HERE / "harness.c",
            *(self.host / f"{name}.o" for name in RUNNER_SOURCES),
            *(self.test_object(name, side) for name in sorted(self.files)),
            *self.linux.libbpf_objects(),
            "-Wl,--wrap=btf__load_vmlinux_btf,--wrap=btf__free", "-lelf", "-lz", "-lpthread",
        )  # fmt: skip
