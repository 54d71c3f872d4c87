"""The order of the calls to CuPy, and what becomes of its errors. CuPy itself is a mock here."""

import importlib
import sys
from unittest import mock

import pytest

import motune
from motune.backends.cuda.indexing import LastWriters


class DriverError(RuntimeError):
    pass


@pytest.fixture
def cupy(monkeypatch):
    made = mock.MagicMock()
    made.cuda.runtime.getDeviceProperties.return_value = {"major": 9}
    made.cuda.driver.CUDADriverError = made.cuda.runtime.CUDARuntimeError = DriverError
    for name, module in {"cupy": made, "cupy.cuda": made.cuda, "cuda": made, "cuda.pathfinder": made}.items():
        monkeypatch.setitem(sys.modules, name, module)
    return made


@pytest.fixture
def device(cupy):
    spec = importlib.util.find_spec("motune.backends.cuda.cupy_device")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.CupyDevice()


@pytest.mark.parametrize(
    "call", ["function.Module().load", "function.Module().get_function()", "get_current_stream().synchronize"]
)
def test_an_error_of_the_gpu_is_one_of_ours(cupy, device, call):
    cupy.cuda.configure_mock(**{f"{call.replace('()', '.return_value')}.side_effect": DriverError("CUDA_ERROR_X")})
    with pytest.raises(motune.MotuneError, match=r"the GPU reports an error \(CUDA_ERROR_X\)"), device.in_use():
        device.launch(LastWriters(), 1, [0] * 4)


def test_a_capture_ends_and_restores_the_caller_s_stream_even_if_it_fails(cupy, device):
    cupy.cuda.reset_mock()
    with pytest.raises(ZeroDivisionError):
        device.record(lambda: 1 / 0)
    current, stream = mock.call.get_current_stream(), mock.call.Stream(non_blocking=True)
    assert cupy.cuda.mock_calls == [
        *(current, stream),
        *(stream.use(), stream.begin_capture(), stream.end_capture(), current.use()),
    ]


def test_an_array_that_cannot_be_borrowed_is_an_error(cupy, device):
    with pytest.raises(motune.MotuneError, match="an array is on GPU"):
        device.borrow(object())
    cupy.from_dlpack.side_effect = BufferError("it requires a gradient")
    with pytest.raises(motune.MotuneError, match=r"through DLPack \(it requires a gradient\)"):
        device.borrow(object())
