"""One frame of a gymnax environment, drawn from its state without a display."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

type Renderer = Callable[[Any, Any, Any], Image.Image]  # env, env_params, state

_SIZE = 360
_BACKGROUND, _FOREGROUND = "#fafafa", "#37474f"
_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")
_BLUE, _ORANGE, _GREEN = _COLORS[:3]


class _Canvas:
    """A square from −extent to extent, with y upwards."""

    def __init__(self, extent: float) -> None:
        self._image = Image.new("RGB", (2 * _SIZE, 2 * _SIZE), _BACKGROUND)  # twice the size, for antialiasing
        self._draw, self._scale = ImageDraw.Draw(self._image), _SIZE / extent

    def _to_pixel(self, x: float, y: float) -> tuple[float, float]:
        return _SIZE + float(x) * self._scale, _SIZE - float(y) * self._scale

    def draw_line(self, points: Sequence[tuple[float, float]], color: str, width: int) -> None:
        self._draw.line([self._to_pixel(*point) for point in points], color, 2 * width, joint="curve")

    def draw_disc(self, point: tuple[float, float], color: str, radius: int) -> None:
        self._draw.circle(self._to_pixel(*point), 2 * radius, color)

    def to_image(self) -> Image.Image:
        return self._image.reduce(2)


def _render_cart_pole(env: Any, params: Any, state: Any) -> Image.Image:
    canvas, x, pole = _Canvas(2.8), state.x, 2 * params.length
    canvas.draw_line([(-3, -0.15), (3, -0.15)], _FOREGROUND, 2)
    canvas.draw_line([(x - 0.3, 0), (x + 0.3, 0)], _BLUE, 18)
    canvas.draw_line([(x, 0), (x + pole * math.sin(state.theta), pole * math.cos(state.theta))], _ORANGE, 6)
    return canvas.to_image()


def _render_links(angles: Sequence[float] | np.ndarray, goal_height: float | None = None) -> Image.Image:
    """A chain of unit links, at angles from straight up."""
    canvas, joints = _Canvas(len(angles) + 0.3), [(0.0, 0.0)]
    if goal_height is not None:
        canvas.draw_line([(-9, goal_height), (9, goal_height)], _GREEN, 2)
    for angle in angles:
        joints.append((joints[-1][0] - math.sin(angle), joints[-1][1] + math.cos(angle)))
    canvas.draw_line(joints, _BLUE, 10)
    for joint in joints:
        canvas.draw_disc(joint, _ORANGE, 8)
    return canvas.to_image()


def _render_mountain_car(env: Any, params: Any, state: Any) -> Image.Image:
    def get_hill_point(x: float, offset: float = 0) -> tuple[float, float]:
        return x + 0.3, 0.45 * math.sin(3 * x) + offset

    canvas = _Canvas(1.0)
    canvas.draw_line([get_hill_point(x) for x in np.linspace(-1.3, 0.7, 80)], _FOREGROUND, 2)
    canvas.draw_line([get_hill_point(params.goal_position), get_hill_point(params.goal_position, 0.2)], _GREEN, 4)
    canvas.draw_disc(get_hill_point(state.position, 0.06), _BLUE, 10)
    return canvas.to_image()


def _render_channels(channels: Any, colors: Sequence[str] = _COLORS) -> Image.Image:
    """A grid `[H, W, C]`, with a colour for each channel. The first channel is on top."""
    channels = np.asarray(channels)
    pixels = np.full((*channels.shape[:2], 3), ImageColor.getrgb(_BACKGROUND), np.uint8)
    for channel in reversed(range(channels.shape[2])):
        pixels[channels[..., channel] > 0] = ImageColor.getrgb(colors[channel % len(colors)])
    scale = max(_SIZE // max(channels.shape[:2]), 1)
    return Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1))


def _render_observation(env: Any, params: Any, state: Any) -> Image.Image:
    return _render_channels(np.atleast_3d(env.get_obs(state, params)))


def _render_grid_world(blocked: Any, agent: Any, goal: Any) -> Image.Image:
    channels = np.zeros((*np.shape(blocked), 3))
    channels[(*agent, 0)], channels[(*goal, 1)], channels[..., 2] = 1, 1, blocked
    return _render_channels(channels, (_BLUE, _GREEN, _FOREGROUND))


def _render_maze(env: Any, params: Any, state: Any) -> Image.Image:
    return _render_grid_world(env.occupied_map, state.pos, state.goal)


def _render_frozen_lake(env: Any, params: Any, state: Any) -> Image.Image:
    from gymnax.environments.misc.frozen_lake import GOAL, HOLE

    terrain = np.asarray(env.desc)
    return _render_grid_world(terrain == HOLE, divmod(int(state.position), env.ncol), np.argwhere(terrain == GOAL)[0])


_MINATAR_GAMES = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
RENDERERS: dict[str, Renderer] = {
    "CartPole-v1": _render_cart_pole,
    "Pendulum-v1": lambda env, params, state: _render_links([state.theta]),
    "Acrobot-v1": lambda env, params, state: _render_links(
        math.pi + np.cumsum([state.joint_angle1, state.joint_angle2]), 1
    ),
    "MountainCar-v0": _render_mountain_car,
    "MountainCarContinuous-v0": _render_mountain_car,
    "FourRooms-misc": _render_maze,
    "MetaMaze-misc": _render_maze,
    "FrozenLake-misc": _render_frozen_lake,
    **dict.fromkeys(("Catch-bsuite", "DeepSea-bsuite", "Snake-misc", "Pong-misc"), _render_observation),
    **dict.fromkeys((f"{game}-MinAtar" for game in _MINATAR_GAMES), _render_observation),
}
