"""`on_tier` for an x86 tier that this processor may lack: python -m tests.cpu.on_wider_tier TIER CHECK...

The kernels take that tier's paths, tiles and layouts, but are compiled for this machine's AVX2.
LLVM splits the wide vectors by itself, and each instruction that kernels name has a twin here.
"""

import runpy
import sys

from llvmlite import ir

from refllm import jit

AVX512 = "+avx512f,+avx512bw,+avx512vl,+avx512dq"
FEATURES = {"avx512-vnni": f"{AVX512},+avx512vnni", "avx512": AVX512, "avx-vnni": "+avxvnni"}
HALVES = {"pmaddw.d.512": "pmadd.wd", "pmaddubs.w.512": "pmadd.ub.sw", "pshuf.b.512": "pshuf.b"}
I8, I32 = ir.IntType(8), ir.IntType(32)


def install(tier):
    triple, _, _ = jit.processor()
    jit.processor = lambda: (triple, "emulated", f"+avx2,+fma,+f16c,{FEATURES[tier]}")
    from refllm.backends.cpu.simd import vector

    native, asm = vector.call_intrinsic, ir.IRBuilder.asm

    def in_halves(name, kind, *operands):
        half, count = ir.VectorType(kind.element, kind.count // 2), operands[0].type.count
        results = [
            native(f"llvm.x86.avx2.{name}", half, *(vector.shuffle(x, x, lanes) for x in operands))
            for lanes in (range(count // 2), range(count // 2, count))
        ]
        return vector.shuffle(*results, range(kind.count))

    def vpdpbusd(builder, kind, total, unsigned, signed):
        narrow, wide = (ir.VectorType(element, 4 * kind.count) for element in (I8, I32))
        products = builder.mul(
            builder.zext(builder.bitcast(unsigned, narrow), wide),
            builder.sext(builder.bitcast(signed, narrow), wide),
        )
        for byte in range(4):
            total = builder.add(total, vector.shuffle(products, products, range(byte, wide.count, 4)))
        return total

    def vpermi2var(builder, kind, low, indices, high):
        table, result = vector.shuffle(low, high, range(2 * kind.count)), kind(None)
        for lane in map(I32, range(kind.count)):
            index = builder.and_(builder.extract_element(indices, lane), kind.element(2 * kind.count - 1))
            result = builder.insert_element(result, builder.extract_element(table, index), lane)
        return result

    def call_intrinsic(name, kind, *operands):
        short = name.removeprefix("llvm.x86.avx512.")
        if short == name:
            return native(name, kind, *operands)
        if short in HALVES:
            return in_halves(HALVES[short], kind, *operands)
        twin = {"vpdpbusd": vpdpbusd, "vpermi2var": vpermi2var}[short.partition(".")[0]]
        return twin(vector.BUILDER.get(), kind, *operands)

    def without_pins(builder, kind, text, constraints, arguments, *others):
        """No register here could hold what `pin` is given."""
        is_pin = constraints == "=v,0"
        return arguments[0] if is_pin else asm(builder, kind, text, constraints, arguments, *others)

    vector.call_intrinsic, ir.IRBuilder.asm = call_intrinsic, without_pins


if __name__ == "__main__":
    install(sys.argv[1])
    runpy.run_module("tests.cpu.on_tier", run_name="__main__")
