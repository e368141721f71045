"""Data-parallel training on scikit-learn's handwritten digits: on one card, on several, or under mpiexec.

Each step's batch is the same however it is divided, so the losses are too.
The images are from the UCI data set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import baregpu as bg
from baregpu import distributed, nn

BATCH = 64
HELD_OUT = 360


def own_devices(names: list[str]) -> list[str]:
    """The ranks on one machine deal its cards out among them. They can all use `cpu`."""
    if names == ["cpu"]:
        return names
    if len(names) < distributed.local_size():
        raise SystemExit(f"{distributed.local_size()} ranks run on this machine; name a card for each with --device")
    return names[distributed.local_rank() :: distributed.local_size()]


def train(steps: int, devices: list[str]) -> tuple[list[float], float]:
    """Returns each step's loss, and the accuracy on the images that were held out."""
    rank, ranks = distributed.rank(), distributed.world_size()
    digits, shuffler = load_digits(), np.random.default_rng(0)
    images, labels = (digits.data / 16).astype(np.float32), digits.target
    held_out, training = np.split(shuffler.permutation(len(labels)), [HELD_OUT])

    bg.random.seed(0)  # Every rank starts from the same weights.
    model = nn.Sequential(nn.Linear(64, 64, device="cpu"), nn.ReLU(), nn.Linear(64, 10, device="cpu")).to(devices)
    optimizer = bg.optim.AdamW(model.parameters(), lr=0.01)

    @bg.jit
    def backward(x: bg.Tensor, y: bg.Tensor) -> bg.Tensor:
        """The gradients come out summed over this rank's cards. The scale allows ranks unequal parts of the batch."""
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y, reduction="sum") * (ranks / BATCH)
        loss.backward()
        return loss

    @bg.jit
    def update() -> None:
        optimizer.step()

    losses = []
    for _ in range(steps):
        own = shuffler.choice(training, BATCH, replace=False)[rank::ranks]
        x, y = (bg.asarray(data[own], device="cpu").shard(devices, axis=0) for data in (images, labels))
        loss = backward(x, y).detach()
        distributed.average_gradients(model.parameters())
        update()
        losses.append(distributed.all_reduce(loss, "mean").item())

    with bg.no_grad():
        guesses = bg.argmax(model(bg.asarray(images[held_out], device="cpu").shard(devices, axis=0)), axis=1)
    return losses, float(np.mean(guesses.numpy() == labels[held_out]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", metavar="D[,D...]", help="the cards of each machine, such as amd:0,amd:1")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    distributed.init()
    losses, accuracy = train(options.steps, own_devices((options.device or bg.device().name).split(",")))
    if distributed.rank() == 0:
        for number in range(0, len(losses), max(len(losses) // 10, 1)):
            print(f"step {number:4}: loss {losses[number]:.6f}")
        print(f"accuracy on {HELD_OUT} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
