"""Trains a GRU with its batch spread over the devices of several machines.

Start it once on each machine, with the same coordinator and its own id:

    data_parallel --coordinator HOST:PORT --num_processes 2 --process_id 0

With no coordinator it runs in one process, and prints the same losses.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec
import numpy as np
import optax

import jax_ext
from jax_ext import rnn

BATCH = 64
STEPS = 20
DELAY = 3
OPTIMIZER = optax.adam(2e-2)


def loss_fn(model: Any, x: jax.Array) -> jax.Array:
  """The task is to repeat the input of DELAY steps ago."""
  y, _ = rnn.apply(model["gru"], x)
  return jnp.mean((y[:, DELAY:] @ model["output"] - x[:, :-DELAY]) ** 2)


@jax.jit
def train_step(model: Any, state: Any, x: jax.Array) -> tuple[Any, Any, Any]:
  # Each device runs the kernels on its own rows; XLA sums the gradients.
  loss, gradients = jax.value_and_grad(loss_fn)(model, x)
  updates, state = OPTIMIZER.update(gradients, state)
  return optax.apply_updates(model, updates), state, loss


def train(updates: int) -> None:
  mesh = jax.sharding.Mesh(jax.devices(), ("data",))
  if BATCH % mesh.size:
    raise SystemExit(f"{mesh.size} devices cannot share a batch of {BATCH}.")
  by_row = NamedSharding(mesh, PartitionSpec("data"))
  # Equal seeds give every process the same weights.
  model = {
    "gru": rnn.init(jax.random.key(0), "gru", 1, 32),
    "output": jnp.zeros((32, 1)),
  }
  state = OPTIMIZER.init(model)
  rng = np.random.default_rng(0)
  for update in range(updates):
    rows = rng.standard_normal((BATCH, STEPS, 1), np.float32)
    # A process is asked only for the rows of its own devices.
    x = jax.make_array_from_callback(rows.shape, by_row, rows.__getitem__)
    if update == 0:
      name = jax_ext.explain(loss_fn, model, x).ops[0].implementation
      print(f"{jax.process_count()} processes, {mesh.size} devices, on {name}")
    model, state, loss = train_step(model, state, x)
    if update % 10 == 9:
      print(f"update {update + 1}: loss {float(loss):.6f}", flush=True)


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawTextHelpFormatter
  )
  parser.add_argument("--coordinator", help="where process 0 listens")
  parser.add_argument("--num_processes", type=int, default=1)
  parser.add_argument("--process_id", type=int, default=0)
  parser.add_argument("--updates", type=int, default=100)
  args = parser.parse_args()
  if args.coordinator:
    jax.distributed.initialize(
      args.coordinator,
      args.num_processes,
      args.process_id,
      coordinator_bind_address=args.coordinator,
    )
  elif args.num_processes != 1:
    parser.error(f"--num_processes={args.num_processes} needs --coordinator")
  train(args.updates)


if __name__ == "__main__":
  main()
