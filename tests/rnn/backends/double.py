"""Runs a GPU back end on CPU, with a host double in place of its library.

The extension module, its handlers and the Python back end are the real ones.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
import pathlib
import unittest
from unittest import mock

import jax

from jax_ext._src import native
from jax_ext._src.lax_utils.make_prim import make_prim
from jax_ext._src.rnn import primitive
from jax_ext._src.rnn import reference
from jax_ext._src.rnn.backends import gpu
from jax_ext._src.rnn.backends import vendor as vendor_lib
from jax_ext._src.rnn.backends import xla
from tests.helpers import test_util

# Not the default, so that asking the wrong device shows.
PLANNING_DEVICE = 1

_capsule_pointer = ctypes.PYFUNCTYPE(
  ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Double:
  """One vendor's double, and a `rnn` primitive that runs on it."""

  def __init__(self, real, path):
    self._library = ctypes.CDLL(path)
    self._library.DoubleLog.restype = ctypes.c_char_p
    self.module = native.module(real.platform)
    self.vendor = dataclasses.replace(
      real,
      rnn_libraries=(path,),
      runtime_libraries=(path,),
      find_device=lambda platform: PLANNING_DEVICE,
    )
    lend = self._library.DoubleLendStream
    lend.argtypes = ctypes.c_int, ctypes.c_void_p
    lend.restype = ctypes.CFUNCTYPE(None)
    for slot, (target, handler) in enumerate(self.module.handlers().items()):
      lent = lend(slot, _capsule_pointer(handler, None))
      jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(lent), "cpu")
    kernel = gpu.kernel(self.vendor)
    self._primitives = {
      platform: make_prim(
        "rnn",
        reference.rnn,
        kernels=[dataclasses.replace(kernel, platform=platform), xla.KERNEL],
        sharding=primitive._sharding,
      )
      for platform in ("cpu", real.platform)
    }

  def serving(self, platform):
    """Makes the double the only fast back end of `rnn.apply`, on `platform`."""
    return mock.patch.object(primitive, "rnn", self._primitives[platform])

  @contextlib.contextmanager
  def installed(self):
    """Starts with no handles. Ends by checking for leaks and broken rules."""
    self.reopen()
    with self.serving("cpu"):
      yield
    self.module.close()
    assert not (broken := [x for x in self.log() if "broken" in x]), broken
    assert self.live_objects() == 0

  def reopen(self):
    self.reset()
    self.module.open(self.vendor.rnn_libraries, self.vendor.runtime_libraries)
    self.reset()

  def reset(self):
    self._library.DoubleReset()

  def log(self):
    """Returns the calls since `reset`, and notes as `call: note`."""
    return self._library.DoubleLog().decode().splitlines()

  def calls(self):
    """Returns the functions called, without cuda.h's version suffixes."""
    return [x.removesuffix("_v2") for x in self.log() if ":" not in x]

  @contextlib.contextmanager
  def acting_oldest(self):
    """Makes cuDNN's double refuse what the oldest supported release does."""
    self._library.DoubleActOldest(True)
    self.reopen()
    vendor_lib._plan.cache_clear()
    try:
      yield
    finally:
      self._library.DoubleActOldest(False)
      vendor_lib._plan.cache_clear()

  def fail_call(self, index):
    self._library.DoubleFailCall(index)

  def live_objects(self):
    return self._library.DoubleLiveObjects()


@functools.cache
def of(vendor):
  """Returns the double of `vendor`, or skips the test if it cannot be had."""
  path = pathlib.Path(__file__).parent / f"doubles/lib{vendor.name}_double.so"
  if "TEST_SRCDIR" not in os.environ and not path.exists():
    raise unittest.SkipTest("only Bazel builds the doubles")
  if test_util.platform() != "cpu":
    raise unittest.SkipTest("it would displace the real library")
  return Double(vendor, str(path))
