"""Showing labelled points in Open3D's window."""

import os
import sys
from typing import Any, NamedTuple

import numpy as np

from spconv_gs.io import extras
from spconv_gs.segmentation.classes import IGNORED, Scheme

_MOST_POINTS = 3_000_000


class View(NamedTuple):
    title: str
    xyz: np.ndarray
    colours: np.ndarray

    @classmethod
    def of(cls, title: str, xyz: np.ndarray, labels: np.ndarray, scheme: Scheme) -> "View":
        shown = np.flatnonzero(labels != IGNORED)
        shown = shown[:: len(shown) // _MOST_POINTS + 1]
        colours = scheme.colours()[labels[shown]]
        # The window draws in float32, which would round map coordinates to half a metre.
        return cls(title, xyz[shown] - xyz[shown[:1]], colours)


def check() -> Any:
    """Open3D, if it has a screen to draw on. Called before the work too, so that a refusal is quick."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise ValueError("--show needs a screen, and DISPLAY is not set")
    return extras.load("open3d", "--show")


def show(view: View) -> None:
    """Until the window is closed."""
    open3d = check()
    if not len(view.xyz):
        raise ValueError(f"{view.title} has no points to show")
    window = open3d.visualization.Visualizer()
    if not window.create_window(view.title, 1280, 800):
        raise ValueError("Open3D cannot open a window on this screen; the files were written all the same")
    points = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(view.xyz))
    points.colors = open3d.utility.Vector3dVector(view.colours)
    window.add_geometry(points)
    window.get_render_option().point_size = 3
    camera = window.get_view_control()
    camera.set_front([0.3, -0.7, 0.65])
    camera.set_up([0, 0, 1])
    camera.set_zoom(0.8)
    print(f"Showing {view.title}. Drag to turn it, and press Q to close the window.", flush=True)
    window.run()
    window.destroy_window()
