"""The short examples in tools/examples."""

import contextlib
import io
import re

from absl.testing import parameterized
import jax
import numpy as np

from tests.helpers import test_util
from tools.examples import fused_loss
from tools.examples import recurrent_policy
from tools.examples import stream_torch


def _figures(main, *args):
  """Runs an example, and returns its `name: number` lines."""
  with contextlib.redirect_stdout(io.StringIO()) as output:
    main(*args)
  lines = re.findall(r"(?m)^(.+): (\d[\d.e+-]*)$", output.getvalue())
  return {name: float(value) for name, value in lines}


class FusedLossTest(test_util.TestCase):
  def test_values_and_gradients(self):
    logits = 3 * self.rng.normal(size=(5, 33))
    labels = np.int32([0, 32, 7, 7, 16])

    def exact(logits):
      p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
      target = 0.9 * np.eye(33)[labels] + 0.1 / 33
      return -(target * (1 - p) ** 2 * np.log(p)).sum(-1).mean()

    # Complex steps give derivatives to float64's precision.
    steps = 1e-20j * np.eye(logits.size).reshape(-1, *logits.shape)
    gradient = np.array([exact(logits + step).imag * 1e20 for step in steps])
    step = fused_loss.with_gradient(fused_loss.fused_focal_loss)
    self.assert_runs_on("cpu", step, np.float32(logits), labels)
    self.assert_close(
      step(np.float32(logits), labels),
      (exact(logits), gradient.reshape(logits.shape)),
      rtol=1e-5,
      atol=1e-6,
    )

  def test_needs_no_full_size_temporary(self):
    figures = _figures(fused_loss.main)
    self.assertAlmostEqual(figures["fused loss"], figures["plain loss"], 3)
    logits_mb = fused_loss.EXAMPLES * fused_loss.CLASSES * 4 / 1e6
    self.assertLess(figures["fused temporary MB"], logits_mb / 10)


class RecurrentPolicyTest(test_util.TestCase):
  def test_learns_to_remember(self):
    first, *_, last = _figures(recurrent_policy.main).values()
    self.assertLess(first, 0.4)
    self.assertGreater(last, 0.95)

  def test_replaying_a_rollout_gives_the_logits_that_acted(self):
    params, world = recurrent_policy.start(jax.random.key(0))
    params["head"] += self.rng.normal(size=params["head"].shape)
    collect = jax.jit(recurrent_policy.collect)
    world, _ = collect(params, world, jax.random.key(1))
    _, rollout = collect(params, world, jax.random.key(2))
    self.assertBetween(rollout.first[0].mean(), 0.05, 0.95)
    arguments = params, rollout, world.memory
    self.assert_runs_on("cpu", recurrent_policy.replay, *arguments)
    logits = recurrent_policy.replay(*arguments)
    self.assert_close(logits, rollout.logits, atol=1e-5)


class StreamTorchTest(test_util.TestCase):
  @parameterized.parameters((1, 1000), (64, 16), (1000, 1))
  def test_matches_pytorch(self, size, chunks):
    figures = _figures(stream_torch.main, [f"--chunk={size}"])
    self.assertEqual(figures["chunks"], chunks)
    self.assertLess(figures["largest difference from PyTorch"], 1e-5)
    self.assertLess(figures["noise after"], figures["noise before"] / 2)

  def test_refuses_an_empty_chunk(self):
    error = self.enter_context(contextlib.redirect_stderr(io.StringIO()))
    with self.assertRaises(SystemExit):
      stream_torch.main(["--chunk=0"])
    self.assertIn("--chunk 0 is outside 1..1000", error.getvalue())


if __name__ == "__main__":
  test_util.main()
