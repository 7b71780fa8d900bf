"""Inspects compiled kernels with cuobjdump: nothing that could change a bit, and the instructions that they are for.

python3 scripts/cuda_scan.py FATBIN            # lists what is wrong, and exits 1 if anything is
python3 scripts/cuda_scan.py FATBIN --table    # prints what each kernel takes of one H100 multiprocessor
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TARGETS = ("sm_80", "sm_90a", "sm_100", "sm_120")
HOPPER = "sm_90a"

FORBIDDEN_PTX = {
    "an approximate instruction": r"\b\w+\.(approx|full)\b\S*",
    "an instruction that flushes subnormals": r"\S*\.ftz\b\S*",
    "a float atomic": r"\b(atom|red)\.\S*\.(b?f16|b?f16x2|f32|f64)\b",
    # Without a rounding mode, ptxas is free to fuse these.
    "arithmetic that may be contracted": r"\b(add|sub|mul|mad)\.f(32|64)\b",
}
# Correctly rounded division and square root are built from MUFU.RCP and MUFU.RSQ, so those two are judged in the PTX.
FORBIDDEN_SASS = {
    "local memory": r"\b(LDL|STL)\b\S*",
    "an approximate instruction": r"\bMUFU\.(EX2|LG2|SIN|COS|TANH|SQRT)\b",
}

WIDE_LOAD, ASYNC_COPY, MMA = r"LDG\.E\S*\.128", r"LDGSTS\S*\.128", r"HMMA\.16816\.F32\.BF16"
WGMMA, BULK_COPY, BARRIER_WAIT = r"HGMMA\.64x\d+x16\.F32\.BF16", r"UTMALDG\.", r"SYNCS\.PHASECHK\S*\.TRYWAIT"
INTEGER_MMA, INTEGER_WGMMA = r"IMMA\.16832\.S8\.S8", r"IGMMA\.64x\d+x32\.S8\.S8"
# Kernels by name, and what each must hold.
REQUIRED_SASS = {
    # Where ptxas serialises wgmmas, it waits for each, and no wait leaves a group running.
    r"(matmul|experts)_wgmma.*": [WGMMA, BULK_COPY + "3D", BARRIER_WAIT, r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1"],
    r"matmul_wgmma.*": [BULK_COPY + "2D", r"STG\.E\.128"],
    r"matmul_wgmma_256x.*": [BULK_COPY + r"3D\.MULTICAST", "UCGABAR_WAIT"],
    r"experts_wgmma.*": [ASYNC_COPY, r"ARRIVES\.LDGSTSBAR"],
    r"prefill_wgmma.*": [WGMMA, WGMMA + r".*\.tnspB", BULK_COPY + "2D", BARRIER_WAIT, "USETMAXREG"],
    r"integer_wgmma.*": [INTEGER_WGMMA, "UBLKCP", ASYNC_COPY, BARRIER_WAIT, "USETMAXREG", r"STG\.E\.128"],
    r"matmul_imma.*": [INTEGER_MMA, r"STG\.E\.128"],
    r"matmul_imma_(rotated|blocks).*": [r"LDSM\.16\.M88\.4", ASYNC_COPY],
    r"matmul_imma_8x16|matmul_mxfp4_[14]|matmul_mma_mxfp4.*": [r"CCTL\.E\.PF2"],
    r"matmul_mma.*": [MMA, r"LDSM\.16\.M88\.4", ASYNC_COPY, r"STG\.E\.128"],
    r"(prefill|decode)_mma.*": [MMA, r"LDSM\.16\.M88\.4", r"LDSM\.16\.MT88\.4", ASYNC_COPY, "SHFL"],
    r"(prefill|decode)_imma.*": [INTEGER_MMA, r"IMMA\.16832\.U8\.S8", r"LDSM\.16\.M88\.4", ASYNC_COPY],
    r"(prefill|decode|attend_long)_(bf16|f32)": [ASYNC_COPY, r"LDS\.128", "FFMA", "SHFL"],
    r"matmul_(bf16|f32|mxfp4)_.*": [WIDE_LOAD, "FFMA", r"LDS\.128", r"STG\.E\.128"],
    r"sum_.*|best_of_parts|.*_norm|sample|route": [WIDE_LOAD, "SHFL"],
    r"softmax|activate|copy_rows|embed|mix_experts": [WIDE_LOAD, r"STG\.E\.128"],
}

# One H100 multiprocessor. Registers are given out by the warp, in units, from four separate files.
WARP, MOST_WARPS, MOST_BLOCKS = 32, 64, 32
REGISTER_FILES, REGISTERS_IN_FILE, REGISTER_UNIT = 4, 16384, 256
SHARED_BYTES, RESERVED_SHARED_BYTES = 228 * 1024, 1024


@dataclass
class Module:
    """A fatbin, as cuobjdump shows it."""

    path: Path

    def dump(self, option: str, target: str) -> str:
        command = ["cuobjdump", option, "--gpu-architecture", target, str(self.path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def ptx(self, target: str) -> dict[str, str]:
        return by_name(r"\.entry (\w+)", self.dump("--dump-ptx", target))

    def sass(self, target: str) -> dict[str, str]:
        return by_name(r"Function : (\w+)", self.dump("--dump-sass", target))

    def registers(self) -> dict[str, int]:
        found = re.findall(r"Function (\w+):\s+REG:(\d+)", self.dump("--dump-resource-usage", HOPPER))
        return {name: int(count) for name, count in found}


def by_name(heading: str, text: str) -> dict[str, str]:
    """Cuts `text` at each heading. What comes before the first is kept too, since it may hold functions."""
    first, *rest = re.split(heading, text)
    return {"(before the kernels)": first} | dict(zip(rest[::2], rest[1::2], strict=True))


def forbidden(rules: dict[str, str], target: str, kernels: dict[str, str]) -> Iterator[str]:
    for name, code in kernels.items():
        for what, pattern in rules.items():
            if found := re.search(pattern, code):
                yield f"{name} ({target}) has {what}: {found[0]}"


def wgmma_problems(module: Module, kernels: dict[str, str]) -> Iterator[str]:
    registers, ptx = module.registers(), module.ptx(HOPPER)
    for name, code in kernels.items():
        # `gsb0` marks the last wgmma before a wait.
        # Sums of blocks are scaled after every wgmma, so that kernel is meant to wait.
        wgmmas = [] if "wgmma_blocks" in name else re.findall(r"[HI]GMMA\..*", code)
        if wgmmas and all("gsb0" in line for line in wgmmas):
            yield f"{name} waits for each wgmma before it starts the next"
        if "MULTICAST" in code and ".reqnctapercluster 2" not in ptx[name]:
            yield f"{name} multicasts, but doesn't run in clusters"
        # The first warpgroup gives registers back. The others wait for ever if they ask for more than that.
        kept, asked = (re.search(rf"USETMAXREG\.{verb}\S* .*?0x(\w+)", code) for verb in ("DEALLOC", "TRY_ALLOC"))
        if asked and (threads := re.search(r"\.maxntid (\d+)", ptx[name])):
            at_start, takers = registers[name], int(threads[1]) // (4 * WARP) - 1
            given = at_start - int(kept[1], 16) if kept else 0
            if takers * (int(asked[1], 16) - at_start) > given:
                yield f"{name} asks for more registers than its block has"


def problems(module: Module) -> Iterator[str]:
    for target in ("sm_80", HOPPER):
        kernels = module.ptx(target)
        if len(kernels) == 1:
            yield f"there is no PTX for {target}"
        yield from forbidden(FORBIDDEN_PTX, f"{target} PTX", kernels)
    with ThreadPoolExecutor() as pool:
        listings = list(pool.map(module.sass, TARGETS))
    for target, kernels in zip(TARGETS, listings, strict=True):
        if len(kernels) == 1:
            yield f"there is no machine code for {target}"
        yield from forbidden(FORBIDDEN_SASS, target, kernels)
        if target == HOPPER:
            yield from wgmma_problems(module, kernels)
        for name, code in kernels.items():
            if "HMMA" in code and name != "probe" and "_mma_" not in name:
                yield f"{name} ({target}) uses tensor cores in the portable profile"
            # ACQBULK is the wait of an early launch. ptxas is free to move a read-only load above it.
            if target == HOPPER and re.search(r"\b(LDG|STG|LDGSTS)\.", code.partition("ACQBULK")[0]):
                yield f"{name} ({target}) touches global memory before its wait"
            for names, patterns in REQUIRED_SASS.items():
                if re.fullmatch(names, name):
                    yield from (f"{name} ({target}) lacks {p}" for p in patterns if not re.search(p, code))


def resident_blocks(threads: int, registers: int, shared_bytes: int) -> int:
    warps = threads // WARP
    registers_of_warp = -(-registers * WARP // REGISTER_UNIT) * REGISTER_UNIT
    by_registers = REGISTER_FILES * (REGISTERS_IN_FILE // registers_of_warp) // warps
    return min(MOST_BLOCKS, MOST_WARPS // warps, by_registers, SHARED_BYTES // (shared_bytes + RESERVED_SHARED_BYTES))


def table(module: Module) -> Iterator[str]:
    registers = module.registers()
    yield "| Kernel | Threads | Registers | Shared KiB | Blocks | Occupancy | KiB in flight |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for name, initialiser in re.findall(r"(\w+)_geometry\[\d+\] = \{(.*?)\}", module.dump("--dump-ptx", HOPPER)):
        geometry = bytes(map(int, initialiser.split(",")))
        threads, shared, _, _, _, in_flight = (int.from_bytes(geometry[i : i + 4], "little") for i in range(0, 24, 4))
        blocks = resident_blocks(threads, registers[name], shared)
        occupancy = f"{blocks * threads / WARP / MOST_WARPS:.0%}"
        cells = [threads, registers[name], round(shared / 1024), blocks, occupancy, blocks * in_flight // 1024 or ""]
        yield f"| `{name}` | {' | '.join(map(str, cells))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fatbin", type=Path)
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    lines = list((table if args.table else problems)(Module(args.fatbin)))
    for line in lines:
        print(line)
    return 1 if lines and not args.table else 0


if __name__ == "__main__":
    sys.exit(main())
