from optimizer.core.system import libraries


def test_library_names_of_linux_and_windows_are_read():
    found = libraries.identify(
        ["cudart64_12.dll", "cudnn64_8.dll", "libnvinfer.so.10", "libnvinfer.so.10.3.0", "x.dll"]
    )
    assert found == {"CUDA": ["12"], "cuDNN": ["8"], "TensorRT": ["10.3.0"]}
    assert ["cuDNN 9" in problem for problem in libraries.conflicts(found, "12.4", "12")] == [True]
    assert "Update the driver" in libraries.conflicts({"CUDA": ["13"], "cuDNN": ["9"]}, "12.4", "13")[0]
