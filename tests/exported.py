"""Launches an exported kernel from its files alone, as docs/export.md says, without Cubelet."""

import ctypes
import json
import math
import struct

import numpy as np

CODES = {"i32": "<i", "u32": "<I", "i64": "<q", "u64": "<Q", "f32": "<f", "f64": "<d"}
NUMPY = {**CODES, "index": "<i", "f16": "<e", "u8": "B", "i8": "b", "bool": "?"}


class Fault(Exception):
    pass


def root(x):
    while x.base is not None:
        x = x.base
    return x


class Launch:
    """Each tensor is a view of a NumPy array of its own, which is copied whole."""

    def __init__(self, path, extents, **values):
        self.folder, self.kernel = path.parent, json.loads(path.read_text())
        self.extents, self.values = extents, values
        self.record = np.zeros(self.kernel["fault_record_bytes"] // 4 + 1, "u4")
        self.memories = {"fault_record": self.record}
        self.memories |= {t["name"]: root(values[t["name"]]) for t in self.kernel["tensors"]}
        if self.kernel["tables"]:
            self.memories["tables"] = np.fromfile(self.folder / self.kernel["tables"], "u1")
        self.code = (self.folder / self.kernel["code"]).read_text()

    @property
    def workgroups(self):
        how, extents = self.kernel["launch"], self.extents
        if how["form"] == "cubes":
            return math.prod(extents)
        columns = extents[-1] if how["by_rows"] else math.prod(extents)
        threads = math.prod(extents) // columns * -(-columns // how["width"])
        return -(-threads // how["threads"])

    def memory_of(self, field):
        return field.get("argument") or field["role"].replace("claim", "record")

    def arguments(self, starts):
        """`starts` has the address of each memory."""
        packed = bytearray(self.kernel["argument_bytes"])
        for field in self.kernel["fields"]:
            x, axis = self.values.get(field.get("argument")), field.get("axis")
            match field["role"]:
                case "address":
                    value = starts[field["argument"]] + x.ctypes.data - root(x).ctypes.data
                case "fault_claim":
                    value = starts["fault_record"] + self.kernel["fault_record_bytes"]
                case "fault_record" | "tables":
                    value = starts.get(field["role"], 0)
                case "shape":
                    value = x.shape[axis]
                case "stride":
                    value = x.strides[axis] // x.itemsize
                case "number":
                    value = field["value"] if x is None else x
                case "extent":
                    value = self.extents[axis]
                case role:
                    value = self.workgroups if role in ("cubes", "columns") else 0
            struct.pack_into(CODES.get(field["type"], "<Q"), packed, field["offset"], value)
        return bytes(packed)

    def raise_fault(self):
        if self.record[0]:
            fault = self.kernel["faults"][self.record[0] - 1]
            values = [
                self.record[each["words"]].view(NUMPY[each["type"]])[0].item()
                for each in fault["values"]
            ]
            raise Fault(fault["message"].format(*values))

    def on_webgpu(self):
        import wgpu

        device, usage = wgpu.utils.get_default_device(), wgpu.BufferUsage
        buffers = {
            name: device.create_buffer_with_data(data=x, usage=usage.STORAGE | usage.COPY_SRC)
            for name, x in self.memories.items()
        }
        arguments = self.arguments(dict.fromkeys(buffers, 0))
        bound = {
            0: ("uniform", device.create_buffer_with_data(data=arguments, usage=usage.UNIFORM))
        }
        fields = {field["offset"]: field for field in self.kernel["fields"]}
        for each in self.kernel["webgpu"]["bindings"]:
            kind = "storage" if each["written"] else "read-only-storage"
            bound[each["binding"]] = kind, buffers[self.memory_of(fields[each["field_offset"]])]
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": k, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for k, (kind, _) in bound.items()
            ]
        )
        entries = [{"binding": k, "resource": {"buffer": x}} for k, (_, x) in bound.items()]
        module = device.create_shader_module(code=self.code)
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": self.kernel["entry"]},
        )
        work = (encoder := device.create_command_encoder()).begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
        work.dispatch_workgroups(self.workgroups)
        work.end()
        device.queue.submit([encoder.finish()])
        for name, x in self.memories.items():
            x.flat = np.frombuffer(device.queue.read_buffer(buffers[name]), x.dtype)
        self.raise_fault()

    def on_cuda(self):
        from cuda.bindings import driver, nvrtc

        def ok(result):
            assert not result[0], result
            return result[-1]

        details = self.kernel["cuda"]
        options = [each.encode() for each in details["options"]]
        program = ok(nvrtc.nvrtcCreateProgram(self.code.encode(), b"kernel.cu", 0, [], []))
        ok(nvrtc.nvrtcCompileProgram(program, len(options), options))
        cubin = bytearray(ok(nvrtc.nvrtcGetCUBINSize(program)))
        ok(nvrtc.nvrtcGetCUBIN(program, cubin))
        ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(0))))
        module = ok(driver.cuModuleLoadData(bytes(cubin)))
        function = ok(driver.cuModuleGetFunction(module, self.kernel["entry"].encode()))
        starts = {name: int(ok(driver.cuMemAlloc(x.nbytes))) for name, x in self.memories.items()}
        for name, x in self.memories.items():
            ok(driver.cuMemcpyHtoDAsync(starts[name], x.ctypes.data, x.nbytes, 1))
        pointers = (ctypes.c_char_p * 1)(self.arguments(starts))
        config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.gridDimX, config.blockDimX = self.workgroups, details["block_size"]
        config.sharedMemBytes, config.hStream = details["shared_bytes"], 1
        ok(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))
        for name, x in self.memories.items():
            ok(driver.cuMemcpyDtoHAsync(x.ctypes.data, starts[name], x.nbytes, 1))
            ok(driver.cuStreamSynchronize(1))
            ok(driver.cuMemFree(starts[name]))
        ok(driver.cuCtxPopCurrent())
        self.raise_fault()
