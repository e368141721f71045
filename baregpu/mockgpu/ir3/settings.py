"""All of a launch that a kernel's translation depends on."""

from __future__ import annotations

from typing import NamedTuple

from baregpu.mockgpu.ir3.launch import Image, Launch, Sampler
from baregpu.mockgpu.ir3.layout import WORD

MAX_IMAGE_BYTES = 1 << 32


class View(NamedTuple):
    format: str
    swizzle: str = "xyzw"


class Settings(NamedTuple):
    """In the tables of descriptors, a string says why one cannot be used."""

    full_vectors: int
    half_vectors: int
    merged: bool
    wave_size: int
    branch_stack: int
    constant_words: int
    constant_demotion: bool
    group_fits: bool  # One SP can hold all of a workgroup's waves.
    private_per_wave: bool
    isam_uses_sampler: bool
    entry: int
    thread_registers: tuple[int | None, int | None]  # Of the id and of the index
    group_registers: tuple[int | None, int | None, int | None]  # Of the id, the size and the offset
    textures: tuple[View | str, ...]
    samplers: tuple[Sampler | str, ...]
    uavs: tuple[View | str, ...]
    uniform_buffers: tuple[View | str, ...]
    sanitize: bool
    counted: bool


def settings_of(launch: Launch, sanitize: bool = False, counted: bool = False) -> Settings:
    return Settings(
        launch.full_vectors,
        launch.half_vectors,
        launch.merged_registers,
        launch.wave_size,
        launch.branch_stack,
        len(launch.constants) // WORD,
        launch.constant_demotion,
        launch.waves() <= min(launch.wave_limits().values()),
        launch.private_per_wave,
        launch.isam_uses_sampler,
        launch.entry,
        (launch.thread_id_register, launch.thread_index_register),
        (launch.group_id_register, launch.group_size_register, launch.group_offset_register),
        tuple(map(_view, launch.textures)),
        launch.samplers,
        tuple(map(_view, launch.uavs)),
        tuple(each if isinstance(each, str) else View("32_UINT") for each in launch.uniform_buffers),
        sanitize,
        counted,
    )


def _view(image: Image | str) -> View | str:
    if isinstance(image, str):
        return image
    if max(image.height * image.pitch, image.width * 4 * WORD) > MAX_IMAGE_BYTES:
        return "it is beyond the engine's limit of 4 GiB"
    return View(image.format, image.swizzle)
