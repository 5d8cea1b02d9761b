"""Prints what our TensorRT calls need of one release's Python bindings and do not find. It needs no GPU.

python trt_bindings.py FOLDER MAJOR    The folder holds `tensorrt_bindings`. Its libraries get empty stand-ins.
"""

import ctypes
import importlib
import os
import subprocess
import sys
from pathlib import Path

# Each name that we or Polygraphy use on our behalf, with the arguments that we pass in order.
USED = """
Builder.create_network(flags) Builder.create_builder_config Builder.create_optimization_profile
Builder.build_serialized_network(network,config) NetworkDefinitionCreationFlag.STRONGLY_TYPED
OnnxParser.__init__(network,logger) OnnxParser.parse_from_file(model) OnnxParser.supports_operator(op_name)
OnnxParser.set_flag(flag) OnnxParser.get_error(index) OnnxParser.num_errors OnnxParserFlag.NATIVE_INSTANCENORM
ParserError.node_name ParserError.desc init_libnvinfer_plugins(logger,namespace) get_plugin_registry
IPluginRegistry.all_creators INetworkDefinition.get_input(index) INetworkDefinition.num_inputs ITensor.is_shape_tensor
IOptimizationProfile.set_shape(input,min,opt,max) IOptimizationProfile.set_shape_input(input,min,opt,max)
IBuilderConfig.set_flag IBuilderConfig.clear_flag IBuilderConfig.set_memory_pool_limit(pool,pool_size)
IBuilderConfig.builder_optimization_level IBuilderConfig.hardware_compatibility_level IBuilderConfig.profiling_verbosity
IBuilderConfig.create_timing_cache IBuilderConfig.set_timing_cache IBuilderConfig.get_timing_cache
BuilderFlag.TF32 BuilderFlag.SPARSE_WEIGHTS BuilderFlag.VERSION_COMPATIBLE HardwareCompatibilityLevel.AMPERE_PLUS
MemoryPoolType.WORKSPACE ProfilingVerbosity.DETAILED Logger.WARNING Runtime.__init__(logger)
Runtime.engine_host_code_allowed Runtime.deserialize_cuda_engine(serialized_engine)
ICudaEngine.create_execution_context ICudaEngine.create_engine_inspector ICudaEngine.num_io_tensors
ICudaEngine.get_tensor_name(index) ICudaEngine.get_tensor_dtype(name) ICudaEngine.get_tensor_location(name)
TensorLocation.HOST EngineInspector.get_engine_information(format) LayerInformationFormat.JSON
IExecutionContext.active_optimization_profile IExecutionContext.set_input_shape(name,shape)
IExecutionContext.set_optimization_profile_async(profile_index,stream_handle) IExecutionContext.get_tensor_shape(name)
IExecutionContext.set_tensor_address(name,memory) IExecutionContext.set_output_allocator(name,output_allocator)
IExecutionContext.execute_async_v3(stream_handle) IOutputAllocator DataType.FLOAT DataType.HALF DataType.INT64
IProfiler IExecutionContext.profiler
"""
SYMBOLS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL getPluginRegistry
createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion
initLibNvInferPlugins"""


def missing(trt):
    for entry in USED.split():
        path, _, arguments = entry.rstrip(")").partition("(")
        found = trt
        for part in path.split("."):
            found = getattr(found, part, None)
        signatures = [line for line in str(found.__doc__).split("\n") if f"{part}(" in line]
        places = [[line.find(f"{name}: ") for name in arguments.split(",")] for line in signatures]
        if found is None or (arguments and not any(min(at) >= 0 and at == sorted(at) for at in places)):
            yield f"{entry}: {signatures}"


if __name__ == "__main__":
    source = "".join(f"long {name}() {{ return 0; }}" for name in SYMBOLS.split())
    for name in (f"lib{part}.so.{sys.argv[2]}" for part in ("nvinfer", "nvinfer_plugin", "nvonnxparser")):
        library = Path(sys.argv[1], name)
        subprocess.run(
            ["gcc", "-shared", "-xc", "-", f"-Wl,-soname,{name}", "-o", library], input=source.encode(), check=True
        )
        ctypes.CDLL(library, os.RTLD_GLOBAL)
    sys.path.insert(0, str(Path(sys.argv[1], "tensorrt_bindings")))
    print(*missing(importlib.import_module("tensorrt")), sep="\n", end="")
