"""Train a convolutional network on the 8x8 handwritten digits that scikit-learn ships.

The images are from the UCI data set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import baregpu as bg
from baregpu import nn

BATCH = 64
HELD_OUT = 360


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(steps: int, device: str | None = None) -> tuple[nn.Module, list[float], float]:
    """Returns the network, each step's loss, and the accuracy on the images that were held out."""
    digits, shuffler = load_digits(), np.random.default_rng(0)
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, training = np.split(shuffler.permutation(len(labels)), [HELD_OUT])

    bg.random.seed(0)
    model = network().to(bg.device(device))
    bg.random.seed(1)  # each device counts its own draws, so this gives dropout the same masks on all of them
    optimizer = bg.optim.AdamW(model.parameters())
    schedule = bg.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)

    @bg.jit
    def step(x: bg.Tensor, y: bg.Tensor) -> bg.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    losses = []
    for _ in range(steps):
        batch = shuffler.choice(training, BATCH, replace=False)
        losses.append(step(bg.asarray(images[batch], device=device), bg.asarray(labels[batch], device=device)).item())

    model.eval()
    with bg.no_grad():
        guesses = bg.argmax(model(bg.asarray(images[held_out], device=device)), axis=1)
    return model, losses, float(np.mean(guesses.numpy() == labels[held_out]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or amd:0")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", metavar="PATH", help="write the trained weights to this safetensors file")
    options = parser.parse_args()
    model, losses, accuracy = train(options.steps, options.device)
    for number in range(0, len(losses), max(len(losses) // 10, 1)):
        print(f"step {number:4}: loss {losses[number]:.4f}")
    print(f"accuracy on {HELD_OUT} held-out images: {accuracy:.1%}")
    if options.save:
        bg.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
